"""Pickle torch tensors and numpy arrays as their elements, without copying them.

Neither library is imported until one of its objects is met. Uses of torch's private API are
confined to this module. Threading: any thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any

from ._memory import view_at

if TYPE_CHECKING:
    from torch import Tensor


def _never() -> bool:
    return False


_keep_on_device: Callable[[], bool] = _never


def keep_cuda_tensors_when(condition: Callable[[], bool]) -> None:
    """Make CUDA tensors that are pickled while `condition()` holds load onto a GPU."""
    global _keep_on_device
    _keep_on_device = condition


def reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not array.nbytes:
        return NotImplemented
    flags = array.flags
    order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    if not flags.forc:
        array = array.copy()
    # By address, so that read-only arrays arrive writable and datetimes need no buffer export.
    data = view_at(array.__array_interface__["data"][0], array.nbytes, array)
    described = dtype.str if dtype.isbuiltin == 1 else dtype
    return _rebuild_array, (PickleBuffer(data), described, array.shape, order)


def _rebuild_array(data: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    # Through frombuffer, whose result keeps `data` exported for as long as it lives.
    return numpy.ndarray(shape, dtype, numpy.frombuffer(data, "u1"), order=order)


def plainly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as if no torch mode (a mesh, fake tensors, a default device) were active."""
    import torch

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return function(*args)
        return function(*args)


def reduce_tensor(tensor: Tensor) -> Any:
    """Reduce a `torch.Tensor` or `torch.nn.Parameter`, but no subclass."""
    import torch

    # Copying a large tensor empties the CPU's caches, so each step saved here counts several times.
    if torch._C._is_torch_function_mode_enabled() or not _is_ordinary(torch, tensor):
        return plainly(_reduce_tensor, tensor)
    data = PickleBuffer(view_at(tensor.data_ptr(), tensor.nbytes, tensor))
    return _rebuild_ordinary, (data, name_of_dtype(tensor.dtype), *tensor.shape)


def _is_ordinary(torch: Any, tensor: Tensor) -> bool:
    """Whether a dtype, a shape and a run of bytes say all there is to say."""
    return bool(
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor() or tensor.__dict__)
        and tensor.nbytes
        and tensor.is_contiguous()
    )


@functools.cache
def name_of_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _rebuild_ordinary(data: Any, dtype_name: str, *shape: int) -> Any:
    import torch

    in_a_mode = torch._C._is_torch_function_mode_enabled() or torch.is_inference_mode_enabled()
    if in_a_mode or len(shape) != 1 or type(data) is not memoryview:
        return plainly(_dense, data, dtype_name, shape, None)
    return torch.frombuffer(data, dtype=getattr(torch, dtype_name))


def _reduce_tensor(tensor: Tensor) -> Any:
    import torch

    extras = None
    parameter = type(tensor) is not torch.Tensor
    on_gpu = tensor.is_cuda and _keep_on_device()
    if parameter or on_gpu or tensor.requires_grad:
        extras = parameter, tensor.requires_grad, on_gpu
    state = tensor.__dict__ or None

    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        make, args = _reduce_unusual(
            tensor.detach().cpu() if not tensor.is_meta else tensor.detach()
        )
    elif tensor.is_meta:
        make, args = _reduce_unusual(tensor.detach())
    else:
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if not tensor.is_cpu:
            tensor = _to_host(tensor.detach())
        elif tensor._is_zerotensor():
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        strides = None
        if not tensor.is_contiguous():
            if is_dense(tensor):
                strides = tensor.stride()
            else:
                tensor = tensor.detach().contiguous()
        nbytes = tensor.nbytes
        data = PickleBuffer(view_at(tensor.data_ptr(), nbytes, tensor)) if nbytes else None
        make, args = None, (data, name_of_dtype(tensor.dtype), tuple(tensor.shape), strides)
    return _rebuild_tensor, (make, args, extras), state, None, None, state and _set_attributes


def _to_host(tensor: Tensor) -> Tensor:
    import torch

    if not tensor.is_cuda:
        return tensor.cpu()
    # Pinned memory, and a wait for the current stream only.
    host = torch.empty_like(tensor, device="cpu", pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return host


def _reduce_unusual(tensor: Tensor) -> tuple[Any, Any]:
    import torch

    if tensor.is_mkldnn:
        return _to_mkldnn, (tensor.to_dense(),)
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced()
        return _sparse_coo, parts
    if tensor.layout is not torch.strided:
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        return _sparse_compressed, (
            tensor.crow_indices() if by_row else tensor.ccol_indices(),
            tensor.col_indices() if by_row else tensor.row_indices(),
            tensor.values(),
            tuple(tensor.shape),
            str(tensor.layout)[6:],
        )
    make, args = tensor.__reduce_ex__(5)[:2]
    return make, args


def _to_mkldnn(dense: Tensor) -> Tensor:
    return dense.to_mkldnn()


# torch's own sparse rebuilders keep each tensor in a global list that only torch.load empties.
def _sparse_coo(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    import torch

    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=coalesced
    )


def _sparse_compressed(
    compressed: Tensor, plain: Tensor, values: Tensor, shape: Any, layout: str
) -> Tensor:
    import torch

    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=getattr(torch, layout), check_invariants=False
    )


def is_dense(tensor: Tensor) -> bool:
    """Return whether the elements fill a block of memory exactly, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1:
            if stride != expected:
                return False
            expected *= size
    return True


def _rebuild_tensor(make: Any, args: Any, extras: tuple[bool, bool, bool] | None) -> Any:
    return plainly(_assemble, make or _dense, args, extras)


def _assemble(make: Any, args: Any, extras: tuple[bool, bool, bool] | None) -> Any:
    tensor = make(*args)
    if extras is None:
        return tensor
    import torch

    parameter, requires_grad, on_gpu = extras
    if on_gpu:
        if not torch.cuda.is_available():
            raise RuntimeError(
                "A CUDA tensor was sent with keep_cuda_tensors_on_device on, but this process "
                "has no GPU. Send tensor.cpu(), or turn the setting off."
            )
        tensor = tensor.cuda()
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _dense(data: Any, dtype_name: str, shape: tuple[int, ...], strides: Any) -> Tensor:
    import torch

    dtype = getattr(torch, dtype_name)
    if data is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if type(data) is bytearray:
        # Small enough to have come in band. A copy makes it aligned and resizable.
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        view_at(tensor.data_ptr(), tensor.nbytes, None)[:] = data
    else:
        tensor = torch.frombuffer(data, dtype=dtype)
        if len(shape) != 1:
            tensor.resize_(shape)  # in place, because autograd treats a view differently
    return tensor if strides is None else tensor.as_strided_(shape, strides)


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
