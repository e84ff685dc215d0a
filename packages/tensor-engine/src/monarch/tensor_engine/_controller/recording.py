"""Send a block as one batch (`coalescing`), or record it once and replay it (`compile`).

Threading: a block takes the commands of the thread that entered it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch

from monarch.tensor_engine._commands import Bind, Command, Forget, Record, Replay
from monarch.tensor_engine._controller import checks, state, torch_private
from monarch.tensor_engine._controller.calls import aliasing, fingerprint
from monarch.tensor_engine._controller.engine import Engine, new_refs
from monarch.tensor_engine._controller.handles import Handle, Kind, Loan, Storage
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._sites import stack_site

P = ParamSpec("P")
R = TypeVar("R")
_RECORDINGS_KEPT = 256


class _Step(NamedTuple):
    command: Command
    what: object
    reads: Sequence[Handle]
    writes: Sequence[Handle]
    made: Sequence[Handle]
    keep: object


class _Block:
    records = False

    def __init__(self) -> None:
        self.engines: list[Engine] = []
        self.loans: list[Loan] = []

    def _note(self, engine: Engine, keep: object) -> None:
        if engine not in self.engines:
            self.engines.append(engine)
            engine.hold(0 if self.records else 1)
        if isinstance(keep, Loan) and keep not in self.loans:
            self.loans.append(keep)

    def add(self, engine: Engine, command: Command, *about: Any) -> None:
        self._note(engine, about[-1])
        engine.queue.append(command)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        context = state.local.context
        outer, context.batch = context.batch, self
        try:
            yield
        finally:
            context.batch = outer
            left = [loan for loan in self.loans if not loan.ended]
            for loan in left:
                loan.end(stack_site())
        if left:
            raise RuntimeError(
                "Borrows made inside coalescing() or a compiled function need to be dropped "
                "before it ends. Use `with borrow:`, or call borrow.drop()."
            )


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Send the commands of the block together, when it ends. Blocks nest."""
    if state.local.context.batch is not None:
        yield
        return
    block = _Block()
    try:
        with block.entered():
            yield
    finally:
        for engine in block.engines:
            engine.hold(-1)
        for engine in block.engines:
            if not engine.holds:
                engine.flush()


class _Recorder(_Block):
    records = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []

    def add(self, engine: Engine, command: Command, *about: Any) -> None:
        self._note(engine, about[-1])
        self.steps.append(_Step(command, *about))


def _bind(ref: int, source: int, kind: Kind) -> Bind:
    return Bind(ref, source, kind.place.mesh._shape, kind.place.stream)


def _comparable(what: Any) -> Any:
    if isinstance(what, (list, tuple)):
        return [_comparable(item) for item in what]
    return fingerprint(what) if isinstance(what, (torch.Tensor, float)) else what


class _Result(NamedTuple):
    leaf: int
    ref: int  # inside the recording
    kind: Kind
    input: int | None  # it shares the storage of this argument or captured tensor
    sibling: int | None  # or of this earlier result
    nbytes: int


class _Recording:
    """One run of a function. Its arguments have refs of their own, which each replay binds."""

    def __init__(self, name: str, run: Callable[[list[Tensor]], Any], given: list[Tensor]) -> None:
        self.id = 0
        self.name = name
        self.verified = False
        formals = [Handle(new_refs(), t._handle.kind, t._handle.viewed()) for t in given]
        recorder = _Recorder()
        try:
            with recorder.entered():
                wrappers = [wrap(formal) for formal in formals]
                for wrapper, tensor in zip(wrappers, given, strict=True):
                    wrapper.requires_grad_(tensor.requires_grad)
                leaves, self._structure = torch_private.tree_flatten(run(wrappers))
            self._study(recorder, formals, leaves)
        finally:
            # What the function leaked exists only while a replay runs.
            gone = Storage(0)
            gone.dropped, gone.watched = stack_site(), True
            for handle in (*formals, *(h for step in recorder.steps for h in step.made)):
                if handle.storage is not None:
                    handle.storage.refs.discard(handle.ref)
                handle.storage = gone

    def _study(self, recorder: _Recorder, formals: list[Handle], leaves: list[Any]) -> None:
        returned = {at: leaf for at, leaf in enumerate(leaves) if type(leaf) is Tensor}
        handles = [tensor._handle for tensor in returned.values()]
        checks.admit(self.name, None, handles, (), checks.needing_grad(list(returned.values())))
        steps = recorder.steps
        inner = [*formals, *(handle for step in steps for handle in step.made)]
        numbers = {handle.ref: at for at, handle in enumerate(inner)}
        used = [*(handle for step in steps for handle in step.reads), *handles]
        self._captured = list({h.ref: h for h in used if h.ref not in numbers}.values())
        inputs = [*formals, *self._captured]
        engines = {*recorder.engines, *(handle.kind.place.engine for handle in inputs)}
        if len(engines) > 1:
            raise NotImplementedError(
                f"{self.name} uses more than one root mesh, which one recording cannot."
            )
        self._engine = next(iter(engines), None)

        written = {id(handle.shared()) for step in steps for handle in step.writes}
        self._written = {at for at, h in enumerate(inputs) if id(h.shared()) in written}
        self._formals = [(handle.ref, handle.kind) for handle in formals]
        self._leaves = [None if at in returned else leaf for at, leaf in enumerate(leaves)]
        owners = {id(handle.shared()): at for at, handle in enumerate(inputs)}
        firsts = aliasing(handles)
        self._results = [
            _Result(
                leaf,
                handle.ref,
                handle.kind,
                owners.get(id(handle.shared())),
                firsts[at] if firsts[at] != at else None,
                handle.shared().nbytes,
            )
            for at, (leaf, handle) in enumerate(zip(returned, handles, strict=True))
        ]

        last_use = {h.ref: at for at, s in enumerate(steps) for h in (*s.reads, *s.made)}
        kept = {handle.ref for handle in handles}
        frees: dict[int, list[int]] = {}
        for handle in inner:
            if handle.ref not in kept:
                frees.setdefault(last_use.get(handle.ref, -1), []).append(handle.ref)
        self._commands: list[Command] = [*frees.get(-1, ())]
        for at, step in enumerate(steps):
            self._commands += [step.command, *frees.get(at, ())]
        self._last_frees = tuple(sorted(kept & numbers.keys()))
        self._keep = [step.keep for step in steps if not isinstance(step.keep, Loan)]
        self._objects = [each for keep in self._keep if type(keep) is list for each in keep]

        def numbered(group: Sequence[Handle]) -> list[Any]:
            return [(numbers.get(h.ref, -h.ref), h.kind) for h in group]

        self._outline = [
            (_comparable(step.what), numbered(step.reads), numbered(step.made)) for step in steps
        ]
        self._outline.append((self._structure, numbered(handles), []))

    def check_against(self, again: _Recording) -> None:
        pairs = zip(self._outline, again._outline, strict=False)
        at = next((at for at, (first, second) in enumerate(pairs) if first != second), None)
        if at is not None:
            raise RuntimeError(
                f"{self.name} diverges from its recording at command {at}: it issues other "
                "operations, numbers or captured tensors when called again with the same kind of "
                "arguments. Pass whatever changes as an argument."
            )
        self.verified = True

    def replay(self, given: list[Tensor]) -> Any:
        inputs = [*(tensor._handle for tensor in given), *self._captured]
        dropped = [
            (at, "DROPPED: a captured object is dropped.")
            for at, each in enumerate(self._objects)
            if each.dropped
        ]
        checks.admit(self.name, None, inputs, self._written, dropped)
        leaves = list(self._leaves)
        engine = self._engine
        if engine is not None:
            if not self.id:
                self._farewell = Forget(new_refs())
                self.id = self._farewell.id
                engine.queue.append(Record(self.id, tuple(self._commands)))
            out = new_refs(len(self._results))
            made: list[Handle] = []
            for result in self._results:
                if result.input is not None:
                    storage = inputs[result.input].viewed()
                elif result.sibling is not None:
                    storage = made[result.sibling].shared()
                else:
                    storage = Storage(result.nbytes)
                made.append(Handle(out + len(made), result.kind, storage))
                leaves[result.leaf] = wrap(made[-1])
            pairs = zip(self._formals, inputs, strict=False)
            before = tuple(_bind(ref, actual.ref, kind) for (ref, kind), actual in pairs)
            after = (_bind(out + at, r.ref, r.kind) for at, r in enumerate(self._results))
            fresh = (out + at for at, r in enumerate(self._results) if r.input is None)
            effects = (*fresh, *(inputs[at].ref for at in self._written))
            engine.emit(Replay(self.id, before, (*after, *self._last_frees), effects))
            if changed := [tensor for at, tensor in enumerate(given) if at in self._written]:
                torch.autograd.graph.increment_version(changed)
        return torch_private.tree_unflatten(leaves, self._structure)

    def __del__(self) -> None:
        if self.id and self._engine is not None:
            self._engine.queue.append(self._farewell)


def _key_part(leaf: Any) -> object:
    if type(leaf) is Tensor:
        return leaf._handle.kind, leaf.requires_grad
    if isinstance(leaf, Reference):
        return type(leaf), leaf.ref
    if isinstance(leaf, Hashable) and not isinstance(leaf, (torch.Tensor, float, complex)):
        return type(leaf), leaf  # such as `self`, which need not be picklable
    return fingerprint(leaf)


def _compiled(function: Callable[P, R], verify: bool) -> Callable[P, R]:
    name = f"the compiled function {getattr(function, '__qualname__', function)}"
    recordings: dict[Hashable, _Recording] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        context = state.local.context
        if context.batch is not None and context.batch.records:
            return function(*args, **kwargs)
        leaves, structure = torch_private.tree_flatten((args, kwargs))
        given = [leaf for leaf in leaves if type(leaf) is Tensor]
        handles = [tensor._handle for tensor in given]
        checks.admit(name, None, handles, (), checks.needing_grad(given))
        key = (
            structure,
            tuple(map(_key_part, leaves)),
            tuple(aliasing(handles)),
            context.mesh,
            context.stream,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
        )

        def run(formals: list[Tensor]) -> Any:
            fresh = iter(formals)
            swapped = [next(fresh) if type(leaf) is Tensor else leaf for leaf in leaves]
            inner_args, inner_kwargs = torch_private.tree_unflatten(swapped, structure)
            return function(*inner_args, **inner_kwargs)

        recording = recordings.get(key)
        if recording is None:
            if len(recordings) >= _RECORDINGS_KEPT:
                del recordings[next(iter(recordings))]
            recording = recordings[key] = _Recording(name, run, given)
        elif verify and not recording.verified:
            recording.check_against(_Recording(name, run, given))
        result: R = recording.replay(given)
        return result

    return call


@overload
def compile(fn: Callable[P, R], verify: bool = True) -> Callable[P, R]: ...
@overload
def compile(fn: None = None, verify: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(fn: Any = None, verify: bool = True) -> Any:
    """Record a function's commands once for each kind of arguments, and then replay them.

    A replay runs none of the function's Python. With `verify`, the second call records again and
    raises if the commands differ.
    """
    return functools.partial(_compiled, verify=verify) if fn is None else _compiled(fn, verify)
