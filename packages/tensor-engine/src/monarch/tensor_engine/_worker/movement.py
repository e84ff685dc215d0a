"""Move tensors between ranks and between streams, and their poison with them.

Threading: each function runs on the stream it is given. A `Loan` is shared by two streams.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from monarch.tensor_engine._commands import Borrow, Reduce, Transfer
from monarch.tensor_engine._worker import collectives, kernels, layout
from monarch.tensor_engine._worker.network import Channel
from monarch.tensor_engine._worker.poison import CLEAN, Missing, key_of, live, spoil
from monarch.tensor_engine._worker.stream import Stream


class Baton:
    """Lets one stream wait for the work, Python and CUDA, that another has issued so far."""

    def __init__(self) -> None:
        self._passed = threading.Event()
        self._event: Any = None
        self.value: Any = None

    def give(self, stream: Stream, value: Any = None) -> None:
        self.value = value
        if stream.shared.cuda is not None:
            self._event = torch.cuda.current_stream().record_event()
        self._passed.set()

    def take(self) -> Any:
        self._passed.wait()
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)
        return self.value


class Loan:
    """One borrow. It keeps the tensor alive until its owner has waited for the borrower."""

    def __init__(self, borrow: Borrow) -> None:
        self._borrow = borrow
        self._lent, self._returned = Baton(), Baton()

    def lend(self, stream: Stream) -> None:
        value = stream.env[self._borrow.tensor]
        self._lent.give(stream, value.detach() if isinstance(value, torch.Tensor) else value)

    def first_use(self, stream: Stream) -> None:
        stream.env[self._borrow.alias] = self._lent.take()

    def end(self, stream: Stream, used: bool) -> None:
        if used and stream.id == self._borrow.borrower.id:
            self._returned.give(stream)
        if stream.id == self._borrow.owner.id:
            if used:
                self._returned.take()
            self._lent.value = None


def reduce(stream: Stream, command: Reduce) -> None:
    env = stream.env
    ranks = layout.group_ranks(command.mesh, command.dims, stream.rank)
    channel = stream.shared.network.channel(("reduce", stream.id), ranks)
    inputs = [env[ref] for ref in command.inputs]
    keys = [key_of(value) if live else CLEAN for value in inputs]
    if not command.fresh and live:
        keys = [min(key, key_of(env[ref])) for key, ref in zip(keys, command.outputs, strict=True)]
    try:
        keys = channel.agree(keys)
        if sound := [at for at, key in enumerate(keys) if key == CLEAN]:
            results = collectives.reduce(
                channel.group(),
                command.reduction,
                command.scatter,
                [inputs[at] for at in sound],
                None if command.fresh else [env[command.outputs[at]] for at in sound],
            )
            if results[0].is_cuda:
                channel.confirm()
            if command.fresh:
                for at, result in zip(sound, results, strict=True):
                    env[command.outputs[at]] = kernels.relayout(result, command.output_specs[at])
    except Exception as error:
        failure = stream.blame(error, command.site, f"reduce({command.reduction})", [channel])
        keys = [min(key, failure) for key in keys]
    for ref, key in zip(command.outputs, keys, strict=True):
        if key != CLEAN and command.fresh:
            env[ref] = Missing(key)
        elif key != CLEAN:
            spoil(env[ref], key)


class _Leg:
    """One end of a transfer between two ranks. A failure ends this leg and no other."""

    def __init__(self, stream: Stream, command: Transfer, sender: int, receiver: int) -> None:
        purpose = ("transfer", command.source_stream.id, command.destination_stream.id)
        self.ranks = (sender, receiver)
        self.key = CLEAN
        self._stream, self._site = stream, command.site
        self._channel: Channel = stream.shared.network.channel(purpose, self.ranks)
        self._sending = sender == stream.rank
        self._cuda = command.spec.device == "cuda"
        self._pending: Any = None

    def attempt(self, phase: Callable[..., None], *args: Any) -> None:
        if self.key == CLEAN:
            try:
                phase(self, *args)
            except Exception as error:
                self.key = self._stream.blame(error, self._site, "to_mesh", [self._channel])

    def propose(self, key: int) -> None:
        self._pending = self._channel.propose([key if self._sending else CLEAN])

    def start(self, buffer: Callable[[bool], torch.Tensor]) -> None:
        (self.key,) = self._pending()
        self._pending = None
        if self.key == CLEAN and (data := collectives.as_bytes(buffer(self._sending))).numel():
            group = self._channel.group()
            self._pending = group.send([data], 1, 0) if self._sending else group.recv([data], 0, 0)

    def finish(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            if self._cuda:
                self._channel.confirm()


class Shipment:
    """One rank's part in a `Transfer`, which may involve two of its streams."""

    def __init__(self, command: Transfer, rank: int) -> None:
        self._command = command
        self._sender = layout.sender_to(command.source, command.destination, rank)
        self._receivers = layout.receivers_from(command.source, command.destination, rank)
        self._own_copy = Baton()
        self.streams = (
            *([command.source_stream.id] if self._receivers else []),
            *([command.destination_stream.id] if self._sender is not None else []),
        )

    def run(self, stream: Stream) -> None:
        command, me = self._command, stream.rank
        sends = bool(self._receivers) and stream.id == command.source_stream.id
        receives = self._sender is not None and stream.id == command.destination_stream.id
        source = stream.env[command.tensor] if sends else None
        key = key_of(source) if sends and live else CLEAN
        buffers: dict[bool, torch.Tensor] = {}

        def buffer(sending: bool) -> torch.Tensor:
            if sending not in buffers:
                made = collectives.dense(source) if sending else kernels.allocate(command.spec)  # type: ignore[arg-type]
                buffers[sending] = made
            return buffers[sending]

        if sends and self._sender == me:
            self._own_copy.give(stream, self._copy(stream, source, key))
        legs = [_Leg(stream, command, me, to) for to in self._receivers if sends and to != me]
        incoming = None
        if receives and self._sender is not None and self._sender != me:
            legs.append(incoming := _Leg(stream, command, self._sender, me))
        # Connecting blocks. With one order on every rank, no cycle of ranks waits on itself.
        legs.sort(key=lambda leg: leg.ranks)
        for phase, *args in ((_Leg.propose, key), (_Leg.start, buffer), (_Leg.finish,)):
            for leg in legs:
                leg.attempt(phase, *args)
        if incoming is not None:
            arrived = incoming.key == CLEAN
            stream.env[command.out] = buffers[False] if arrived else Missing(incoming.key)
        elif receives:
            stream.env[command.out] = copy = self._own_copy.take()
            self._own_copy.value = None
            if not sends and isinstance(copy, torch.Tensor) and copy.is_cuda:
                copy.record_stream(torch.cuda.current_stream())

    def _copy(self, stream: Stream, source: Any, key: int) -> Any:
        if key != CLEAN:
            return Missing(key)
        try:
            return kernels.allocate(self._command.spec).copy_(source)
        except Exception as error:
            return Missing(stream.blame(error, self._command.site, "to_mesh"))
