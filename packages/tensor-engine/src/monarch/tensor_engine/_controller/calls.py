"""Call any Python function on a mesh, with pytrees of tensors going in and out.

Threading: on the calling thread. Propagators run one at a time, under the fake mode's lock.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from monarch.tensor_engine._commands import Fetch, Op, Output, OwnRank, Run, Slot
from monarch.tensor_engine._controller import checks, inference, state, torch_private
from monarch.tensor_engine._controller.engine import new_refs
from monarch.tensor_engine._controller.future import Future, ready
from monarch.tensor_engine._controller.handles import Handle, Place
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._freezing import freeze
from monarch.tensor_engine._kernels import READERS, Apply, Hole, spec_of
from monarch.tensor_engine._sites import stack_site

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh

Function = str | Callable[..., Any]

Convert = Callable[[Any], Any]


def _unchanged(value: Any) -> Any:
    return value


class Outcome(NamedTuple):
    """What a call returns and changes. It holds for every call with the same `key()`."""

    leaves: tuple[Any, ...]  # the constants, and unbound references
    structure: torch_private.TreeSpec
    outputs: tuple[Output, ...] = ()
    mutates: tuple[int, ...] = ()
    watched: Any = None


_LEAF = torch_private.tree_flatten(None)[1]
NOTHING = Outcome((None,), _LEAF)


def one(output: Output) -> Outcome:
    return Outcome((None,), _LEAF, (output,))


def fingerprint(value: Any) -> object:
    """Return something that is equal for equal arguments, and stays as it is."""
    kind = type(value)
    if kind in (float, complex):
        return kind, repr(value)
    if kind in (type(None), bool, int, str, bytes, torch.dtype, torch.device, OwnRank):
        return kind, value
    if isinstance(value, torch.Tensor):
        with torch_private.local_torch():
            return spec_of(value), repr(value.tolist())
    if callable(value) and isinstance(value, Hashable) and not isinstance(value, torch.nn.Module):
        return kind, value
    with torch_private.local_torch():
        frozen, inside = freeze(value, is_operand)
    return kind, frozen, tuple(map(_ref, inside))


def aliasing(handles: Sequence[Handle]) -> list[int]:
    """For each handle, the position of the first that shares its storage."""
    first: dict[int, int] = {}
    return [first.setdefault(id(h.storage or h), at) for at, h in enumerate(handles)]


def is_operand(leaf: Any) -> bool:
    return type(leaf) is Tensor or (isinstance(leaf, Reference) and leaf.ref is not None)


def _handle(operand: Any) -> Handle | None:
    return operand._handle if type(operand) is Tensor else None


def _ref(operand: Any) -> int:
    return int((_handle(operand) or operand).ref)


class Call:
    """A function's arguments, checked, with the mesh and stream that it will run on."""

    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        mesh: DeviceMesh | None = None,
        *,
        allow_local: bool = False,
        place: Place | None = None,
    ) -> None:
        self.name = name
        self._leaves, self._structure = torch_private.tree_flatten((tuple(args), dict(kwargs)))
        self.operands: list[Any] = [leaf for leaf in self._leaves if is_operand(leaf)]
        self._handles = list(map(_handle, self.operands))
        self._place = place or self._choose_place(mesh)
        self.mesh, self.stream, self.engine = (
            self._place.mesh,
            self._place.stream,
            self._place.engine,
        )
        self.engine.require_open()
        problems = self._unreachable(self.operands) + ([] if allow_local else self._plain())
        checks.admit(name, self._place, self._handles, (), problems)

    def _choose_place(self, mesh: DeviceMesh | None) -> Place:
        first = next((handle for handle in self._handles if handle is not None), None)
        if first is not None:
            return (mesh or first.kind.place.mesh)._place(checks.stream_for(first))
        if mesh is None:
            active = state.factory_place()
            # A slice may use its parent's objects; any other mesh gives way to theirs.
            if active and all(each.mesh._contains(active.mesh) for each in self.operands):
                return active
            if not self.operands:
                raise ValueError(
                    f"Remote functions require an active device mesh, or a distributed argument: "
                    f"call {self.name} under mesh.activate()."
                )
            mesh = min((each.mesh for each in self.operands), key=len)
        assert mesh is not None
        return mesh._place(state.local.context.stream)

    def _unreachable(self, operands: Sequence[Any]) -> list[tuple[int, str]]:
        problems = []
        for at, each in enumerate(operands):
            if isinstance(each, Reference):
                if each.dropped:
                    problems.append((at, f"DROPPED: this {type(each).__name__} is dropped."))
                elif not each.mesh._contains(self.mesh):
                    problems.append((at, f"WRONG_MESH: it exists only on {each.mesh!r}."))
        return problems

    def _plain(self) -> list[tuple[int, str]]:
        tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        plain = [at for at, t in enumerate(tensors) if type(t) is not Tensor and t.dim()]
        return [(at, checks.LOCAL_TENSOR) for at in plain]

    def key(self) -> Hashable:
        def part(leaf: Any) -> object:
            if type(leaf) is Tensor:
                return leaf._handle.spec, leaf.requires_grad
            return (type(leaf), leaf.ref) if is_operand(leaf) else fingerprint(leaf)

        shared = aliasing([handle for handle in self._handles if handle is not None])
        return self._structure, tuple(map(part, self._leaves)), tuple(shared)

    def _fakes(self, cuda: str) -> dict[int, torch.Tensor]:
        storages: dict[int, torch.UntypedStorage] = {}
        by_wrapper: dict[int, torch.Tensor] = {}
        fakes = {}
        for at, (tensor, handle) in enumerate(zip(self.operands, self._handles, strict=True)):
            if handle is None:
                continue
            if id(tensor) not in by_wrapper:
                size = max(handle.spec.nbytes, handle.storage.nbytes if handle.storage else 0)
                storage = storages.setdefault(
                    id(handle.storage or handle), inference.meta_storage(size)
                )
                spec = handle.spec
                spec = spec._replace(device=cuda) if spec.device == "cuda" else spec
                fake = inference.fake_tensor(spec, storage)
                by_wrapper[id(tensor)] = fake.requires_grad_(tensor.requires_grad)
            fakes[at] = by_wrapper[id(tensor)]
        return fakes

    def propagate(self, propagator: Callable[..., Any]) -> Outcome:
        """Learn the call's outcome by running `propagator` on fake arguments."""
        try:
            return self._propagate(propagator, "cuda")
        except RuntimeError as error:
            if not inference.wants_cuda(error):
                raise
        return self._propagate(propagator, "meta")

    def _propagate(self, propagator: Callable[..., Any], cuda: str) -> Outcome:
        """`cuda` is the device on which the propagator sees CUDA tensors."""
        with state.on_controller(), torch.inference_mode(False), torch.no_grad():
            fakes = self._fakes(cuda)
            by_id = {id(self.operands[at]): fake for at, fake in fakes.items()}
            given = [by_id.get(id(leaf), leaf) for leaf in self._leaves]
            args, kwargs = torch_private.tree_unflatten(given, self._structure)
            before = {at: torch_private.version(fake) for at, fake in fakes.items()}
            with inference.faking():
                leaves, structure = torch_private.tree_flatten(propagator(*args, **kwargs))
            mutates = tuple(at for at in fakes if torch_private.version(fakes[at]) != before[at])
            owners = {torch_private.storage_id(fakes[at]): at for at in reversed(fakes)}
            fresh: dict[int, int] = {}
            outputs: list[Output] = []
            for at, leaf in enumerate(leaves):
                if type(leaf) is Tensor:
                    raise TypeError(
                        f"The propagator of {self.name} returned a distributed tensor that it was "
                        "not given. Pass that tensor as an argument."
                    )
                if isinstance(leaf, torch.Tensor):
                    spec = spec_of(leaf, "cuda" if leaf.device.type == cuda else None)
                    storage = torch_private.storage_id(leaf)
                    outputs.append(Output(at, spec, owners.get(storage), fresh.get(storage)))
                    if storage not in owners:
                        fresh.setdefault(storage, len(outputs) - 1)
                    leaves[at] = None
                elif isinstance(leaf, Reference):
                    outputs.append(Output(at, None))
                    leaves[at] = leaf._unbound()
        return Outcome(tuple(leaves), structure, tuple(outputs), mutates)

    def _freeze(self, function: Function) -> tuple[Apply, list[Any]]:
        """Also return the operands that were inside a closure or an object that is no pytree."""
        count = len(self.operands)
        holes = map(Hole, range(count))
        leaves = [
            next(holes) if is_operand(leaf) else Hole(count) if type(leaf) is OwnRank else leaf
            for leaf in self._leaves
        ]
        arguments = torch_private.tree_unflatten(leaves, self._structure)
        with torch_private.local_torch():
            frozen, inside = freeze((function, arguments), is_operand)
        if inside:
            problems = self._unreachable(inside)
            checks.admit(self.name, self._place, list(map(_handle, inside)), (), problems)
        return Apply(frozen, count + 1), inside

    def _op(self, function: Function, outcome: Outcome) -> tuple[Op, list[Any]]:
        if outcome.mutates:
            checks.admit(self.name, self._place, self._handles, outcome.mutates)
            written = [self.operands[at] for at in outcome.mutates]
            torch.autograd.graph.increment_version([t for t in written if type(t) is Tensor])
        operands, handles = self.operands, self._handles
        args: tuple[Any, ...] = tuple(map(Slot, range(len(operands))))
        if function not in READERS:
            applied, inside = self._freeze(function)
            function = cast(Function, applied)
            operands, handles = operands + inside, [*handles, *map(_handle, inside)]
            args = (*args, OwnRank(), *map(Slot, range(len(args), len(operands))))
            for handle in handles:
                if handle is not None and handle.storage is not None:
                    handle.storage.forget_value()  # it may write without having said so
        op = Op(
            self.name,
            function,
            args,
            {},
            self.mesh._shape,
            self.stream,
            tuple((at, h.spec if h else None) for at, h in enumerate(handles)),
            outcome.outputs,
            outcome.mutates,
            bool(outcome.outputs) and outcome.structure.is_leaf(),
            torch.get_default_dtype(),
            outcome.watched,
        )
        return op, operands

    def run(self, function: Function, outcome: Outcome) -> Any:
        """Start `function` on every process, and return its result as `outcome` describes it."""
        op, operands = self._op(function, outcome)
        context = state.local.context
        if self._place is not context.place:
            context.move(self._place, False)
        out = new_refs(len(op.outputs))
        leaves = list(outcome.leaves)
        made: dict[int, Handle] = {}
        for at, output in enumerate(op.outputs):
            if output.spec is None:
                if context.batch is not None and context.batch.records:
                    raise NotImplementedError(
                        f"{self.name} returns an object that is not a tensor, which a compiled "
                        "function cannot make anew each time. Make it outside, and pass it in."
                    )
                leaves[output.leaf] = leaves[output.leaf]._bound(out + at, self.mesh)
                continue
            base = made.get(-1 if output.sibling is None else output.sibling)
            base = base if output.alias is None else self._handles[output.alias]
            made[at] = Handle(
                out + at, self._place.kind(output.spec), base.viewed() if base else None
            )
            leaves[output.leaf] = wrap(made[at])
        records = context.batch is not None and context.batch.records
        self.engine.emit(
            Run(op, stack_site(), out, tuple(map(_ref, operands))),
            (self.name, self.key(), op.outputs) if records else None,
            [each._handle for each in operands if type(each) is Tensor],
            [handle for at in op.mutates if (handle := self._handles[at]) is not None],
            list(made.values()),
            [each for each in operands if type(each) is not Tensor],
        )
        return torch_private.tree_unflatten(leaves, outcome.structure)

    def _fetch(
        self, function: Function, outcome: Outcome, rank: int | None, convert: Convert
    ) -> Future[Any]:
        op, operands = self._op(function, outcome._replace(outputs=()))
        source = self.engine.fetch(Fetch(op, stack_site(), tuple(map(_ref, operands)), rank))
        if source is None:
            return ready([None] * (len(self.mesh) if rank is None else 1), convert)
        return Future(source, convert, f"the result of {self.name}")

    def fetch(
        self,
        function: Function,
        shard: Mapping[str, int] | None = None,
        outcome: Outcome = NOTHING,
        convert: Convert = _unchanged,
    ) -> Future[Any]:
        """Run `function` on one process, by default the first, and bring back its result."""
        return self._fetch(function, outcome, self.mesh._rank_of(shard), lambda got: convert(*got))

    def fetch_all(
        self, function: Function, outcome: Outcome = NOTHING, convert: Convert = _unchanged
    ) -> Future[Any]:
        """Run `function` on every process, and bring back the results in mesh order."""
        return self._fetch(function, outcome, None, convert)
