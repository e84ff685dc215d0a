"""Receive one rank's batches, and prepare the rare commands for its streams.

Whatever two streams share (a loan, a cell, a process group) is made here, in the controller's
order, so that neither has to be ahead of the other.

Threading: one thread at a time calls `submit`, which never waits for a stream. `notice` may be
called from any thread.
"""

from __future__ import annotations

import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from monarch.tensor_engine import _commands as commands
from monarch.tensor_engine._commands import MAIN, Op, StreamId
from monarch.tensor_engine._worker import environment, groups, layout, movement
from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.messages import (
    Answer,
    Ask,
    Crashed,
    Event,
    Milestone,
    Notice,
    Packed,
    Reached,
    Ready,
)
from monarch.tensor_engine._worker.network import Network
from monarch.tensor_engine._worker.poison import CLEAN, Cell
from monarch.tensor_engine._worker.stream import Membership, Rank, Recorder, Step, Stream

# Frees a ref that is never used. A skipped command leaves one, so positions match on all ranks.
_SKIP = -1


class _GroupUse:
    """One `CreateGroup`, and the streams that have set it up."""

    def __init__(self, group: groups.Group) -> None:
        self.group = group
        self.streams: set[int] = set()


def _on_cpu(result: Any) -> Any:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu()

    # Rebuilding a pytree is not always faithful, so only do it when something has to change.
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    if all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors):
        return result
    return tree_map_only(torch.Tensor, moved, result)


class Worker:
    """One rank. `emit` must serialise or copy an event before it returns."""

    def __init__(
        self,
        placement: Placement,
        emit: Callable[[Event], None],
        *,
        owns_process: bool = False,
        dedicated: bool = False,
    ) -> None:
        if owns_process:
            cuda = environment.prepare_process(placement, dedicated=dedicated)
        else:
            cuda = environment.cuda_ordinal(placement)
        self._rank = placement.rank
        self._emit = emit
        self._network = Network(placement, cuda is not None, emit)
        dtype = torch.get_default_dtype()
        self._shared = Rank(placement, self._network, emit, cuda, owns_process, dtype, {})
        if dedicated:
            groups.join_world(self._network, placement.rank, placement.world_size)
        self._cells: dict[int, Cell] = {}
        self._records: dict[int, commands.Record] = {}
        self._loans: dict[int, tuple[movement.Loan, bool]] = {}
        self._groups: list[groups.Group] = []
        self._group_refs: dict[int, _GroupUse] = {}
        # An object made or called with a group may keep it, so its later calls count as uses.
        self._kept_groups: dict[int, tuple[_GroupUse, ...]] = {}
        self._streams = {MAIN.id: Stream(self._shared, MAIN, {})}
        self._received = self._position = 0
        self._ready: list[Any] = []
        self._record: Recorder | None = None
        self._preparers: dict[type, Callable[[Any], Step | None]] = {
            commands.Define: self._define,
            commands.Forget: self._forget,
            commands.Run: self._run,
            commands.Bind: self._bind,
            commands.Reduce: self._reduce,
            commands.Transfer: self._transfer,
            commands.Borrow: self._borrow,
            commands.BorrowFirstUse: self._first_use,
            commands.BorrowDrop: self._drop,
            commands.CreateGroup: self._create_group,
            commands.Record: self._keep,
            commands.Label: lambda _: None,
            Ask: self._ask,
            Milestone: self._milestone,
        }
        emit(Ready(self._rank, cuda is not None))

    def submit(self, batch: Packed, start: int | None, record: Recorder | None = None) -> None:
        """`start` counts the commands before these, for a batch that may repeat some."""
        self._record = record
        try:
            received = batch.unpack()
            if start is not None:
                if start > self._received:
                    raise RuntimeError(f"Commands {self._received} to {start} never arrived.")
                del received[: self._received - start]
                self._received += len(received)
            self._prepare(received)
            self._dispatch()
        except Exception:
            self._emit(Crashed(self._rank, traceback.format_exc()))

    def notice(self, notice: Notice) -> None:
        self._network.notice(notice)

    def close(self, patience: float = 2.0) -> None:
        """Let the streams finish, and free everything. One that takes longer is left behind."""
        for stream in self._streams.values():
            stream.stop()
        deadline = time.monotonic() + patience
        for stream in self._streams.values():
            stream.thread.join(max(0, deadline - time.monotonic()))
        self._network.close()
        for group in self._groups:
            group.unregister()
        groups.leave_world(self._network)
        for table in (self._cells, self._loans, self._group_refs, self._kept_groups):
            table.clear()
        self._groups.clear()

    def _prepare(self, batch: Iterable[Any]) -> None:
        cells, kept, ready = self._cells, self._kept_groups, self._ready
        for command in batch:
            kind = type(command)
            if kind is tuple:
                ready.append(command)
            elif kind is int:
                if command in cells or command in kept:
                    for table in (cells, kept, self._group_refs):
                        table.pop(command, None)
                ready.append(command)
            elif kind is commands.Replay:
                ready.append(Step("", None, Stream.begin_replay))
                self._prepare(commands.expand(command, self._records[command.id]))
                ready.append(Step("", None, partial(Stream.end_replay, effects=command.effects)))
            else:
                step = self._preparers[kind](command)
                ready.append(step or _SKIP)

    def _dispatch(self) -> None:
        batch = self._ready.copy()
        self._ready.clear()
        for stream in self._streams.values():
            stream.post(batch, self._position, self._record)
        self._position += len(batch)

    def _on(self, stream: StreamId) -> tuple[int]:
        if stream.id not in self._streams:
            self._dispatch()  # the new stream starts from here, with the cells as they are now
            self._streams[stream.id] = Stream(self._shared, stream, self._cells)
        return (stream.id,)

    def _define(self, command: commands.Define) -> Step | None:
        op_id, op = command
        if not layout.contains(op.mesh, self._rank):
            return None
        return Step("", self._on(op.stream), lambda stream: stream.define(op_id, op))

    def _forget(self, command: commands.Forget) -> Step:
        self._records.pop(command.id, None)
        return Step("", None, lambda stream: stream.forget(command.id))

    def _keep(self, command: commands.Record) -> None:
        self._records[command.id] = command

    def _memberships(
        self, op: Op, operands: Sequence[Any], only: int | None, made: Sequence[int] = ()
    ) -> list[Membership]:
        """Find the groups of a call that `op.mesh`, or just the rank `only`, makes."""
        objects = [operands[at] for at, spec in op.inputs if spec is None]
        uses = tuple(
            dict.fromkeys(use for ref in objects for use in self._kept_groups.get(ref, ()))
        )
        if uses:
            for ref in (*objects, *made):
                if ref not in self._group_refs:
                    self._kept_groups[ref] = uses
        memberships = []
        for use in uses:
            calling = [
                layout.contains(op.mesh, rank) and only in (None, rank) for rank in use.group.ranks
            ]
            if any(calling):
                # Members that make no call may be blocked in a receive, so they can be counted
                # on only the first time, when they have to help connect anyway.
                first = op.stream.id not in use.streams
                use.streams.add(op.stream.id)
                memberships.append(Membership(use.group, first or all(calling), all(calling)))
        return memberships

    def _attend(self, op: Op, site: int, memberships: list[Membership]) -> Step | None:
        if not any(each.agree for each in memberships):
            return None
        return Step("", self._on(op.stream), lambda stream: stream.attend(op, site, memberships))

    def _run(self, command: commands.Run) -> Step | None:
        op, site, out, operands = command
        made = [ref for ref, output in enumerate(op.outputs, out) if output.spec is None]
        memberships = self._memberships(op, operands, None, made)
        if not layout.contains(op.mesh, self._rank):
            return self._attend(op, site, memberships)
        streams = self._on(op.stream)
        cells = {ref: Cell() for ref in made}
        self._cells.update(cells)

        def run(stream: Stream) -> None:
            stream.env.update(cells)
            if stream.id == op.stream.id:
                stream.run(op, site, out, operands, memberships)

        return Step(op.name, None if cells else streams, run)

    def _ask(self, command: Ask) -> Step | None:
        op, site, operands, only = command.fetch
        memberships = self._memberships(op, operands, only)
        if not layout.contains(op.mesh, self._rank):
            return self._attend(op, site, memberships)

        def deliver(result: Any) -> None:
            self._emit(Answer(self._rank, command.id, CLEAN, Packed.of(_on_cpu(result))))

        def answer(stream: Stream) -> None:
            if only in (None, self._rank):
                key = stream.run(op, site, 0, operands, memberships, deliver)
                if key == CLEAN:
                    return
            else:
                stream.attend(op, site, memberships)
                key = stream.poison_of(op, operands)
            self._emit(Answer(self._rank, command.id, key, None))

        return Step(op.name, self._on(op.stream), answer)

    def _milestone(self, command: Milestone) -> Step:
        lock = threading.Lock()
        behind = set(self._streams)

        def reach(stream: Stream) -> None:
            with lock:
                behind.remove(stream.id)
                last = not behind
            if last:
                self._emit(Reached(self._rank, command.id))

        return Step("", tuple(behind), reach)

    def _bind(self, command: commands.Bind) -> Step | None:
        ref, source, mesh, stream_id = command
        if source in self._kept_groups:
            self._kept_groups[ref] = self._kept_groups[source]
        if not layout.contains(mesh, self._rank):
            return None

        def bind(stream: Stream) -> None:
            stream.env[ref] = stream.env[source]

        if source in self._cells:
            self._cells[ref] = self._cells[source]
            return Step("", None, bind)
        return Step("", self._on(stream_id), bind)

    def _reduce(self, command: commands.Reduce) -> Step | None:
        if not layout.contains(command.mesh, self._rank):
            return None
        return Step("reduce", self._on(command.stream), partial(movement.reduce, command=command))

    def _transfer(self, command: commands.Transfer) -> Step | None:
        shipment = movement.Shipment(command, self._rank)
        for stream in (command.source_stream, command.destination_stream):
            if stream.id in shipment.streams:
                self._on(stream)
        return Step("to_mesh", shipment.streams, shipment.run) if shipment.streams else None

    def _borrow(self, borrow: commands.Borrow) -> Step | None:
        if not layout.contains(borrow.mesh, self._rank):
            return None
        loan = movement.Loan(borrow)
        self._loans[borrow.alias] = (loan, False)
        return Step("", self._on(borrow.owner), loan.lend)

    def _first_use(self, command: commands.BorrowFirstUse) -> Step | None:
        borrow = command.borrow
        if borrow.alias not in self._loans:
            return None
        loan, _ = self._loans[borrow.alias]
        self._loans[borrow.alias] = (loan, True)
        return Step(f"waiting for {borrow.owner.name}", self._on(borrow.borrower), loan.first_use)

    def _drop(self, command: commands.BorrowDrop) -> Step | None:
        borrow = command.borrow
        if borrow.alias not in self._loans:
            return None
        loan, used = self._loans.pop(borrow.alias)
        return Step("", (borrow.owner.id, borrow.borrower.id), partial(loan.end, used=used))

    def _create_group(self, command: commands.CreateGroup) -> Step | None:
        ref, mesh, dims = command
        if not layout.contains(mesh, self._rank):
            return None
        ranks = layout.group_ranks(mesh, dims, self._rank)
        # Communicators outlive their group and serve the next with the same ranks. Closing one
        # could reset a connection that a slower peer is still reading.
        alike = [group for group in self._groups if group.ranks == ranks]
        busy = {id(use.group) for use in itertools.chain(*self._kept_groups.values())}
        group = next((group for group in alike if id(group) not in busy), None)
        if group is None:
            group = groups.Group(self._network, ranks, len(alike))
            group.register()
            self._groups.append(group)
        use = self._group_refs[ref] = _GroupUse(group)
        self._kept_groups[ref] = (use,)
        cell = self._cells[ref] = Cell()
        cell.fill(group)
        return Step("", None, lambda stream: stream.env.__setitem__(ref, cell))
