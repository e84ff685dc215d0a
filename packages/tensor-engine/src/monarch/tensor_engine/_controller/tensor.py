"""Define the distributed tensor: a wrapper with metadata and autograd, and no data.

The methods import what they delegate to when called, because those modules all build on this one.

Threading: as a plain tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from monarch.tensor_engine._controller import torch_private
from monarch.tensor_engine._controller.handles import CUDA_STAND_IN, Handle
from monarch.tensor_engine._controller.operators import explain_refusals
from monarch.tensor_engine._sites import stack_site

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.collectives import MeshSliceTensor
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream

_CUDA = torch.device("cuda", 0)


class Tensor(torch.Tensor):
    """One tensor, of the same shape, on each process of a mesh."""

    _handle: Handle

    __torch_function__ = torch_private.no_torch_function
    # `dispatch.py` sets `__torch_dispatch__`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError(
            "Make a distributed tensor with a torch factory under mesh.activate(), or with "
            "monarch.distribute()."
        )

    @property
    def mesh(self) -> DeviceMesh:
        return self._handle.kind.place.mesh

    @property
    def stream(self) -> Stream:
        from monarch.tensor_engine._controller.streams import stream_named

        return stream_named(self._handle.kind.place.stream)

    @property
    def dropped(self) -> bool:
        storage = self._handle.storage
        return storage is not None and storage.dropped is not None

    def drop(self) -> None:
        """Free this tensor and all its views now. Using any of them afterwards is an error."""
        self._handle.drop(stack_site())
        engine = self._handle.kind.place.engine
        if not engine.closed and len(engine.queue) >= engine.limit:
            engine.attend()

    def to_mesh(self, mesh: Any, stream: Stream | None = None) -> Tensor:
        """Copy to another mesh. Dimensions pair by name, and extra ones there broadcast."""
        return self.slice_mesh().to_mesh(mesh, stream)

    def slice_mesh(self, **dims: int | slice) -> MeshSliceTensor:
        """Choose the processes that a following `to_mesh` sends from."""
        from monarch.tensor_engine._controller.collectives import MeshSliceTensor

        return MeshSliceTensor(self, self.mesh.slice(**dims))

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: DeviceMesh | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Combine the shards of the processes that differ only along `dims`; `()` means all."""
        from monarch.tensor_engine._controller.collectives import reduce_one

        return reduce_one(self, dims, reduction, scatter, mesh, out)

    def reduce_(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: DeviceMesh | None = None,
    ) -> Tensor:
        """`reduce`, in place."""
        from monarch.tensor_engine._controller.collectives import reduce_

        reduce_(self, dims, reduction, scatter, mesh)
        return self

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(
                "LOCAL_TENSOR: the data of a distributed tensor must be distributed too. Use "
                "tensor.data.copy_(plain), or monarch.distribute(plain, mesh)."
            )
        torch_private.set_data(self, other)
        self._handle = other._handle

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        device = self._handle.kind.wrapper_args[-1]
        return _CUDA if device is CUDA_STAND_IN else device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._handle.kind.spec.device == "cuda"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self._handle.kind.spec.device == "meta"

    def get_device(self) -> int:
        return 0 if self.is_cuda else -1

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        from monarch.tensor_engine._controller.cuda import without_cuda

        args, kwargs = without_cuda(args, kwargs, positional=True)
        return super().to(*args, **kwargs)

    def cuda(
        self,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format | None = torch.preserve_format,
    ) -> torch.Tensor:
        return super().to(CUDA_STAND_IN, non_blocking=non_blocking, memory_format=memory_format)

    def _read(self) -> torch.Tensor:
        from monarch.tensor_engine._controller.fetching import read

        return read(self)

    # `torch.tensor([a, b])` converts its items with dispatch turned off, so these cannot use it.

    def item(self) -> Any:
        from monarch.tensor_engine._controller.fetching import read_scalar

        return read_scalar(self) if self.numel() == 1 else super().item()

    def __float__(self) -> float:
        return float(self.item()) if self.numel() == 1 else super().__float__()

    def __complex__(self) -> complex:
        return complex(self.item()) if self.numel() == 1 else super().__complex__()

    def __bool__(self) -> bool:
        return bool(self.item()) if self.numel() == 1 else super().__bool__()

    def __index__(self) -> int:
        whole = not (self.is_floating_point() or self.is_complex())
        return int(self.item()) if whole and self.numel() == 1 else super().__index__()

    def _no_memory(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "This needs the tensor's memory, which is on the workers. Do it in a monarch.remote "
            "function, or on the plain tensor that monarch.inspect gives."
        )

    apply_ = map_ = map2_ = share_memory_ = __dlpack__ = _no_memory

    def tolist(self) -> Any:
        value = self._read()
        with torch_private.local_torch():
            return value.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return a copy of the value, which is read-only because writes would not come back."""
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()."
            )
        value = self._read()
        with torch_private.local_torch():
            array = value.numpy(force=True)
        array.flags.writeable = False
        return array

    def __format__(self, spec: str) -> str:
        if self.dim() == 0 and spec:
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        spec = self._handle.spec
        notes = ", requires_grad=True" * self.requires_grad + ", dropped=True" * self.dropped
        return (
            f"monarch.Tensor(size={spec.shape}, dtype={spec.dtype}, device={spec.device!r}, "
            f"mesh={self.mesh!r}, stream={self._handle.kind.place.stream.name!r}{notes})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the value, so that `torch.save` writes a file that plain PyTorch loads."""
        value = self._read()
        with torch_private.local_torch():
            if isinstance(self, torch.nn.Parameter):
                value = torch.nn.Parameter(value, self.requires_grad)
            return value.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def _dress(self, copy: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
        vars(copy).update({k: v for k, v in attributes.items() if k != "_handle"})
        return copy.requires_grad_(self.requires_grad)

    def __copy__(self) -> torch.Tensor:
        return self._dress(self.detach(), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        from copy import deepcopy

        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
                "protocol. Detach it first."
            )
        storage, spec = self._handle.shared(), self._handle.spec
        source = self.detach()
        # Copy the whole storage once, so that views of it stay views of one another.
        length = max(storage.nbytes, spec.nbytes) // spec.dtype.itemsize
        whole = memo.get(id(storage))
        if whole is None or whole.dtype is not spec.dtype or len(whole) < length or spec.conj:
            whole = memo[id(storage)] = source.as_strided((length,), (1,), 0).clone()
        copy = memo[id(self)] = whole.as_strided(spec.shape, spec.stride, spec.offset).detach()
        self._dress(copy, deepcopy({k: v for k, v in vars(self).items() if k != "_handle"}, memo))
        if self.grad is not None:
            copy.grad = deepcopy(self.grad, memo)
        return copy


explain_refusals(Tensor)


def wrap(handle: Handle) -> Tensor:
    kind = handle.kind
    tensor: Tensor = torch_private.make_wrapper(Tensor, *kind.wrapper_args)
    if kind.lazy_bits:
        torch_private.set_conj(tensor, kind.spec.conj)
        torch_private.set_neg(tensor, kind.spec.neg)
    tensor._handle = handle
    return tensor


def wrap_view(handle: Handle, base: torch.Tensor) -> Tensor:
    """Autograd wants a view to be an inference tensor only if its base is one."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):
            return wrap(handle)
    return wrap(handle)


def rebind(tensor: Tensor, handle: Handle) -> None:
    """Give a wrapper another handle, and its metadata."""
    with torch_private.local_torch(), torch.inference_mode(tensor.is_inference()):
        torch_private.set_data(tensor, wrap(handle))
    tensor._handle = handle
