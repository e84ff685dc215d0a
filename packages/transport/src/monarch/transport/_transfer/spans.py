"""Describe tensors, arrays and buffers as runs of raw bytes. Threading: any thread."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._arrays import is_dense, plainly
from .._memory import address_of

HOST = -1
"""The device number of ordinary memory."""

IOV_MAX = 1024
"""The most pieces that one system call takes."""

Run = tuple[int, int, int]
"""An address, a length and a device."""

Piece = tuple[int, int, int, int, int]
"""The region's segment and an offset into it; then the local address, length and device."""


class Span(NamedTuple):
    """Contiguous memory of this process, valid for as long as `owner` is referenced."""

    address: int
    nbytes: int
    device: int
    writable: bool
    owner: Any


def span_of(data: Any) -> Span:
    """Describe a contiguous tensor, numpy array or buffer, of any shape and dtype."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(data, torch.Tensor):
        span: Span = plainly(tensor_span, data)
        return span
    if numpy is not None and isinstance(data, numpy.ndarray):
        if data.dtype.hasobject:
            raise _unusable("an array of Python objects", "Use a numeric dtype.")
        if not data.flags.c_contiguous:
            raise _unusable("a non-contiguous array", "Use numpy.ascontiguousarray().")
        address, readonly = data.__array_interface__["data"]
        return Span(address, data.nbytes, HOST, not readonly, data)
    try:
        view = memoryview(data)  # an export of our own, so that nobody can resize or close it
    except TypeError:
        raise _unusable(f"a {type(data).__name__}", "") from None
    if not view.c_contiguous:
        raise _unusable("a non-contiguous buffer", "Copy it into a bytearray.")
    return Span(address_of(view), view.nbytes, HOST, not view.readonly, view)


def note_overwritten(targets: Iterable[Any]) -> None:
    """Tell autograd, so that a backward through the old values raises instead of being wrong."""
    if (torch := sys.modules.get("torch")) is not None:
        tensors = [target for target in targets if isinstance(target, torch.Tensor)]
        torch.autograd.graph.increment_version(tensors)


def require_own_memory(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise _unusable(f"a {type(tensor).__name__} with no memory of its own", "Use a local part.")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _unusable("a sparse, quantized or nested tensor", "Send it in a message.")


def tensor_span(tensor: Any, any_order: bool = False) -> Span:
    """Describe a tensor. Call it under `plainly`. `any_order` admits permuted dimensions."""
    require_own_memory(tensor)
    if not (tensor.is_contiguous() or (any_order and is_dense(tensor))):
        raise _unusable("a non-contiguous tensor", "Use tensor.contiguous().")
    if tensor.is_conj() or tensor.is_neg():
        raise _unusable("a lazily conjugated view", "Use tensor.resolve_conj().resolve_neg().")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _unusable(f"a tensor on {tensor.device}", "Move it to the CPU or a CUDA device.")
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    address = tensor.data_ptr()
    if not lies_within(storage, address, nbytes):
        raise _unusable("a tensor whose storage has been freed", "")
    # The storage, because assigning to `tensor.data` would let it go.
    return Span(address, nbytes, tensor.get_device(), True, storage)


def lies_within(storage: Any, address: int, nbytes: int) -> bool:
    start: int = storage.data_ptr()
    return not nbytes or 0 < start <= address <= start + storage.nbytes() - nbytes


def _unusable(what: str, advice: str) -> ValueError:
    return ValueError(
        "A one-sided transfer needs a tensor, array or buffer that can be viewed as 1d contiguous "
        f"bytes, but got {what}. {advice}".rstrip()
    )


def divide(pieces: Iterable[Piece], max_bytes: int, max_pieces: int = 0) -> Iterator[list[Piece]]:
    """Group pieces, in order, cutting those that straddle a group's end."""
    share: list[Piece] = []
    room = max_bytes
    for segment, offset, address, nbytes, device in pieces:
        while nbytes:
            taken = nbytes if nbytes < room else room
            share.append((segment, offset, address, taken, device))
            offset += taken
            address += taken
            nbytes -= taken
            room -= taken
            if not room or len(share) == max_pieces:
                yield share
                share, room = [], max_bytes
    if share:
        yield share
