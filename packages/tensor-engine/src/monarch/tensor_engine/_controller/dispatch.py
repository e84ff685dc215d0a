"""Turn each torch op into a command.

`dispatch` is the hot path, and handles the common forms inline: a cached plan, one result, and
no borrow, drop, constant or recording to think about. `issue.py` has the general path.

Threading: on the thread that runs the op. It takes no lock until a batch is full.
"""

from __future__ import annotations

from sys import _getframe
from typing import Any

import torch

from monarch.tensor_engine._controller import issue, state, torch_private
from monarch.tensor_engine._controller.engine import refs
from monarch.tensor_engine._controller.handles import Handle
from monarch.tensor_engine._controller.ops import describe, infos
from monarch.tensor_engine._controller.plans import FRESH, IN_PLACE, cache, encode
from monarch.tensor_engine._controller.state import local
from monarch.tensor_engine._controller.tensor import Tensor, wrap_view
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
        elif kind is int:
            key.append(arg)
        elif kind is list and arg and type(arg[0]) is int and not info.foreach:
            key.append(tuple(arg))
        else:
            count = len(operands)
            encode(arg, info.loose, info.foreach, key, operands)
            if len(operands) != count:
                return issue.issue(info, args, kwargs or {})
    if kwargs:
        for name, arg in kwargs.items():
            key.append(name)
            if isinstance(arg, (torch.Tensor, list)):
                return issue.issue(info, args, kwargs)
            encode(arg, info.loose, info.foreach, key, operands)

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
    if plan.form == IN_PLACE:
        queue.append((plan.id, site, 0, *operands))
        result = args[0]
    else:
        ref = next(refs)
        queue.append((plan.id, site, ref, *operands))
        if plan.form == FRESH:
            result = make_wrapper(Tensor, *plan.kind.wrapper_args)
            result._handle = Handle(ref, plan.kind)
        else:
            result = wrap_view(Handle(ref, plan.kind, args[0]._handle.shared()), args[0])
    if plan.heavy and place.engine.starved:
        place.engine.feed()
    if len(queue) >= place.engine.limit:
        place.engine.attend()
    return result


class _MeshMode(torch_private.DispatchMode):
    """Present while a mesh is active, to see the ops that have no distributed argument."""

    __torch_dispatch__ = dispatch


Tensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
state.modes["dispatch"] = _MeshMode()  # type: ignore[no-untyped-call]
