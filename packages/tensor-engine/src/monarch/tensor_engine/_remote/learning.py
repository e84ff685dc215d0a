"""Cached propagation: learn what a function returns from its first call with each key.

That call is the real one, on every rank, so no side effect happens twice.

Threading: as tensors. Two threads that miss at once each learn from their own call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from monarch.tensor_engine._commands import Output
from monarch.tensor_engine._controller.calls import Call, Outcome, one
from monarch.tensor_engine._controller.mesh import DeviceMesh, RemoteProcessGroup
from monarch.tensor_engine._freezing import freeze
from monarch.tensor_engine._kernels import spec_of
from monarch.tensor_engine._remote.functions import aligned, aligned_leaves, skeleton
from monarch.tensor_engine._remote.opaque import OpaqueRef
from monarch.tensor_engine._remote.pretend import pretend
from monarch.tensor_engine._worker import layout
from monarch.tensor_engine._worker.groups import SingleControllerProcessGroupWrapper

_KEYS_KEPT = 1024
_ONE_REF = one(Output(0, None))._replace(leaves=(OpaqueRef(),))


def key_of(call: Call) -> Hashable:
    """As `Call.key`, except that process groups of one form are alike."""
    key: Any = call.key()
    structure, parts, shared = key
    parts = tuple(
        (leaf.dims, leaf.size()) if isinstance(leaf, RemoteProcessGroup) else part
        for leaf, part in zip(call._leaves, parts, strict=True)
    )
    return structure, parts, shared, torch.get_default_dtype(), call.engine.backend.computes


def _observe(
    function: Callable[..., Any], positions: list[int], /, *args: Any, **kwargs: Any
) -> OpaqueRef:
    """Run on a worker. `positions` are those of the operands among the arguments' leaves."""
    given = tree_leaves((args, kwargs))
    operands = enumerate(given[position] for position in positions)
    tensors = {at: each for at, each in operands if isinstance(each, torch.Tensor)}
    versions = {at: tensor._version for at, tensor in tensors.items()}
    result = function(*args, **kwargs)
    mutates = tuple(at for at, tensor in tensors.items() if tensor._version != versions[at])
    owners = {tensors[at].untyped_storage(): at for at in reversed(tensors)}
    fresh: dict[torch.UntypedStorage, int] = {}
    outputs: list[Output] = []
    leaves, structure = tree_flatten(result)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            spec, storage = spec_of(leaf), leaf.untyped_storage()
            outputs.append(Output(at, spec, owners.get(storage), fresh.get(storage)))
            if storage not in owners:
                fresh.setdefault(storage, len(outputs) - 1)
            leaves[at] = None
        elif isinstance(leaf, OpaqueRef):
            outputs.append(Output(at, None))
            leaves[at] = OpaqueRef()
        elif isinstance(leaf, SingleControllerProcessGroupWrapper):
            raise TypeError("A remote function can return a process group only in an OpaqueRef.")
        elif freeze(leaf, torch.is_tensor)[1]:
            # As a constant, it would hold the first rank's first values for ever.
            raise TypeError(
                f"The function returned tensors inside a {type(leaf).__name__}, which is not a "
                "pytree. Return them in a tuple, list or dict, or wrap the object in an OpaqueRef."
            )
    return OpaqueRef((result, Outcome(tuple(leaves), structure, tuple(outputs), mutates)))


def _outcome_of(held: OpaqueRef) -> Any:
    return held.value[1]


def _result_of(outcome: Outcome, operands: Any, held: OpaqueRef) -> Any:
    return aligned_leaves(outcome, held.value[0])


def _learn(call: Call, function: Callable[..., Any]) -> tuple[Outcome, Any]:
    operands = {id(each) for each in call.operands}
    positions = [at for at, leaf in enumerate(call._leaves) if id(leaf) in operands]
    held = call.run(functools.partial(_observe, function, positions), _ONE_REF)
    outcome: Outcome = Call(call.name, (held,), {}, place=call._place).fetch(_outcome_of).result()
    # The operands come first again, so the outcome's positions hold for this call too.
    opening = Call(call.name, (call.operands, held), {}, place=call._place)
    return outcome, opening.run(functools.partial(_result_of, skeleton(outcome)), outcome)


def _trace(call: Call, function: Callable[..., Any], reason: str) -> Outcome:
    rank = call.mesh._shape.rank_at(0)
    watch = getattr(call.engine.backend, "watch", contextlib.nullcontext)
    watched = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal watched
        with pretend(rank, len(call.engine.backend.shape)) as idle_group:

            def stand_in(group: RemoteProcessGroup) -> Any:
                return idle_group(layout.group_ranks(group.mesh._shape, group.dims, rank))

            args, kwargs = tree_map_only(RemoteProcessGroup, stand_in, (args, kwargs))
            with torch.enable_grad(), watch() as watched:
                return function(*args, **kwargs)

    try:
        return call.propagate(run)._replace(watched=watched)
    except Exception as error:
        raise RuntimeError(
            f"The first call of {call.name} cannot wait for the workers {reason}, and running it "
            f"on fake tensors failed with {error!r}. Give it propagate=, a function that returns "
            "tensors of the right shapes."
        ) from error


def _why_no_answer(call: Call) -> str | None:
    if not call.engine.backend.computes:
        return "in a simulation"
    if call.engine.recording:
        return "inside coalescing() or a compiled function"
    mesh = call.mesh._shape
    for each in call.operands:
        if isinstance(each, RemoteProcessGroup):
            members = layout.group_ranks(each.mesh._shape, each.dims, mesh.rank_at(0))
            if not all(layout.contains(mesh, rank) for rank in members):
                return "while the rest of its process group has yet to be given its part"
    return None


class Memory:
    """The outcomes of one function."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, Outcome] = {}

    def __reduce__(self) -> Any:
        return Memory, ()

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        mesh: DeviceMesh | None = None,
        key: Hashable = None,
    ) -> Any:
        call = Call(name, args, kwargs, mesh)
        key = key_of(call) if key is None else key
        outcome = self._outcomes.get(key)
        if outcome is None:
            if len(self._outcomes) >= _KEYS_KEPT:
                self._outcomes.clear()
            reason = _why_no_answer(call)
            if reason is None:
                self._outcomes[key], result = _learn(call, function)
                return result
            outcome = self._outcomes[key] = _trace(call, function, reason)
        return call.run(aligned(function, outcome), outcome)
