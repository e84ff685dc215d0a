"""Describe the ops that a block of torch code runs, on real tensors or on fake ones.

Threading: a watcher sees the thread that entered it.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from monarch.tensor_engine.backend import TensorSpec

from .._hardware.costs import Kernel
from .kernels import describe_op, spec_of


class Watcher(TorchDispatchMode):
    """Collects a kernel for each op, and the most bytes that their results held at once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []
        self.peak_bytes = 0
        self._held = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.namespace == "prim":
            return result  # a fake tensor being asked for its device
        taken = {tensor.untyped_storage() for tensor in _tensors((args, kwargs))}
        created = [t for t in _tensors(result) if t.untyped_storage() not in taken]
        given = {**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs}
        written = [
            given.get(argument.name)
            for argument in op._schema.arguments
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        parts = tree_map_only(torch.Tensor, _spec, (args, kwargs, created, _tensors(written)))
        self.kernels.append(describe_op(op, *parts))
        for storage in {tensor.untyped_storage() for tensor in created}:
            self._held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._held)
        return result

    def _release(self, nbytes: int) -> None:
        self._held -= nbytes


def _spec(tensor: torch.Tensor) -> TensorSpec:
    # Where torch has no CUDA, the engine may show a function its CUDA tensors as meta ones.
    spec = spec_of(tensor)
    return spec._replace(device="cuda") if spec.device == "meta" else spec


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in tree_leaves(tree)
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    ]
