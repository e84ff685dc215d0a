"""Compute gradients one at a time, and write a backward as a closure.

Threading: `grad_generator` runs one `autograd.grad` on a helper thread, which waits in gradient
hooks. The helper and the caller take turns, so only one of them issues commands at a time.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._controller.tensor import Tensor

Edge = torch.Tensor | GradientEdge
_PRIORITY_BAND = 1 << 40


class _Abandoned(Exception):
    """Ends the helper's backward when nobody wants the rest."""


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, (torch.Tensor, GradientEdge)) else list(value)


def _edge(value: Edge) -> GradientEdge:
    return value if isinstance(value, GradientEdge) else get_gradient_edge(value)


def _feeders(roots: Sequence[GradientEdge]) -> dict[Any, list[tuple[Any, int, int]]]:
    """For each node of a graph, what sends to it: (node, its output, the input that it feeds)."""
    feeders: dict[Any, list[tuple[Any, int, int]]] = {edge.node: [] for edge in roots}
    pending = list(feeders)
    while pending:
        node = pending.pop()
        for output, (child, position) in enumerate(node.next_functions):
            if child is not None:
                if child not in feeders:
                    feeders[child] = []
                    pending.append(child)
                feeders[child].append((node, output, position))
    return feeders


class _Backward:
    def __init__(self, roots: list[Edge], wanted: list[Edge], grad_roots: list[Any]) -> None:
        self._roots, self._grad_roots = roots, grad_roots
        self._wanted = [_edge(each) for each in wanted]
        starts = [_edge(root) for root in roots]
        feeders = _feeders(starts)
        self._ready: dict[int, Any] = {}
        # A gradient with one source is taken as it leaves there. Waiting for it to reach its own
        # node would commit autograd to running that node next.
        self._sources: dict[int, tuple[Any, int]] = {}
        self._first: dict[Any, int] = {}  # the first gradient that needs each node
        for at, edge in enumerate(self._wanted):
            node = edge.node
            if node not in feeders:
                self._ready[at] = None
                continue
            sources = [each[:2] for each in feeders[node] if each[2] == edge.output_nr]
            special = hasattr(node, "variable") or any(node is start.node for start in starts)
            if len(sources) == 1 and not special and not torch_private.has_hooks(wanted[at]):
                self._sources[at] = sources[0]
                node = sources[0][0]
            pending = [node]
            while pending:
                if (node := pending.pop()) not in self._first:
                    self._first[node] = at
                    pending += [each[0] for each in feeders[node]]
        self._reached = [at for at in range(len(wanted)) if at not in self._ready]
        self._awaited = 0
        self._to_helper: SimpleQueue[bool] = SimpleQueue()
        self._to_caller: SimpleQueue[BaseException | None] = SimpleQueue()
        self._helper: threading.Thread | None = None
        self._caller = self._origin = state.local.context

    def _arrived(self, at: int, grad: Any) -> None:
        if threading.current_thread() is not self._helper:
            return  # another backward, through a shared parameter
        self._ready[at] = grad
        if at == self._awaited:
            self._to_caller.put(None)
            if not self._to_helper.get():
                raise _Abandoned
            state.local.context.batch = self._caller.batch

    def _left(self, at: int, output: int, grads: Sequence[Any], _: Any) -> None:
        self._arrived(at, grads[output])

    def _hook(self, at: int) -> Any:
        if at in self._sources:
            node, output = self._sources[at]
            return node.register_hook(functools.partial(self._left, at, output))
        node, position = self._wanted[at][:2]
        return torch_private.hook_edge(node, position, functools.partial(self._arrived, at))

    def _run(self, mesh: Any) -> None:
        context = state.local.context
        context.batch, context.stream = self._caller.batch, self._caller.stream
        reached = self._reached
        numbers = {node: torch_private.sequence_number(node) for node in self._first}
        hooks: list[Any] = []
        error = None
        try:
            for node, number in numbers.items():
                if not hasattr(node, "variable"):  # a leaf already goes first
                    # Autograd runs the ready node with the highest number.
                    node.metadata[state.NODE_PLACE] = self._origin.place_of(node)
                    band = len(self._wanted) - self._first[node]
                    torch_private.set_sequence_number(node, band * _PRIORITY_BAND + number)
            hooks += map(self._hook, reached)
            with state.modes_for(mesh):
                grads = torch.autograd.grad(
                    self._roots,  # type: ignore[arg-type]
                    [self._wanted[at] for at in reached],
                    self._grad_roots,
                    allow_unused=True,
                )
            self._ready.update(zip(reached, grads, strict=True))
        except BaseException as raised:
            error = raised
        finally:
            for hook_handle in hooks:
                hook_handle.remove()
            for node, number in numbers.items():
                torch_private.set_sequence_number(node, number)
            self._to_caller.put(error)

    def _wait_for(self, at: int) -> None:
        self._awaited, self._caller = at, state.local.context
        if self._helper is None:
            self._helper = threading.Thread(
                target=self._run, args=(self._caller.mesh,), name="monarch-backward", daemon=True
            )
            self._helper.start()
        else:
            self._to_helper.put(True)
        if (error := self._to_caller.get()) is not None:
            raise error

    def gradients(self) -> Generator[torch.Tensor | None, None, None]:
        try:
            for at in range(len(self._wanted)):
                if at not in self._ready:
                    self._wait_for(at)
                yield self._ready.pop(at)
        finally:
            if self._helper is not None:
                self._to_helper.put(False)
                if self._helper is not threading.current_thread():
                    self._helper.join()


def grad_generator(
    roots: Edge | Sequence[Edge] = (),
    with_respect_to: Edge | Sequence[Edge] = (),
    grad_roots: torch.Tensor | Sequence[torch.Tensor | None] = (),
) -> Iterator[torch.Tensor | None]:
    """Yield the gradient of `roots` for each of `with_respect_to`, or None if it has none.

    Each step runs only the part of backward that its gradient needs. `.grad` is left alone.
    """
    outputs, given = _listed(roots), _listed(grad_roots)
    if len(given) > len(outputs):
        raise ValueError(f"There are {len(given)} grad_roots, but only {len(outputs)} roots.")
    given += [None] * (len(outputs) - len(given))
    for at, root in enumerate(outputs):
        if given[at] is None and isinstance(root, torch.Tensor):
            given[at] = _ones_like(root)
    return _Backward(outputs, _listed(with_respect_to), given).gradients()


def _ones_like(root: torch.Tensor) -> torch.Tensor:
    if type(root) is not Tensor:
        return torch.ones_like(root)
    with root.stream.activate():
        return torch.ones_like(root)


class _Saved(NamedTuple):
    at: int


def _without_tensors(function: Callable[..., Any]) -> tuple[list[torch.Tensor], Callable[..., Any]]:
    """Split a closure into its tensors, and a function that rebuilds it from them."""
    if not isinstance(function, types.FunctionType) or function.__closure__ is None:
        return [], lambda saved: function
    tensors: list[torch.Tensor] = []
    cells: list[types.CellType | _Saved] = []
    for cell in function.__closure__:
        try:
            held = cell.cell_contents
        except ValueError:  # not assigned yet
            held = None
        if isinstance(held, torch.Tensor):
            tensors.append(held)
        cells.append(_Saved(len(tensors) - 1) if isinstance(held, torch.Tensor) else cell)
    parts = (function.__code__, function.__globals__, function.__name__, function.__defaults__)
    keyword_defaults = function.__kwdefaults__

    def rebuild(saved: Sequence[torch.Tensor]) -> Callable[..., Any]:
        closure = (types.CellType(saved[c.at]) if isinstance(c, _Saved) else c for c in cells)
        rebuilt = types.FunctionType(*parts, tuple(closure))
        rebuilt.__kwdefaults__ = keyword_defaults
        return rebuilt

    return tensors, rebuild


class _GradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        result, backward = function(*args)
        tensors, ctx.rebuild = _without_tensors(backward)
        ctx.save_for_backward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        result = ctx.rebuild(ctx.saved_tensors)(*grads)
        return (None, *result) if isinstance(result, (tuple, list)) else (None, result)


def grad_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a differentiable function of one that returns `(result, backward)`.

    `backward(*grads)` returns a gradient for each argument. Autograd saves the tensors that it
    closes over.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _GradFunction.apply(functools.partial(fn, **kwargs), *args)  # type: ignore[no-untyped-call]

    return call
