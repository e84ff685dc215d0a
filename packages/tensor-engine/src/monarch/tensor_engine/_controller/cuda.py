"""Let a program use `device="cuda"` although the controller has no GPU.

A CUDA tensor is physically a meta tensor here. A function mode rewrites device arguments before
torch tries to start CUDA, and the choices that torch makes by device above dispatch, which are
autocast and the attention kernel, are made again here.

Threading: `install` changes torch for the whole process, once, when a mesh with GPUs is first
activated. The mode belongs to the threads that have such a mesh active.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._controller.calls import Call
from monarch.tensor_engine._controller.handles import CUDA_STAND_IN
from monarch.tensor_engine._controller.tensor import Tensor

aten = torch.ops.aten

# After the CUDA lists in torch's documentation of autocast.
_LOWERED = """
    linear matmul mm bmm addmm addbmm baddbmm addmv addr mv conv1d conv2d conv3d convolution
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input prelu einsum linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""".split()  # noqa: SIM905
_FULL_PRECISION = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm group_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp softmax.int log_softmax.int prod prod.dim_int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm
""".split()  # noqa: SIM905
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_PARSE = torch_private.parse_to


def _is_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def without_cuda(args: Any, kwargs: dict[str, Any], positional: bool = False) -> tuple[Any, Any]:
    if _is_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": CUDA_STAND_IN}
    if positional and args and _is_cuda(args[0]):
        args = (CUDA_STAND_IN, *args[1:])
    return args, kwargs


def _index_on_cpu(index: Any) -> Any:
    """Torch would make the list in `x[[0, 2]]` a tensor on the device of `x`, with no data."""
    if type(index) is tuple:
        return tuple(_index_on_cpu(list(i) if type(i) is tuple else i) for i in index)
    if type(index) is list and any(i is None or type(i) in (slice, Tensor) for i in index):
        return index
    if isinstance(index, (list, range, np.ndarray)):
        return torch.as_tensor(index, dtype=None if len(index) else torch.long, device="cpu")
    return index


class _CudaMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(CUDA_STAND_IN)
        if func is torch.Tensor.to:
            rest, options = without_cuda(args[1:], kwargs or {}, positional=True)
            return func(args[0], *rest, **options)
        if func is torch.Tensor.new_tensor and args[0].is_cuda:
            func, kwargs = (
                torch.tensor,
                {"dtype": args[0].dtype, "device": "cuda", **(kwargs or {})},
            )
            args = args[1:]
        if func in _INDEXING and type(args[0]) is Tensor and args[0].is_cuda:
            return func(args[0], _index_on_cpu(args[1]), *args[2:])
        if func is torch.Tensor.pin_memory and not torch.cuda.is_available():
            return args[0].clone()
        default = torch_private.default_device_for(func)
        if default is not None and (kwargs or {}).get("device") is None:
            kwargs = {**(kwargs or {}), "device": default}
        if not kwargs or func is _PARSE:
            return func(*args, **(kwargs or {}))
        if func in _FROM_DATA and _is_cuda(kwargs.get("device")):
            # Building it on the meta device would throw the data away.
            there = bool(args) and isinstance(args[0], torch.Tensor)
            options = {
                **kwargs,
                "device": torch_private.physical_device(args[0]) if there else "cpu",
            }
            needs_grad = options.pop("requires_grad", False)
            moved = func(*args, **options).to(CUDA_STAND_IN)
            return moved.requires_grad_() if needs_grad else moved
        if func is torch.empty_like and _is_cuda(kwargs.get("device")) and _is_plain(args):
            # `Module.to_empty`: only the shape is used, so a meta tensor needs no distributing.
            with state.on_controller():
                like = func(args[0], **{**kwargs, "device": "meta"})
            made = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=CUDA_STAND_IN
            )
            return made.requires_grad_(like.requires_grad)
        return func(*args, **without_cuda(args, kwargs)[1])


def _is_plain(args: Any) -> bool:
    return bool(args) and not isinstance(args[0], Tensor)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_cast(item, dtype) for item in value]
    eligible = type(value) is Tensor and value.is_cuda and value.is_floating_point()
    return value.to(dtype) if eligible and value.dtype is not torch.float64 else value


def _autocast(lowered: bool, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cuda") or isinstance(kwargs.get("dtype"), torch.dtype):
        return proceed(*args, **kwargs)
    dtype = torch.get_autocast_dtype("cuda") if lowered else torch.float32
    cast = [_cast(arg, dtype) for arg in args]
    # As torch does, leave alone the ops that this one is made of.
    torch.set_autocast_enabled("cuda", False)
    try:
        return proceed(*cast, **kwargs)
    finally:
        torch.set_autocast_enabled("cuda", True)


def _attention(
    proceed: Callable[..., Any],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Choose a fused kernel as CUDA would. On meta tensors torch picks the quadratic form."""
    tensors = (query, key, value)
    fits = all(
        type(t) is Tensor and t.is_cuda and t.dim() == 4 and t.numel() and t.stride(-1) == 1
        for t in tensors
    ) and all(t.dtype is query.dtype and t.size(-1) % 8 == 0 for t in tensors)
    scale = options.get("scale")
    if fits and query.size(0) == key.size(0) == value.size(0):
        same_heads = query.size(1) == key.size(1) == value.size(1)
        if (
            torch.backends.cuda.flash_sdp_enabled()
            and attn_mask is None
            and query.dtype in (torch.float16, torch.bfloat16)
            and query.size(-1) == value.size(-1) <= 256
            and (same_heads or options.get("enable_gqa"))
            and not (is_causal and query.size(2) != key.size(2))
        ):
            flash = aten._scaled_dot_product_flash_attention
            return flash(*tensors, dropout_p, is_causal, scale=scale)[0]
        efficient = torch.backends.cuda.mem_efficient_sdp_enabled()
        if efficient and same_heads and query.dtype is not torch.float64:
            bias = None if attn_mask is None else _bias(attn_mask, query, key.size(2))
            for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            fused = aten._scaled_dot_product_efficient_attention
            return fused(*tensors, bias, for_backward, dropout_p, is_causal, scale=scale)[0]
    return proceed(*tensors, attn_mask, dropout_p, is_causal, **options)


def _bias(mask: torch.Tensor, query: torch.Tensor, keys: int) -> torch.Tensor:
    """The efficient kernel adds a full-sized mask whose rows are aligned to 16 elements."""
    if mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    padded = torch.nn.functional.pad(mask.expand(*mask.shape[:-1], keys), (0, -keys % 16))
    return padded[..., :keys].expand(*query.shape[:3], keys)


def _has_gpus() -> bool:
    mesh = state.active_mesh()
    return mesh is not None and mesh._engine.uses_cuda()


def _answer(value: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return value if _has_gpus() else original(*args, **kwargs)


def _without_driver(value: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Housekeeping for a controller's own GPU, which has nothing to do when there is none."""
    return value if _has_gpus() and not torch.cuda.is_available() else original(*args, **kwargs)


def _properties(original: Callable[..., Any], device: Any = None) -> Any:
    """Libraries choose their kernels by this, so a simulator describes its own device."""
    mesh = state.active_mesh()
    return getattr(mesh and mesh._engine.backend, "device_properties", None) or original(device)


def _synchronize(original: Callable[..., Any], device: Any = None) -> None:
    if not _has_gpus():
        original(device)
        return
    call = Call("torch.cuda.synchronize", (), {})
    waiting = call.fetch_all if call.engine.backend.computes else call.fetch
    waiting("torch.cuda.synchronize").result()


@functools.cache
def install() -> None:
    state.modes["cuda"] = _CudaMode()
    for names, lowered in ((_LOWERED, True), (_FULL_PRECISION, False)):
        for name in names:
            torch_private.intercept(name, functools.partial(_autocast, lowered))
    torch_private.intercept(
        "scaled_dot_product_attention",
        lambda proceed, *args, **kwargs: _autocast(
            True, functools.partial(_attention, proceed), *args, **kwargs
        ),
    )
    torch_private.replace("synchronize", (torch.cuda,), _synchronize)
    torch_private.replace("get_device_properties", (torch.cuda,), _properties)
    for owner, name, value in (
        (torch.cuda, "current_device", 0),
        (torch.cuda, "set_device", None),
        (torch.cuda, "_exchange_device", -1),
        (torch.cuda, "_maybe_exchange_device", -1),
        (torch.cuda, "reset_peak_memory_stats", None),
        (torch.cuda.nvtx, "range_push", 0),
        (torch.cuda.nvtx, "range_pop", 0),
        (torch.cuda.nvtx, "mark", None),
    ):
        torch_private.replace(name, (owner,), functools.partial(_without_driver, value))
    torch_private.replace("is_bf16_supported", (torch.cuda,), functools.partial(_answer, True))
    torch_private.replace(
        "amp_definitely_not_available", (torch.cuda.amp.common,), functools.partial(_answer, False)
    )
