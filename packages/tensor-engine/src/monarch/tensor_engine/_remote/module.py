"""Keep an `nn.Module` on each worker, and call it as one differentiable step.

Threading: as tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from monarch.tensor_engine._remote.learning import Memory
from monarch.tensor_engine._remote.objects import OpaqueObject
from monarch.tensor_engine._remote.opaque import OpaqueRef
from monarch.tensor_engine._remote.remote import run_on


def _parameters(module: OpaqueRef) -> list[tuple[torch.Tensor, bool]]:
    return [(each.detach(), each.requires_grad) for each in module.value.parameters()]


def _forward(module: OpaqueRef, call: Any, wanted: list[bool], parameters: Any) -> Any:
    """`wanted` covers the leaves of `call`, then the parameters."""
    leaves, spec = tree_flatten(call)
    leaves = [
        leaf.detach().requires_grad_() if want else leaf
        for leaf, want in zip(leaves, wanted, strict=False)
    ]
    own = list(module.value.parameters())
    for parameter, want in zip(own, wanted[len(leaves) :], strict=True):
        if want:
            parameter.requires_grad_()
    args, kwargs = tree_unflatten(leaves, spec)
    with torch.set_grad_enabled(any(wanted)):
        result = module.value(*args, **kwargs)
    inputs = [each for each, want in zip(leaves + own, wanted, strict=True) if want]
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return OpaqueRef((inputs, outputs)), result


def _backward(graph: OpaqueRef, grads: Any, keep: bool) -> list[torch.Tensor]:
    inputs, outputs = graph.value
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(each) for each in inputs]
    roots, root_grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(roots, inputs, root_grads, keep, materialize_grads=True)
    return list(found)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        ctx.graph, outputs = run()
        ctx.inputs = [(each.shape, each.dtype, each.device) for each in inputs]
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        def fakes(*_: Any) -> list[torch.Tensor]:
            return [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in ctx.inputs]

        keep = torch._C._autograd._get_current_graph_task_keep_graph()
        arguments = (ctx.graph, grads, keep)
        return None, *run_on(ctx.graph.mesh, "OpaqueModule.backward", _backward, arguments, fakes)


class OpaqueModule:
    """Builds `constructor(*args, **kwargs)`, an `nn.Module`, on each worker of the active mesh."""

    def __init__(self, constructor: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._object = OpaqueObject(constructor, *args, **kwargs)
        self._parameters: list[torch.Tensor] | None = None

    def parameters(self) -> list[torch.Tensor]:
        """Return tensors that share memory with the workers' parameters and receive `.grad`."""
        if self._parameters is None:
            arguments, mesh = (self._object,), self._object.mesh
            found = Memory().call("OpaqueModule.parameters", _parameters, arguments, {}, mesh=mesh)
            self._parameters = [tensor.requires_grad_(wanted) for tensor, wanted in found]
        return list(self._parameters)

    def call_method(self, name: str, propagation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the module, as `OpaqueObject.call_method` does."""
        return self._object.call_method(name, propagation, *args, **kwargs)

    def __call__(self, *args: Any, propagator: Callable[..., Any], **kwargs: Any) -> Any:
        """Run the module. `propagator(self, *args, **kwargs)` gives fakes of its result."""
        parameters = self.parameters()
        leaves = tree_leaves((args, kwargs)) + parameters
        tracking = torch.is_grad_enabled()
        wanted = [tracking and isinstance(x, torch.Tensor) and x.requires_grad for x in leaves]
        flat: list[Any] = []

        def fakes(module: Any, call: Any, *_: Any) -> Any:
            return OpaqueRef(), propagator(self, *call[0], **call[1])

        def run() -> tuple[OpaqueRef, list[torch.Tensor]]:
            # The parameters go along so that their poison, stream and borrows count.
            arguments = (self._object, (args, kwargs), wanted, parameters)
            graph, result = run_on(self._object.mesh, "OpaqueModule", _forward, arguments, fakes)
            flat.extend(tree_flatten(result))
            return graph, [leaf for leaf in flat[0] if isinstance(leaf, torch.Tensor)]

        inputs = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
        outputs = iter(_Step.apply(run, *inputs))  # type: ignore[no-untyped-call]
        results, spec = flat
        results = [next(outputs) if isinstance(x, torch.Tensor) else x for x in results]
        return tree_unflatten(results, spec)
