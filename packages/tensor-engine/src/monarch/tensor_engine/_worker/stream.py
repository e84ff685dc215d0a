"""Run one stream's commands, in order, on its own thread.

Every stream reads every batch and skips what is not its own, so nothing has to route the
frequent commands or remember which stream a ref belongs to.

Threading: `post` and `stop` from the thread that receives batches; all else on the stream's.
"""

from __future__ import annotations

import operator
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from monarch.tensor_engine._commands import Op, StreamId, fill, resolve
from monarch.tensor_engine._worker import groups, kernels
from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.messages import Crashed, Event, Failed
from monarch.tensor_engine._worker.network import Channel, Network
from monarch.tensor_engine._worker.poison import (
    CLEAN,
    Cell,
    Missing,
    Poisoned,
    describe,
    failure_key,
    key_of,
    live,
    spoil,
)

_FAILURES_KEPT = 256

#: Takes a command's name, start and end, in nanoseconds.
Recorder: TypeAlias = Callable[[str, int, int], None]


class Step(NamedTuple):
    """A command other than a defined op or a free, ready for the streams it concerns."""

    name: str  # empty for bookkeeping, which traces leave out
    streams: tuple[int, ...] | None  # None for all
    action: Callable[[Stream], None]


class Membership(NamedTuple):
    """A process group that a call may use."""

    group: groups.Group
    agree: bool  # every member is here to agree
    votes: bool  # every member makes the call, so one's poison stops them all


class Rank(NamedTuple):
    """What the streams of one worker share."""

    placement: Placement
    network: Network
    emit: Callable[[Event], None]
    cuda: int | None  # the device's ordinal
    owns_process: bool
    default_dtype: torch.dtype
    failures: dict[int, str]  # the latest messages, by key


class Stream:
    def __init__(self, rank: Rank, stream: StreamId, cells: dict[int, Cell]) -> None:
        self.id = stream.id
        self.rank = rank.placement.rank
        self.shared = rank
        self.env: dict[int, Any] = dict(cells)
        self._ops: dict[int, Op] = {}
        self._runners: dict[int, Callable[[tuple[Any, ...]], None]] = {}
        self._batches: queue.SimpleQueue[tuple[list[Any], int, Recorder | None] | None]
        self._batches = queue.SimpleQueue()
        self._remaining: Iterator[Any] = iter(())
        self._end = 0
        self._earliest = CLEAN  # of the failures since a replay began
        self.thread = threading.Thread(
            target=self._serve, name=f"monarch-stream-{stream.name}", daemon=True
        )
        self.thread.start()

    def post(self, batch: list[Any], position: int, record: Recorder | None) -> None:
        self._batches.put((batch, position, record))

    def stop(self) -> None:
        """End the thread after the batches that were posted."""
        self._batches.put(None)

    def _serve(self) -> None:
        current = groups.current
        current.stream, current.rank = self.id, self.rank
        current.world_size = self.shared.placement.world_size
        try:
            if self.shared.cuda is not None:
                torch.cuda.set_device(self.shared.cuda)
                if self.id:
                    torch.cuda.set_stream(torch.cuda.Stream())
            while (work := self._batches.get()) is not None:
                self._run_batch(*work)
                del work
        except BaseException:
            self.shared.emit(Crashed(self.rank, traceback.format_exc()))
        finally:
            self.env.clear()
            self._runners.clear()

    def _run_batch(self, batch: list[Any], position: int, record: Recorder | None) -> None:
        self._end = position + len(batch)
        self._remaining = iter(batch)
        commands = self._remaining if record is None else self._timed(record)
        find, free = self._runners.get, self.env.pop
        for command in commands:
            kind = type(command)
            if kind is tuple:
                runner = find(command[0])
                if runner is None:
                    continue
                try:
                    if live:
                        self.check(self._operands(self._ops[command[0]], command[3:]))
                    runner(command)
                except Exception as error:
                    op = self._ops[command[0]]
                    self._poison(
                        op, command[2], command[3:], self.blame(error, command[1], op.name)
                    )
            elif kind is int:
                free(command, None)
            elif command.streams is None or self.id in command.streams:
                command.action(self)

    def _timed(self, record: Recorder) -> Iterator[Any]:
        for command in self._remaining:
            name = ""
            if type(command) is tuple and command[0] in self._ops:
                name = self._ops[command[0]].name
            elif type(command) is Step and self.id in (command.streams or ()):
                name = command.name
            start = time.time_ns()
            yield command
            if name:
                record(name, start, time.time_ns())

    def define(self, op_id: int, op: Op) -> None:
        def first_run(command: tuple[Any, ...]) -> None:
            inputs = self._operands(op, command[3:])
            exact = self._keep(op, command[2], self._invoke(op, command[3:]), inputs)
            plain = all(spec is not None for _, spec in op.inputs)
            # A kernel that kept its promise once keeps it: the op fixes all of its metadata.
            trusted = isinstance(op.function, str) and op.default_dtype is self.shared.default_dtype
            if exact and plain and trusted:
                self._runners[op_id] = kernels.specialise(op, self.env, self.rank)

        self._ops[op_id] = op
        self._runners[op_id] = first_run

    def forget(self, op_id: int) -> None:
        self._ops.pop(op_id, None)
        self._runners.pop(op_id, None)

    def begin_replay(self) -> None:
        self._earliest = CLEAN

    def end_replay(self, effects: Sequence[int]) -> None:
        """A compiled function fails as a whole, even if nothing used the failed result."""
        if self._earliest != CLEAN:
            for ref in self.env.keys() & effects:
                spoil(self.env[ref], self._earliest)

    def _operands(self, op: Op, operands: Sequence[Any]) -> dict[int, Any]:
        values = {at: self.env[operands[at]] for at, _ in op.inputs}
        for value in values.values():
            if type(value) is Cell:
                value.ready.wait()  # another stream may be making it
        return values

    @staticmethod
    def check(values: dict[int, Any]) -> None:
        if live and (key := min(map(key_of, values.values()), default=CLEAN)) != CLEAN:
            raise Poisoned(key)

    def _lookup(self, ref: int) -> Any:
        value = self.env[ref]
        return value.value if type(value) is Cell else value

    def _invoke(self, op: Op, operands: Sequence[Any]) -> Any:
        args = fill(op.args, operands, self._lookup, self.rank)
        kwargs = fill(op.kwargs, operands, self._lookup, self.rank)
        # The default is the whole process's, so in the controller's it is right already.
        switch = self.shared.owns_process and op.default_dtype is not self.shared.default_dtype
        if switch:
            torch.set_default_dtype(op.default_dtype)
        try:
            return resolve(op.function)(*args, **kwargs)
        finally:
            if switch:
                torch.set_default_dtype(self.shared.default_dtype)
            for at, spec in op.inputs:
                if spec is not None and self.env[operands[at]].requires_grad:
                    self.env[operands[at]] = self.env[operands[at]].detach()

    def _keep(self, op: Op, out: int, result: Any, inputs: dict[int, Any]) -> bool:
        """Give the result its refs. Return whether it was just what the op promised."""
        values, exact = kernels.conform(op, result, inputs)
        for ref, value in enumerate(values, out):
            cell = self.env.get(ref)
            if type(cell) is Cell:
                cell.fill(value)
            else:
                self.env[ref] = value
        return exact

    def run(
        self,
        op: Op,
        site: int,
        out: int,
        operands: Sequence[Any],
        memberships: Sequence[Membership] = (),
        deliver: Callable[[Any], None] | None = None,
    ) -> int:
        """Run a call with every check, and return the key of its failure or CLEAN.

        With `deliver`, the result goes there instead of into refs.
        """
        channels = [each.group.channel(self.id) for each in memberships]
        waiting = list(channels)  # those on which a peer may be counting on this rank
        try:
            key = self.poison_of(op, operands)
            for each, channel in zip(memberships, channels, strict=True):
                if each.agree:
                    (agreed,) = channel.agree([key if each.votes else CLEAN])
                    channel.group()  # now, because the next call may be made by only some
                    if agreed != CLEAN:
                        key = agreed
                        waiting.remove(channel)
            if key != CLEAN:
                raise Poisoned(key)
            inputs = self._operands(op, operands)
            if channels:
                groups.join_world(self.shared.network, self.rank, self.shared.placement.world_size)
            for channel in channels:
                channel.group()
            result = self._invoke(op, operands)
            for channel in channels:
                channel.confirm()
            if deliver is None:
                self._keep(op, out, result, inputs)
            else:
                deliver(result)
        except BaseException as error:  # sys.exit() in a remote function is a failure too
            key = self.blame(error, site, op.name, waiting)
            self._poison(op, out, operands, key)
        return key

    def attend(self, op: Op, site: int, memberships: Sequence[Membership]) -> None:
        """Help set up the groups of a call that only other members make."""
        for each in memberships:
            if each.agree:
                channel = each.group.channel(self.id)
                try:
                    channel.agree([CLEAN])
                    channel.group()
                except Exception as error:
                    self.blame(error, site, op.name, [channel])

    def poison_of(self, op: Op, operands: Sequence[Any]) -> int:
        values = self._operands(op, operands).values()
        return min(map(key_of, values), default=CLEAN) if live else CLEAN

    def blame(
        self, error: BaseException, site: int, name: str, channels: Sequence[Channel] = ()
    ) -> int:
        """Return the key for an exception, having told the controller and any waiting peers."""
        key = self.shared.network.explain(error, channels)
        if key == CLEAN:
            position = self._end - operator.length_hint(self._remaining) - 1
            key = failure_key(position, self.rank)
            failure = describe(error, position, self.rank, site, name)
            self.shared.emit(Failed(failure))
            if len(self.shared.failures) >= _FAILURES_KEPT:
                self.shared.failures.clear()
            self.shared.failures[key] = failure.message
        groups.current.last_failure = self.shared.failures.get(key) or str(Poisoned(key))
        for channel in channels:
            channel.fail(key)
        traceback.clear_frames(error.__traceback__)
        self._earliest = min(self._earliest, key)
        return key

    def _poison(self, op: Op, out: int, operands: Sequence[Any], key: int) -> None:
        env = self.env
        for at in op.mutates:
            spoil(env[operands[at]], key)
        for ref, output in enumerate(op.outputs, out):
            cell = env.get(ref)
            if type(cell) is Cell:
                spoil(cell, key)
                cell.fill(None)
            elif output.alias is not None:
                # A later write through the view must not leave its base looking sound.
                env[ref] = env[operands[output.alias]]
                spoil(env[ref], key)
            elif output.sibling is not None:
                env[ref] = env[out + output.sibling]
            else:
                env[ref] = Missing(key)
