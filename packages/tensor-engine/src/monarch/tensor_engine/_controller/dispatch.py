"""Turn each torch op into a command.

`dispatch` is the hot path, and handles the common forms inline: a cached plan, plain results,
and no borrow, drop, constant or recording to think about. `issue.py` has the general path.

Threading: on the thread that runs the op. It takes no lock until a batch is full.
"""

from __future__ import annotations

from sys import _getframe
from typing import Any

import torch

from monarch.tensor_engine._controller import issue, state, torch_private
from monarch.tensor_engine._controller.engine import new_refs, refs
from monarch.tensor_engine._controller.handles import Handle
from monarch.tensor_engine._controller.ops import describe, infos
from monarch.tensor_engine._controller.plans import (
    FRESH,
    IN_PLACE,
    SEVERAL,
    VIEW,
    Plan,
    cache,
    encode,
)
from monarch.tensor_engine._controller.state import local
from monarch.tensor_engine._controller.tensor import Tensor, wrap, wrap_view
from monarch.tensor_engine._controller.torch_private import make_wrapper
from monarch.tensor_engine._sites import line_site

_default_dtype = torch.get_default_dtype


def dispatch(
    _: Any, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    info = infos.get(id(op)) or describe(op)
    if info.handler is not None:
        handled = info.handler(info, args, kwargs or {})
        if handled is not NotImplemented:
            return handled

    key = [info, _default_dtype()]
    operands: list[Any] = []
    usual = True
    handle = None
    for arg in args:
        kind = type(arg)
        if kind is Tensor:
            handle = arg._handle
            key.append(handle.kind)
            operands.append(handle.ref)
            if handle.storage is not None and handle.storage.watched:
                usual = False
        elif info.loose and (kind is float or kind is int):
            key.append(kind)
            operands.append(arg)
        elif kind is int or arg is None:
            key.append(arg)
        elif kind is list and arg and type(arg[0]) is int and not info.foreach:
            key.append(tuple(arg))
        else:
            count = len(operands)
            encode(arg, info.loose, info.foreach, key, operands)
            for at in range(count, len(operands)):
                if type(operands[at]) is Tensor:
                    handle = operands[at]._handle
                    operands[at] = handle.ref
                    if handle.storage is not None and handle.storage.watched:
                        usual = False
    if kwargs:
        for name, arg in kwargs.items():
            key.append(name)
            if type(arg) is Tensor or type(arg) is list or type(arg) is tuple:
                return issue.issue(info, args, kwargs)
            encode(arg, info.loose, info.foreach, key, operands)
    if handle is None:
        key.append(state.factory_place())

    plan = cache.get(tuple(key))
    context = local.context
    if plan is None or not (usual and plan.form) or context.batch is not None:
        return issue.issue(info, args, kwargs or {})
    place = plan.place
    if place is not context.place or place.stream is not context.stream:
        return issue.issue(info, args, kwargs or {})

    queue = place.queue
    try:
        site = line_site(_getframe(1))
    except ValueError:  # called by one of torch's own threads
        site = 0
    form = plan.form
    if form == FRESH:
        ref = next(refs)
        queue.append((plan.id, site, ref, *operands))
        result = make_wrapper(*plan.wrapper_args)
        result._handle = Handle(ref, plan.kind)
    elif form == VIEW:
        ref = next(refs)
        queue.append((plan.id, site, ref, *operands))
        result = wrap_view(Handle(ref, plan.kind, args[0]._handle.shared()), args[0])
    elif form == SEVERAL:
        ref = new_refs(len(plan.kinds))
        queue.append((plan.id, site, ref, *operands))
        result = _several(plan, ref)
    else:
        queue.append((plan.id, site, 0, *operands))
        result = args[0] if form == IN_PLACE else None
    engine = place.engine
    if plan.heavy and engine.starved:
        engine.feed()
    if len(queue) >= engine.limit:
        engine.attend()
    return result


def _several(plan: Plan, first: int) -> Any:
    results: list[Any] = [None] * len(plan.results)
    for ref, (output, kind) in enumerate(zip(plan.op.outputs, plan.kinds, strict=True), first):
        results[output.leaf] = wrap(Handle(ref, kind))
    return plan.structure.type(results)


class _MeshMode(torch_private.DispatchMode):
    """Present while a mesh is active, to see the ops that have no distributed argument."""

    __torch_dispatch__ = dispatch


Tensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
state.modes["dispatch"] = _MeshMode()  # type: ignore[no-untyped-call]
