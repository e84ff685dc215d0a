"""Run the forward and the backward of an autograd function as one remote call each.

The function's `ctx` stays on each worker, so its attributes keep every rank's own values.
Saved tensors come back as distributed tensors, which autograd checks and frees as usual.

Threading: as tensors.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch.autograd import Function
from torch.utils._pytree import tree_leaves

from monarch.tensor_engine._controller.calls import Call
from monarch.tensor_engine._remote.learning import Memory, key_of
from monarch.tensor_engine._remote.opaque import OpaqueRef


class _Context:
    """Plays autograd's `ctx` on a worker."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value


class _Forwarded(NamedTuple):
    """The lists hold positions among the tensors of the arguments, `result` and `extra`."""

    result: Any
    extra: list[torch.Tensor]  # saved, and neither an argument nor a result
    context: OpaqueRef
    saved: list[int | None]
    dirty: list[int]
    constant: list[int]
    materialize: bool


def _tensors(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _forward(cls: Any, needs_input_grad: tuple[bool, ...], args: tuple[Any, ...]) -> Any:
    ctx = _Context(needs_input_grad)
    with torch.no_grad():
        args = tuple(
            arg.detach().requires_grad_() if needed else arg
            for arg, needed in zip(args, needs_input_grad, strict=True)
        )
        if cls.setup_context is Function.setup_context:
            result = cls.forward(ctx, *args)
        else:
            result = cls.forward(*args)
            cls.setup_context(ctx, args, result)
    known = _tensors(args, result)
    places = {id(tensor): at for at, tensor in reversed(list(enumerate(known)))}
    extra: list[torch.Tensor] = []
    for tensor in ctx.saved_tensors:
        if tensor is not None and id(tensor) not in places:
            places[id(tensor)] = len(known) + len(extra)
            extra.append(tensor)
    saved = [None if tensor is None else places[id(tensor)] for tensor in ctx.saved_tensors]
    dirty, constant = ([places[id(t)] for t in marked] for marked in (ctx._dirty, ctx._constant))
    ctx.saved_tensors = ctx._dirty = ctx._constant = ()
    return tuple(
        _Forwarded(result, extra, OpaqueRef(ctx), saved, dirty, constant, ctx._materialize)
    )


def _backward(cls: Any, context: OpaqueRef, saved: tuple[Any, ...], grads: tuple[Any, ...]) -> Any:
    ctx = context.value
    ctx.saved_tensors = saved
    try:
        with torch.no_grad():
            return cls.backward(ctx, *grads)
    finally:
        ctx.saved_tensors = ()


class RemoteAutogradFunction(Function):
    """The base of the classes that `remote_autograd_function` makes."""


def remote_autograd_function(cls: type[Function], name: str | None = None) -> type[Function]:
    """Return a version of an autograd function whose forward and backward run on the workers.

    Each may use anything a remote function may, such as process groups and `.item()`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Function)):
        raise TypeError(f"{cls!r} is not a subclass of torch.autograd.Function.")
    if issubclass(cls, RemoteAutogradFunction):
        warnings.warn(f"{cls.__name__} is already a remote autograd function.", stacklevel=2)
        return cls
    title = name or cls.__name__
    forwards, backwards = Memory(), Memory()

    def forward(ctx: Any, *args: Any) -> Any:
        arguments = (cls, tuple(ctx.needs_input_grad), args)
        # The shapes of gradients may depend on anything that the forward was given.
        key = key_of(Call(title, arguments, {}))
        done = _Forwarded(*forwards.call(f"{title}.forward", _forward, arguments, {}))
        tensors = _tensors(args, done.result, done.extra)
        ctx.save_for_backward(*(None if at is None else tensors[at] for at in done.saved))
        ctx.mark_dirty(*(tensors[at] for at in done.dirty))
        ctx.mark_non_differentiable(*(tensors[at] for at in done.constant))
        ctx.set_materialize_grads(done.materialize)
        ctx.remote_context, ctx.remote_key = done.context, key
        return done.result

    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        arguments = (cls, ctx.remote_context, ctx.saved_tensors, grads)
        key = (ctx.remote_key, key_of(Call(title, arguments[2:], {}, ctx.remote_context.mesh)))
        return backwards.call(f"{title}.backward", _backward, arguments, {}, key=key)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"Remote_{title}", (RemoteAutogradFunction,), members)
