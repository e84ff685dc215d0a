"""Wrap a function so that calling it runs it on every process of a mesh.

Threading: as tensors.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from torch.utils._pytree import tree_leaves

from monarch.actor import ValueMesh
from monarch.actor.extension import ReplyStream
from monarch.tensor_engine._controller.calls import NOTHING, Call, Outcome
from monarch.tensor_engine._controller.future import Future
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.state import active_mesh
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._remote.functions import aligned, name_of, portable, resolve_function
from monarch.tensor_engine._remote.learning import Memory
from monarch.tensor_engine._worker.groups import current

Propagation: TypeAlias = Callable[..., Any] | Literal["inspect", "cached", "mocked"] | None

_chooser = random.Random()  # not the module's own, which the program may have seeded


def check_propagation(propagate: object) -> None:
    if not callable(propagate) and propagate not in (None, "inspect", "cached", "mocked"):
        raise ValueError(
            f"propagate={propagate!r} is not known. Give a function of fake tensors, 'inspect', "
            "'cached' or None."
        )


def declared_outcome(call: Call, propagate: Propagation) -> Outcome:
    """Return what a propagator says of a call. Without one, it returns and writes nothing."""
    if callable(propagate):
        return call.propagate(propagate)
    if propagate == "mocked":
        raise NotImplementedError("mocked propagation is not implemented; give a propagator.")
    return NOTHING


def run_on(
    mesh: DeviceMesh | None,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    propagate: Propagation,
    kwargs: Mapping[str, Any] | None = None,
    *,
    allow_local: bool = False,
) -> Any:
    call = Call(name, args, kwargs or {}, mesh, allow_local=allow_local)
    outcome = declared_outcome(call, propagate)
    return call.run(aligned(function, outcome), outcome)


class Remote:
    """A function for the workers. Call it for distributed results, or use an adverb for values."""

    def __init__(self, function: object, propagate: Propagation) -> None:
        check_propagation(propagate)
        self._monarch_function = resolve_function(function)
        self.propagate = propagate
        self.name = name_of(self._monarch_function)
        self._memory = Memory()
        if callable(function):
            functools.update_wrapper(self, function, updated=())

    @property
    def portable(self) -> Callable[..., Any]:
        return portable(self._monarch_function)

    def __repr__(self) -> str:
        return f"remote({self.name})"

    def __reduce__(self) -> Any:
        # The function may refer back to this wrapper, so it cannot be a constructor argument.
        state = {**vars(self), "_monarch_function": self.portable}
        state.pop("__wrapped__", None)
        return object.__new__, (Remote,), state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current.rank is not None and active_mesh() is None:
            return self._monarch_function(*args, **kwargs)  # one remote function calls another
        if self.propagate in (None, "cached"):
            return self._memory.call(self.name, self.portable, args, kwargs)
        return run_on(None, self.name, self.portable, args, self.propagate, kwargs)

    rref = __call__

    def _on_active_mesh(self, args: Any, kwargs: Any) -> tuple[Call, Outcome]:
        mesh = active_mesh()
        if mesh is None:
            raise ValueError(
                f"Calling {self!r} as an endpoint requires an active proc_mesh: use "
                "`with procs.activate():`."
            )
        distributed = any(type(leaf) is Tensor for leaf in tree_leaves((args, kwargs)))
        call = Call(self.name, args, kwargs, None if distributed else mesh, allow_local=True)
        if not call.mesh._contains(mesh):
            raise ValueError(
                f"The active mesh, {mesh!r}, is not a subset of the mesh of the arguments of "
                f"{self!r}, {call.mesh!r}."
            )
        call.mesh = mesh
        return call, declared_outcome(call, self.propagate)

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Run on every process of the active mesh, and bring back each result."""
        call, outcome = self._on_active_mesh(args, kwargs)
        shape = call.mesh._shape
        return call.fetch_all(self.portable, outcome, functools.partial(ValueMesh, shape))

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run on the active mesh's only process."""
        call, outcome = self._on_active_mesh(args, kwargs)
        if len(call.mesh) != 1:
            raise ValueError(
                f"Can only use 'call_one' on a single Actor or process: call_one requires exactly "
                f"1 actor, but the active mesh has {len(call.mesh)}. Activate a slice, or use call."
            )
        return call.fetch(self.portable, None, outcome)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run on one process of the active mesh, picked at random."""
        call, outcome = self._on_active_mesh(args, kwargs)
        shard = {dim: _chooser.randrange(size) for dim, size in call.mesh.sizes.items()}
        return call.fetch(self.portable, shard, outcome)

    def stream(self, /, *args: Any, **kwargs: Any) -> ReplyStream[Any]:
        """Run on every process of the active mesh, and give a future for each."""
        call, outcome = self._on_active_mesh(args, kwargs)
        points = (call.mesh._shape.coordinates(rank) for rank in call.mesh._shape.ranks())
        return ReplyStream([call.fetch(self.portable, point, outcome) for point in points])

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Run on every process of the active mesh, and discard the results."""
        call, outcome = self._on_active_mesh(args, kwargs)
        call.run(self.portable, NOTHING._replace(mutates=outcome.mutates))


@overload
def remote(function: None = None, *, propagate: Propagation = None) -> Callable[[Any], Remote]: ...
@overload
def remote(function: str | Callable[..., Any], *, propagate: Propagation = None) -> Remote: ...
def remote(function: Any = None, *, propagate: Propagation = None) -> Any:
    """Make a callable, a torch op or a dotted path run on the workers. Also a decorator.

    `propagate` tells the controller what a call returns: a function of fake arguments, "inspect"
    for nothing, or None or "cached" to learn it from the first call with such arguments.
    """
    if function is None:
        check_propagation(propagate)
        return functools.partial(Remote, propagate=propagate)
    return Remote(function, propagate)


def call_on_shard_and_fetch(
    function: Any, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
) -> Future[Any]:
    """Run a remote function on one process, by default the first, and bring back its result."""
    wrapped = function if isinstance(function, Remote) else Remote(function, None)
    call = Call(wrapped.name, args, kwargs, allow_local=True)
    return call.fetch(wrapped.portable, shard, declared_outcome(call, wrapped.propagate))
