"""Count the FLOPs and bytes of one op from the metadata of its arguments.

Simulation and calibration both describe ops here, so their figures can be compared.
Threading: pure functions, apart from reading torch's TF32 switches.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from monarch.tensor_engine.backend import Op, TensorSpec

from .._hardware.costs import Kernel

NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}
# These touch only as much of their first argument as they return, or are given.
_GATHERS = {"embedding", "index", "index_select", "gather", "take", "nll_loss_forward"}
_SCATTERS = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
# Torch has no FLOP formula for these, and their arithmetic outweighs their bytes.
_UNCOUNTED = re.compile(
    r"linalg_(?!vector_norm|cross|check)|cholesky|triangular_solve|rnn|_fft_|dist_(for|back)ward"
    r"|_trilinear|_weight_int|ctc_loss"
)
# The engine's own remote functions, which hide no work.
_ENGINE_FUNCTIONS = {"rank", "torch.manual_seed", "torch.get_rng_state", "torch.set_rng_state"}


class _Sized(tuple[int, ...]):
    """Stands for a tensor in torch's FLOP formulas; some take shapes and some take tensors."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self


def is_torch_op(op: Op) -> bool:
    return isinstance(op.function, str) and op.function.startswith("torch.ops.")


def describe_op(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    created: Sequence[TensorSpec],
    mutated: Sequence[TensorSpec],
) -> Kernel:
    """Describe a torch operator overload. Tensors among its arguments are `TensorSpec`s."""
    name, short = str(op.overloadpacket), op.overloadpacket.__name__
    inputs = list(_specs([args, list(kwargs.values())]))
    dtype = _main_dtype(inputs or created)
    if short in NO_WORK or torch.Tag.inplace_view in op.tags or not (created or mutated):
        return Kernel(name, _shapes(inputs), dtype, "", "view", 0, 0)
    names = (argument.name for argument in op._schema.arguments)
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    kind = "compute"
    if short.startswith("_scaled_dot_product") and "math" not in short:
        kind, flops = "attention", _attention_flops(named, backward=short.endswith("backward"))
    else:
        flops = _flops(op, args, kwargs, [*created, *mutated])
        if not flops and (op.namespace not in ("aten", "prims") or _UNCOUNTED.search(short)):
            kind = "opaque"
    if (
        flops
        and dtype == "float32"
        and inputs[0].device == "cuda"
        and tf32_switches()["conv" in short]
    ):
        dtype = "tf32"
    devices = {spec.device for spec in (*inputs, *created)}
    if short in ("_to_copy", "copy_") and {"cpu", "cuda"} <= devices:
        kind = "host_copy"
    nbytes = _traffic(short, inputs, created, mutated)
    # A bias makes no difference to how a product or a convolution runs.
    layout = _layout([spec for spec in inputs if not flops or len(spec.shape) > 1])
    layout = "causal" if named.get("is_causal") else layout
    return Kernel(name, _shapes(inputs or created), dtype, layout, kind, flops, nbytes)


def describe_function(
    name: str,
    inputs: Sequence[TensorSpec],
    written: Sequence[TensorSpec],
    parts: Sequence[Kernel] | None,
) -> Kernel:
    """Describe a remote function by its ops, if known, else by the tensors going in and out."""
    shapes, dtype = _shapes(inputs), _main_dtype(inputs or written)
    if parts is not None:
        return Kernel(name, shapes, dtype, "", "function", 0, 0, tuple(parts))
    nbytes = sum(map(_touched, [*inputs, *written]))
    kind = "compute" if name in _ENGINE_FUNCTIONS else "opaque"
    if name == "distribute":
        kind, nbytes = "host_copy" if written[0].device == "cuda" else "compute", 2 * nbytes
    return Kernel(name, shapes, dtype, "", kind, 0, nbytes)


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), 0, tensor.dtype, tensor.device.type)


def dense_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def _specs(value: Any) -> Iterator[TensorSpec]:
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _specs(item)


def _shapes(specs: Sequence[TensorSpec]) -> str:
    return "x".join(f"({'x'.join(map(str, spec.shape))})" for spec in specs)


def _main_dtype(specs: Sequence[TensorSpec]) -> str:
    main = max(specs, key=lambda s: (s.dtype.is_floating_point, s.numel), default=None)
    return str(main.dtype).removeprefix("torch.") if main else "float32"


def _layout(specs: Sequence[TensorSpec]) -> str:
    """A letter for each operand: is its last dimension contiguous, broadcast or transposed?"""

    def letter(spec: TensorSpec) -> str:
        steps = [step for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1]
        return {0: "b", 1: "c"}.get(steps[-1], "t") if steps else "b"

    return "".join(map(letter, specs[:4]))


def _touched(spec: TensorSpec) -> int:
    """Bytes of distinct elements: a broadcast dimension is read once."""
    sizes = (n if step else min(n, 1) for n, step in zip(spec.shape, spec.stride, strict=True))
    return math.prod(sizes) * spec.dtype.itemsize


def _traffic(
    short: str,
    inputs: Sequence[TensorSpec],
    created: Sequence[TensorSpec],
    mutated: Sequence[TensorSpec],
) -> int:
    reads = [_touched(spec) for spec in inputs]
    writes = sum(map(_touched, [*created, *mutated]))
    if short in _OVERWRITES or short.endswith("_like") or short.startswith("new_"):
        reads[:1] = []
    elif short in _GATHERS:
        reads[0] = min(reads[0], max(writes, *reads[1:], 0))
    elif short in _SCATTERS:
        reads[0] = writes = min(reads[0], max(reads[1:], default=0))
    elif short == "nll_loss_backward":
        del reads[1]
    return sum(reads) + writes


def _sized(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return _Sized(value.shape)
    return [_sized(item) for item in value] if isinstance(value, list | tuple) else value


def _flops(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: list[TensorSpec]
) -> int:
    short = op.overloadpacket.__name__
    if short in ("_grouped_mm", "_scaled_grouped_mm"):
        # Torch has no formula. The groups share out a dimension, unless both sides are batches.
        left, right = args[0].shape, args[1].shape
        return int(2 * math.prod(left[-len(right) :]) * right[-1])
    if short in ("_int_mm", "addbmm", "addbmm_"):
        left, right = args[:2] if short == "_int_mm" else args[1:3]
        return int(2 * left.numel * right.shape[-1])
    packet = op.overloadpacket
    if short in ("addmm_", "baddbmm_"):
        packet = getattr(torch.ops.aten, short[:-1])
    formula = flop_counter.flop_registry.get(packet)
    if formula is None:
        return 0
    result = _sized(written[0] if len(op._schema.returns) == 1 else written)
    if short == "convolution_backward":
        # Its formula reads the gradients' shapes by position, and unwanted ones are absent.
        result = _sized(args[1:3])
    tensors = sum(isinstance(arg, TensorSpec) for arg in args)
    # An overload's trailing `out_dtype` would land on the formula's `out_shape`.
    args = args[:tensors] if short.endswith("mm") and short != "_scaled_mm" else args
    return int(formula(*_sized(args), **{k: _sized(v) for k, v in kwargs.items()}, out_val=result))


def _attention_flops(named: Mapping[str, Any], backward: bool) -> int:
    *batch, queries, width = named["query"].shape
    *_, keys, value_width = named["value"].shape
    heads = math.prod(batch)
    query, key = (1, heads, queries, width), (1, heads, keys, width)
    value, out = (1, heads, keys, value_width), (1, heads, queries, value_width)
    if backward:
        flops = flop_counter.sdpa_backward_flop_count(out, query, key, value)
    else:
        flops = flop_counter.sdpa_flop_count(query, key, value)
    # A fused kernel skips the blocks that a causal mask hides.
    return int(flops // 2 if named.get("is_causal") else flops)


def tf32_switches() -> tuple[bool, bool]:
    """Whether float32 products, and float32 convolutions, may use TF32 on CUDA."""
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return cuda.matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
