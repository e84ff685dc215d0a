"""Turn the engine's commands, which speak of refs, into steps, which speak of storages.

Threading: one thread at a time; the controller sees to that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from monarch.tensor_engine import backend as engine

from .._hardware.costs import Kernel
from .._model.steps import (
    Collective,
    Compute,
    Frame,
    Free,
    Mark,
    Origin,
    Ranks,
    Send,
    Step,
    Storage,
    Wait,
)
from .kernels import (
    dense_bytes,
    describe_function,
    describe_op,
    is_torch_op,
    spec_of,
    tf32_switches,
)
from .values import Values

# Remote functions of these names that take a process group are priced as the collective.
_GROUP_CALLS = {
    "all_reduce": "all_reduce",
    "barrier": "all_reduce",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "broadcast",
}


@dataclass
class _Shared:
    """A storage, and how many refs and borrows keep it alive."""

    storage: Storage
    ranks: Ranks
    holders: int = 0


class Translator:
    """`clock` gives the time at which the current command counts as issued."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.values = Values()
        self._clock = clock
        self._commands, self._storages = itertools.count(), itertools.count()
        self._label = ""
        self._ops: dict[int, engine.Op] = {}
        self._kernels: dict[int, Kernel] = {}
        self._tf32 = tf32_switches()
        self._recordings: dict[int, engine.Record] = {}
        self._refs: dict[int, _Shared] = {}
        self._lent: dict[int, _Shared | None] = {}
        self._groups: dict[int, dict[str, int]] = {}
        self._streams: dict[engine.StreamId, str] = {}
        self._frames: dict[int, tuple[Frame, ...]] = {}

    def steps(self, command: Any) -> Iterator[tuple[Step, Any]]:
        """Each step that `command` makes, with the command to show to a custom timing."""
        if type(command) is engine.Replay:
            for inner in engine.expand(command, self._recordings[command.id]):
                yield from self.steps(inner)
        elif type(command) is tuple:
            op_id, site, out, *operands = command
            run = engine.Run(self._ops[op_id], site, out, tuple(operands))
            self.values.note(run)
            if self._tf32 != (switches := tf32_switches()):
                self._tf32 = switches
                self._kernels.clear()
            if op_id not in self._kernels:
                self._kernels[op_id] = _kernel(run)
            yield from ((step, run) for step in self._run(run, self._kernels[op_id]))
        else:
            self.values.note(command)
            yield from ((step, command) for step in self._translate(command))

    def _translate(self, command: Any) -> Iterator[Step]:
        match command:
            case int():
                self._groups.pop(command, None)
                yield from _release(self._refs.pop(command, None))
            case engine.Define():
                self._ops[command.id] = command.op
            case engine.Record():
                self._recordings[command.id] = command
            case engine.Forget():
                for table in (self._ops, self._kernels, self._recordings):
                    table.pop(command.id, None)
            case engine.Label():
                self._label = " ".join(command.labels)
            case engine.Run():
                yield from self._run(command, _kernel(command))
            case engine.Bind():
                yield from self._bind(command.ref, self._refs.get(command.source))
            case engine.Reduce():
                yield from self._reduce(command)
            case engine.Transfer():
                yield from self._transfer(command)
            case engine.CreateGroup():
                self._groups[command.ref] = {d: command.mesh.sizes[d] for d in command.dims}
            case engine.Borrow():
                # The borrow holds the storage too: the alias may be freed before the drop.
                self._lent[command.alias] = _hold(self._refs.get(command.tensor))
                yield from self._bind(command.alias, self._lent[command.alias])
                yield Mark(_ranks(command.mesh), self._stream(command.owner), command.alias)
            case engine.BorrowFirstUse(borrow=borrow):
                stream = self._stream(borrow.borrower)
                yield Wait(_ranks(borrow.mesh), stream, borrow.alias, self._origin(0))
            case engine.BorrowDrop(borrow=borrow):
                ranks = _ranks(borrow.mesh)
                yield Mark(ranks, self._stream(borrow.borrower), borrow.alias)
                yield Wait(ranks, self._stream(borrow.owner), borrow.alias, self._origin(0))
                yield from _release(self._lent.pop(borrow.alias))

    def _run(self, run: engine.Run, kernel: Kernel) -> Iterator[Step]:
        op, ranks = run.op, _ranks(run.op.mesh)
        creates: list[Storage] = []
        ended: list[Storage] = []
        results: list[_Shared | None] = []
        for index, output in enumerate(op.outputs):
            if output.alias is not None:
                shared = self._refs.get(run.operands[output.alias])
                results.append(shared)
                if shared and output.spec and _extent(output.spec) > shared.storage.nbytes:
                    # `resize_` and `out=` move every view of the storage to a larger one.
                    ended.append(shared.storage)
                    shared.storage = self._storage(output.spec)
                    creates.append(shared.storage)
            elif output.sibling is not None:
                results.append(results[output.sibling])
            elif output.spec is None:
                results.append(None)
            else:
                views = [o.spec for o in op.outputs if o.sibling == index and o.spec]
                creates.append(self._storage(max([output.spec, *views], key=_extent)))
                results.append(_Shared(creates[-1], ranks))
        origin, stream = self._origin(run.site), self._stream(op.stream)
        axes = self._group_axes(run) if not is_torch_op(op) else None
        kind = _GROUP_CALLS.get(op.name.rpartition(".")[2])
        if axes is not None and kind:
            yield Collective(ranks, axes, stream, kind, _payload(op, kind), tuple(creates), origin)
        else:
            if axes is not None:
                # What it sends is unknown, but its ranks do have to meet.
                yield Collective(ranks, axes, stream, "all_reduce", 0, (), origin)
                kernel = _with_unknown_traffic(kernel)
            scratch = op.watched.peak_bytes - sum(s.nbytes for s in creates) if op.watched else 0
            if scratch > 0:
                specs = [*(spec for _, spec in op.inputs), *(each.spec for each in op.outputs)]
                cuda = any(spec and spec.device == "cuda" for spec in specs)
                creates.append(Storage(next(self._storages), scratch, cuda))
                ended.append(creates[-1])
            yield Compute(ranks, stream, kernel, tuple(creates), origin)
        yield from (Free(ranks, storage.id) for storage in ended)
        for index, shared in enumerate(results):
            yield from self._bind(run.out + index, shared)

    def _group_axes(self, run: engine.Run) -> tuple[int, ...] | None:
        """The axes of the first process group among the operands, if all its members take part."""
        mesh = run.op.mesh
        for position, spec in run.op.inputs:
            dims = self._groups.get(run.operands[position]) if spec is None else None
            if dims is not None and dims.items() <= mesh.sizes.items():
                return tuple(mesh.labels.index(dim) for dim in dims)
        return None

    def _reduce(self, command: engine.Reduce) -> Iterator[Step]:
        if command.reduction == "stack":
            kind = "all_to_all" if command.scatter else "all_gather"
        else:
            kind = "reduce_scatter" if command.scatter else "all_reduce"
        sides = command.input_specs, command.output_specs
        nbytes = max(sum(map(dense_bytes, side)) for side in sides)
        ranks = _ranks(command.mesh)
        axes = tuple(command.mesh.labels.index(dim) for dim in command.dims)
        creates = tuple(map(self._storage, command.output_specs)) if command.fresh else ()
        stream = self._stream(command.stream)
        yield Collective(ranks, axes, stream, kind, nbytes, creates, self._origin(command.site))
        for ref, storage in zip(command.outputs, creates, strict=False):
            yield from self._bind(ref, _Shared(storage, ranks))

    def _transfer(self, command: engine.Transfer) -> Iterator[Step]:
        labels, names = command.destination.labels, command.source.labels
        source, ranks = _ranks(command.source), _ranks(command.destination)
        order = [names.index(label) for label in labels if label in names]
        storage = self._storage(command.spec)
        yield Send(
            Ranks(
                source.offset,
                tuple(source.sizes[axis] for axis in order),
                tuple(source.strides[axis] for axis in order),
            ),
            self._stream(command.source_stream),
            ranks,
            tuple(axis for axis, label in enumerate(labels) if label not in names),
            self._stream(command.destination_stream),
            storage.nbytes,
            (storage,),
            self._origin(command.site),
        )
        yield from self._bind(command.out, _Shared(storage, ranks))

    def _bind(self, ref: int, shared: _Shared | None) -> Iterator[Step]:
        previous = self._refs.pop(ref, None)
        if shared is not None:
            _hold(shared)
            self._refs[ref] = shared
        yield from _release(previous)

    def _storage(self, spec: engine.TensorSpec) -> Storage:
        return Storage(next(self._storages), _extent(spec), spec.device == "cuda")

    def _stream(self, stream: engine.StreamId) -> str:
        """A stream's name, numbered if another stream already has it."""
        if stream not in self._streams:
            name, taken = stream.name, {"main", *self._streams.values()}
            if stream != engine.MAIN and name in taken:
                name = f"{name} #{stream.id}"
            self._streams[stream] = name
        return self._streams[stream]

    def _origin(self, site: int) -> Origin:
        if site not in self._frames:
            frames = reversed(engine.frames_of(site))
            self._frames[site] = tuple(Frame(f.filename, f.lineno or 0, f.name) for f in frames)
        return Origin(next(self._commands), self._label, self._frames[site], self._clock())


def _hold(shared: _Shared | None) -> _Shared | None:
    if shared is not None:
        shared.holders += 1
    return shared


def _release(shared: _Shared | None) -> Iterator[Step]:
    if shared is not None:
        shared.holders -= 1
        if shared.holders == 0:
            yield Free(shared.ranks, shared.storage.id)


def _extent(spec: engine.TensorSpec) -> int:
    return 0 if spec.device == "meta" else spec.nbytes


def _ranks(mesh: Any) -> Ranks:
    block = mesh.ndslice
    return Ranks(block.offset, tuple(block.sizes), tuple(block.strides))


def _payload(op: engine.Op, kind: str) -> int:
    """The full size of the data in a torch.distributed call, which takes its outputs as inputs."""
    sizes = [dense_bytes(spec) for _, spec in op.inputs if spec]
    if kind == "all_to_all":
        return sum(sizes) // 2
    return max([*sizes, sum(sizes) - min(sizes, default=0)])


def _with_unknown_traffic(kernel: Kernel) -> Kernel:
    """A function's collectives are not among its ops, so the report must still name it."""
    unknown = kernel._replace(kind="opaque", parts=())
    return kernel._replace(parts=(*kernel.parts, unknown)) if kernel.kind == "function" else kernel


def _kernel(run: engine.Run) -> Kernel:
    op = run.op
    specs = {position: spec for position, spec in op.inputs if spec}
    created = [o.spec for o in op.outputs if o.spec and o.alias is None and o.sibling is None]
    mutated = [specs[position] for position in op.mutates if position in specs]
    if not is_torch_op(op):
        parts = op.watched.kernels if op.watched else None
        return describe_function(op.name, list(specs.values()), [*created, *mutated], parts)
    # Filling with specs in place of refs puts each tensor's metadata where the tensor stood.
    stand_ins: Sequence[Any] = [
        spec_of(value) if isinstance(value, torch.Tensor) else specs.get(at, value)
        for at, value in enumerate(run.operands)
    ]
    args, kwargs = engine.fill((op.args, op.kwargs), stand_ins, lambda spec: spec, 0)
    return describe_op(engine.resolve(op.function), args, kwargs, created, mutated)
