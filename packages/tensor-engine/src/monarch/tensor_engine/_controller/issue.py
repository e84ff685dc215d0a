"""Issue any torch op: find or make its plan, check its arguments, and build its results.

Threading: on the thread that runs the op, inside dispatch.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch

from monarch.tensor_engine._commands import Op, Output, Run, Slot, fill
from monarch.tensor_engine._controller import checks, inference, plans, state, torch_private
from monarch.tensor_engine._controller.dynamic import ask_workers
from monarch.tensor_engine._controller.engine import new_refs
from monarch.tensor_engine._controller.handles import CUDA_STAND_IN, Handle, Place
from monarch.tensor_engine._controller.ops import OpInfo
from monarch.tensor_engine._controller.plans import Plan
from monarch.tensor_engine._controller.tensor import Tensor, rebind, wrap, wrap_view
from monarch.tensor_engine._sites import line_site

#: The most elements of a constant that the controller keeps its own copy of.
CONSTANT_ELEMENTS = 64
# Following a constant costs several times what an op does, so stop if nothing reads it.
_UNREAD_OPS = 8
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})


def _stays_local(operands: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For an op with no distributed argument: all but factories and moves to CUDA stay here."""
    device = kwargs.get("device")
    if device is not None and (device == CUDA_STAND_IN or device.type == "cuda"):
        return False
    has_tensors = any(isinstance(each, torch.Tensor) for each in operands)
    return has_tensors or (device is not None and device.type != "cpu")


def _may_travel(plan: Plan, at: int, tensor: torch.Tensor) -> bool:
    """Whether a plain tensor may be sent along with this op."""
    base = plan.question.info.base
    if (
        at in plan.written
        or tensor.is_meta
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    ):
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return False  # its gradient would be distributed
    if base == "_to_copy":
        return not isinstance(tensor, torch.nn.Parameter)  # `distribute` keeps a module's ties
    if tensor.dim() == 0 or base in ("copy_", "_foreach_copy_"):
        return True
    if torch_private.current_node() is not None:
        return True  # saved by autograd, which the user has no way to distribute
    # With no mesh active, torch itself makes a plain tensor of the list in `x[[0, 2]]`.
    return base in _INDEXING and at > 0 and state.local.context.mesh is None


def _admit(plan: Plan, place: Place, operands: Sequence[Any], written: Sequence[int]) -> None:
    handles = [each._handle if type(each) is Tensor else None for each in operands]
    refused = [
        (at, checks.LOCAL_TENSOR) for at in plan.plain if not _may_travel(plan, at, operands[at])
    ]
    checks.admit(plan.question.info.name, place, handles, written, refused)


def _plan(info: OpInfo, args: Any, kwargs: Any, place: Place, operands: Sequence[Any]) -> Plan:
    place.engine.require_open()
    asked = plans.question(info, args, kwargs)
    plan = Plan(asked, place, operands)
    _admit(plan, place, operands, ())
    device = asked.kwargs.get("device")
    if device is not None and device.type == "cuda" and not place.engine.uses_cuda():
        raise RuntimeError(
            f"{info.name} asks for a CUDA tensor, but the processes of {place.mesh!r} have no "
            "GPU. Use device='cpu', or start the mesh on hosts with GPUs."
        )
    seeded = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
    if not seeded and (found := inference.infer(asked)) is not None:
        plan.define(found)
    return plan


def issue(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    key: list[Any] = [info, torch.get_default_dtype()]
    operands: list[Any] = []
    for arg in args:
        plans.encode(arg, info.loose, info.foreach, key, operands)
    for name, arg in kwargs.items():
        key.append(name)
        plans.encode(arg, info.loose, info.foreach, key, operands)

    tensors = [each for each in operands if type(each) is Tensor]
    if tensors:
        first = tensors[0]._handle
        place, stream = first.kind.place, checks.stream_for(first)
        if stream is not place.stream:
            place = place.mesh._place(stream)
    else:
        # Ops from outside aten with no tensors, such as the profiler's marks, are not factories.
        stays = not (info.builtin or "device" in kwargs) or _stays_local(operands, kwargs)
        active = None if stays else state.factory_place()
        if active is None:
            return info.op(*args, **kwargs)
        place = active
        key.append(place)

    signature = tuple(key)
    plan = plans.cache.get(signature)
    if plan is None:
        if plans.UNSENDABLE in signature:
            raise TypeError(
                f"An argument of {info.name} cannot be pickled, so the op cannot go to a mesh. "
                "Make that object, and call the op, inside a monarch.remote function."
            )
        plan = _plan(info, args, kwargs, place, operands)
        plans.store(signature, plan)

    context = state.local.context
    if place is not context.place:
        context.move(place, any(tensor.requires_grad for tensor in tensors))

    watched = [t for t in tensors if t._handle.storage is not None and t._handle.storage.watched]
    values = _constants(plan, operands) if watched and len(watched) == len(tensors) else None
    if watched or plan.plain or place is not plan.place:
        _admit(plan, place, operands, plan.written)
    if not plan.id:
        return ask_workers(plan, args, kwargs, operands)
    return _send(plan, operands, values)


def _constants(plan: Plan, operands: Sequence[Any]) -> list[Any] | None:
    """Return the operands' values, if the controller can compute this op's result as well."""
    info, batch = plan.question.info, state.local.context.batch
    if not (plan.id and info.rehearsed) or plan.reshaped or info.base == "empty_like":
        return None
    if batch is not None and batch.records:
        return None
    if any(k.spec.numel > CONSTANT_ELEMENTS or k.spec.device != "cpu" for k in plan.kinds):
        return None
    values = [each._handle.value if type(each) is Tensor else each for each in operands]
    return None if any(value is None for value in values) else values


def _mirror(plan: Plan, operands: Sequence[Any], values: list[Any], results: list[Any]) -> None:
    age = 1 + max(each._handle.shared().age for each in operands if type(each) is Tensor)
    if age > _UNREAD_OPS:
        return
    asked = plan.question
    args, kwargs = fill((asked.args, asked.kwargs), values, lambda value: value, 0)
    # If it fails here it fails on the workers too, and a fetch reports that.
    with contextlib.suppress(Exception), torch_private.local_torch(), torch.inference_mode():
        computed = asked.info.op(*args, **kwargs)
        leaves = [computed] if plan.op.single else torch_private.tree_leaves(computed)
        for at in plan.written:
            operands[at]._handle.remember(values[at], age)
        for result, leaf in zip(results, leaves, strict=True):
            if type(result) is Tensor and result.dtype is leaf.dtype:
                result._handle.remember(leaf, age)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a plain tensor, which may change before its command is sent."""
    with torch_private.local_torch(), torch.no_grad():
        copy = torch.empty_like(tensor, device="cpu", requires_grad=False)
        with torch_private.resolving_views():
            return copy.copy_(tensor)


def _alias(handle: Handle, site: int) -> Handle:
    place, spec = handle.kind.place, handle.spec
    alias = Handle(new_refs(), handle.kind, handle.viewed())
    op = Op(
        "aten.alias.default",
        "torch.ops.aten.alias.default",
        (Slot(0),),
        {},
        place.mesh._shape,
        place.stream,
        ((0, spec),),
        (Output(0, spec, 0),),
        (),
        True,
    )
    place.engine.emit(Run(op, site, alias.ref, (handle.ref,)), op, [handle], (), [alias])
    return alias


def _send(plan: Plan, operands: list[Any], values: list[Any] | None) -> Any:
    site = line_site(sys._getframe(2))
    wire = [each._handle.ref if type(each) is Tensor else each for each in operands]
    for at in plan.plain:
        wire[at] = snapshot(operands[at])
    aliases = {at: _alias(operands[at]._handle, site) for at in plan.reshaped}
    for at, alias in aliases.items():
        wire[at] = alias.ref

    outputs = plan.op.outputs
    out = new_refs(len(outputs))
    made = []
    for at, output in enumerate(outputs):
        storage = None if output.alias is None else operands[output.alias]._handle.viewed()
        made.append(Handle(out + at, plan.kinds[at], storage))

    command = (plan.id, site, out, *wire)
    if state.local.context.batch is None:
        plan.place.engine.post(command)
    else:
        reads = [each._handle for each in operands if type(each) is Tensor]
        writes = [operands[at]._handle for at in plan.written]
        what = (plan.op, [v for v, o in zip(wire, operands, strict=True) if type(o) is not Tensor])
        plan.place.engine.emit(command, what, [*reads, *aliases.values()], writes, made, plan)

    results: list[Any] = [
        value if spec is None else None if same is None else operands[same]
        for spec, value, same, _ in plan.results
    ]
    for output, handle in zip(outputs, made, strict=True):
        if results[output.leaf] is not None:
            rebind(results[output.leaf], handle)
        elif output.alias is None:
            results[output.leaf] = wrap(handle)
        else:
            results[output.leaf] = wrap_view(handle, operands[output.alias])
    if values is not None:
        _mirror(plan, operands, values, results)
    if plan.op.single:
        return results[0]
    return torch_private.tree_unflatten(results, plan.structure)
