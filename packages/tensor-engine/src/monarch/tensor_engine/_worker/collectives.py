"""Carry out `reduce` on local tensors, whatever their strides and dtype.

Threading: on the stream that owns the communicator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from monarch.tensor_engine._worker.groups import ALL_GATHER, REDUCE_SCATTER

_c10d: Any = torch._C._distributed_c10d

_OPERATORS: dict[str, tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = {
    "sum": (dist.ReduceOp.SUM, torch.add),
    "avg": (dist.ReduceOp.SUM, torch.add),
    "product": (dist.ReduceOp.PRODUCT, torch.mul),
    "min": (dist.ReduceOp.MIN, torch.minimum),
    "max": (dist.ReduceOp.MAX, torch.maximum),
    "band": (dist.ReduceOp.BAND, torch.bitwise_and),
    "bor": (dist.ReduceOp.BOR, torch.bitwise_or),
    "bxor": (dist.ReduceOp.BXOR, torch.bitwise_xor),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy, whose memory is its elements in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a dense tensor as bytes, which every backend can move."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _is_native(tensor: torch.Tensor, reduction: str) -> bool:
    """Whether the backend has this reduction and gives what torch's own operator would."""
    if reduction in ("band", "bor", "bxor"):
        return tensor.is_cpu and tensor.dtype in _INTEGERS  # NCCL has no bitwise reductions
    return tensor.dtype in _FLOATS or tensor.dtype in _INTEGERS


def _finish(total: torch.Tensor, reduction: str, count: int) -> torch.Tensor:
    if reduction != "avg":
        return total
    if total.is_floating_point() or total.is_complex():
        return total.div_(count)
    return total.div_(count, rounding_mode="trunc")


def _fold(stacked: torch.Tensor, reduction: str) -> torch.Tensor:
    total = functools.reduce(_OPERATORS[reduction][1], stacked[1:], stacked[0].clone())
    return _finish(total, reduction, len(stacked))


def _all_gather(group: Any, tensor: torch.Tensor) -> torch.Tensor:
    result = tensor.new_empty((group.size(), *tensor.shape))
    if tensor.numel():
        options = _c10d.AllgatherOptions()
        getattr(group, ALL_GATHER)(as_bytes(result), as_bytes(dense(tensor)), options).wait()
    return result


def _all_to_all(group: Any, tensor: torch.Tensor) -> torch.Tensor:
    result = tensor.new_empty(tensor.shape)
    if tensor.numel():
        options = _c10d.AllToAllOptions()
        group.alltoall_base(as_bytes(result), as_bytes(dense(tensor)), [], [], options).wait()
    return result


def _reduce_scatter(group: Any, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
    # gloo's own is an all-reduce, which moves twice the data.
    if tensor.is_cpu or not _is_native(tensor, reduction):
        return _fold(_all_to_all(group, tensor), reduction)
    result = tensor.new_empty(tensor.shape[1:])
    options = _c10d.ReduceScatterOptions()
    options.reduceOp = _OPERATORS[reduction][0]
    getattr(group, REDUCE_SCATTER)(result.view(-1), dense(tensor).view(-1), options).wait()
    return _finish(result, reduction, group.size())


def _all_reduce_(group: Any, buffer: torch.Tensor, reduction: str) -> None:
    if not _is_native(buffer, reduction):
        buffer.copy_(_fold(_all_gather(group, buffer), reduction))
    elif buffer.numel():
        options = _c10d.AllreduceOptions()
        options.reduceOp = _OPERATORS[reduction][0]
        group.allreduce([buffer], options).wait()
        _finish(buffer, reduction, group.size())


def reduce(
    group: Any,
    reduction: str,
    scatter: bool,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor] | None,
) -> Sequence[torch.Tensor]:
    """Reduce `inputs` into `outputs`, or into new contiguous tensors."""
    first = inputs[0]
    if reduction == "stack":
        results = [_all_to_all(group, first) if scatter else _all_gather(group, first)]
    elif scatter:
        results = [_reduce_scatter(group, first, reduction)]
    elif len(inputs) == 1:
        buffer = dense(first)
        if buffer is first and (outputs is None or outputs[0] is not first):
            buffer = first.clone(memory_format=torch.contiguous_format)
        _all_reduce_(group, buffer, reduction)
        results = [buffer]
    else:
        bucket = torch.cat([tensor.reshape(-1) for tensor in inputs])
        _all_reduce_(group, bucket, reduction)
        pieces = bucket.split([tensor.numel() for tensor in inputs])
        results = [piece.view(tensor.shape) for piece, tensor in zip(pieces, inputs, strict=True)]
        if outputs is None:
            return [result.clone() for result in results]  # each was promised its own storage
    if outputs is None:
        return results
    for output, result in zip(outputs, results, strict=True):
        if output is not result:
            output.copy_(result)
    return outputs
