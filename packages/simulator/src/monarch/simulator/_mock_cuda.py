"""Make CUDA ops on this thread give outputs of the right shape without launching a kernel.

With a GPU, outputs are uninitialised device memory. With none, CUDA tensors are meta tensors that
report a CUDA device while the mock is on. Threading: each thread is mocked on its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from monarch.tensor_engine import Tensor, get_active_mesh

_thread = threading.local()


def mock_cuda() -> None:
    """Stop launching CUDA kernels on this thread. Values read from CUDA tensors mean nothing."""
    if getattr(_thread, "modes", None) is None:
        modes = _thread.modes = ExitStack()
        if torch.cuda.is_available():
            modes.enter_context(SkipKernels("cuda"))
        else:
            modes.enter_context(_CudaAsMeta())
            modes.enter_context(SkipKernels("meta"))


def unmock_cuda() -> None:
    """Launch CUDA kernels on this thread again."""
    modes, _thread.modes = getattr(_thread, "modes", None), None
    if modes is not None:
        modes.close()


@contextmanager
def mock_cuda_guard() -> Iterator[None]:
    """Mock CUDA for the length of a `with` block. Guards nest."""
    was_mocked = getattr(_thread, "modes", None) is not None
    mock_cuda()
    try:
        yield
    finally:
        if not was_mocked:
            unmock_cuda()


def patch_cuda() -> None:
    """Accept the call that installs Meta's driver hook. Mocking here needs no hook."""


def _device_type(value: object) -> str | None:
    if type(value) is int:
        return "cuda"
    if isinstance(value, torch.device):
        return value.type
    return value.partition(":")[0] if isinstance(value, str) else None


class SkipKernels(TorchDispatchMode):
    """Run ops on one type of device through their meta kernels."""

    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._type = device_type

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = [tensor.device for tensor in tensors]
        target = kwargs.get("device")
        device = next((d for d in (*devices, target) if _device_type(d) == self._type), None)
        if device is None or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if _reads_values(op, args):
            zeros = tree_map_only(torch.Tensor, lambda t: _like(t, "cpu").zero_(), (args, kwargs))
            result = op(*zeros[0], **zeros[1])
            return tree_map_only(torch.Tensor, lambda t: _like(t, device), result)
        originals: dict[int, torch.Tensor] = {}

        def to_meta(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            meta = _like(value, "meta")
            originals[id(meta)] = value
            return meta

        def from_meta(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)]
            if _device_type(target) in (None, self._type):
                return _like(value, target or device)
            return _like(value, target).zero_()

        meta_args, meta_kwargs = tree_map(to_meta, (args, kwargs))
        if target is not None:
            meta_kwargs["device"] = torch.device("meta")
        return tree_map(from_meta, op(*meta_args, **meta_kwargs))


def _reads_values(op: Any, args: Any) -> bool:
    """Whether the result, or its shape, depends on data, so that no meta kernel can give it."""
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _like(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class _CudaAsMeta(TorchFunctionMode):
    """Reroute requests for CUDA before torch finds that it has none."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Tensor) for kind in types) or _on_mesh():
            return func(*args, **kwargs)
        mocked = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if mocked and func.__name__ == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
            answers = {"device": torch.device("cuda", 0), "is_cuda": True, "is_meta": False}
            if name in answers:
                return answers[name]
        if mocked and func in (torch.Tensor.tolist, torch.Tensor.__format__):
            return func(args[0].cpu(), *args[1:])
        if mocked and func is torch.Tensor.get_device:
            return 0
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        if func is torch.Tensor.to:
            args = tuple("meta" if _device_type(arg) == "cuda" else arg for arg in args)
        if _device_type(kwargs.get("device")) == "cuda":
            kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


def _on_mesh() -> bool:
    """Whether a mesh is active. Its ops run elsewhere, so there is nothing to mock."""
    try:
        get_active_mesh()
    except ValueError:
        return False
    return True
