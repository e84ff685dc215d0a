"""Feed each worker from a process of its own, such as a data loader.

Threading: as tensors. A pipe's messages keep their order on one stream.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._pytree import tree_leaves

from monarch.tensor_engine._commands import OwnRank
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._controller.state import active_mesh
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._remote.opaque import OpaqueRef, new_ref
from monarch.tensor_engine._remote.pipe_process import SideProcess
from monarch.tensor_engine._remote.remote import Remote, remote, run_on
from monarch.tensor_engine._worker.layout import coordinates


class FakePipe:
    """What the generator of fake messages is given. `recv` gives fakes of what was sent."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.ranks = dict.fromkeys(sizes, 0)
        self._sent: deque[Any] = deque()

    def recv(self) -> Any:
        if not self._sent:
            raise RuntimeError(
                "The pipe's producer would wait for a message that was not sent, and its worker "
                "for the producer. Call pipe.send() before this pipe.recv()."
            )
        return self._sent.popleft()


def _start(producer: Any, limit: int, shape: Any, rank: int) -> OpaqueRef:
    found = coordinates(shape, rank)
    ranks = {label: found[label] for label in shape.labels}
    function, args, kwargs = producer
    return OpaqueRef(SideProcess(function, args, kwargs, limit, ranks, dict(shape.sizes)))


def _send(process: OpaqueRef, message: Any) -> None:
    process.value.send(message)


def _receive(process: OpaqueRef) -> Any:
    return process.value.recv()


class Pipe:
    """The controller's end of a pipe. Neither method waits."""

    def __init__(
        self, mesh: DeviceMesh, process: OpaqueRef, fake: FakePipe, messages: Iterator[Any]
    ) -> None:
        self.mesh = mesh
        self._process, self._fake, self._messages = process, fake, messages

    def send(self, obj: Any) -> None:
        """Send each producer its worker's part of `obj`."""
        arguments = (self._process, obj)
        run_on(self.mesh, "Pipe.send", _send, arguments, lambda _, o: self._fake._sent.append(o))

    def recv(self) -> Any:
        """Return the producers' next messages, as distributed tensors."""

        def fake_message(_: OpaqueRef) -> Any:
            try:
                return next(self._messages)
            except StopIteration:
                raise EOFError("The pipe has no more messages: its generator has ended.") from None

        return run_on(self.mesh, "Pipe.recv", _receive, (self._process,), fake_message)


def create_pipe(producer: Remote, /, *args: Any, max_messages: int = 50, **kwargs: Any) -> Pipe:
    """Start `producer(pipe, *args, **kwargs)` beside each worker of the active mesh.

    `producer` is a `remote` whose propagator is a generator of fake messages. Its `pipe.send`
    waits while `max_messages` are untaken.
    """
    generator = producer.propagate if isinstance(producer, Remote) else None
    if not callable(generator):
        raise ValueError(
            "Must specify explicit callable for pipe: use remote(function, propagate=generator), "
            "where the generator yields a fake of each message."
        )
    if max_messages < 1:
        raise ValueError(f"max_messages is {max_messages}; it must be at least 1.")
    if any(isinstance(leaf, (Tensor, Reference)) for leaf in tree_leaves((args, kwargs))):
        raise ValueError("Cannot pass references to a new pipe. Give them to its send().")
    mesh = active_mesh()
    if mesh is None:
        raise ValueError("Remote pipes require an active device mesh: use `with mesh.activate():`.")
    fake = FakePipe(dict(mesh.sizes))
    arguments = ((producer.portable, args, kwargs), max_messages, mesh._shape, OwnRank())
    process = run_on(mesh, producer.name, _start, arguments, new_ref, allow_local=True)

    def messages() -> Iterator[Any]:
        yield from generator(fake, *args, **kwargs)

    return Pipe(mesh, process, fake, messages())


def remote_generator(
    path: str | Callable[..., Any], max_messages: int = 50
) -> Callable[[Callable[..., Iterator[Any]]], Callable[..., Pipe]]:
    """Decorate a generator of fake messages; calling the result starts a pipe to `path`."""

    def decorate(generator: Callable[..., Iterator[Any]]) -> Callable[..., Pipe]:
        producer = remote(path, propagate=generator)

        @functools.wraps(generator)
        def start(*args: Any, **kwargs: Any) -> Pipe:
            return create_pipe(producer, *args, max_messages=max_messages, **kwargs)

        return start

    return decorate
