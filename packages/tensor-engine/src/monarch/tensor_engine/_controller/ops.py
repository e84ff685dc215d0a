"""Say what the controller needs to know of each torch op beyond its shapes.

Threading: any thread. Two may describe an op at once, with the same result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch

from monarch.tensor_engine._controller import torch_private
from monarch.tensor_engine._kernels import CustomOp

# Ops that write to arguments without saying so in their schemas: the arguments, and the flag
# that turns the writing on.
_STATISTICS = ("running_mean", "running_var")
_HIDDEN_WRITES = {
    "native_batch_norm": (_STATISTICS, "training"),
    "cudnn_batch_norm": (_STATISTICS, "training"),
    "miopen_batch_norm": (_STATISTICS, "training"),
    "batch_norm_update_stats": (_STATISTICS, None),
    "batch_norm_gather_stats": (_STATISTICS, None),
    "batch_norm_gather_stats_with_counts": (_STATISTICS, None),
}
_HIDDEN_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})

METADATA_QUERIES = frozenset(
    """
    is_same_size is_pinned _fused_sdp_choice _scaled_dot_product_flash_attention
    _scaled_dot_product_cudnn_attention
    """.split()  # noqa: SIM905
)
SIZED_FACTORIES = frozenset({"empty", "zeros", "ones", "full", "rand", "randn"})

# Besides pointwise and foreach ops: those whose numbers cannot change the metadata of the result.
_LOOSE = frozenset(
    """
    fill fill_ full full_like new_full scalar_tensor masked_fill masked_fill_ addmm addmm_ baddbmm
    normal_ uniform_ bernoulli_ threshold_backward add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_
    _fused_adam_ _fused_adamw_ _fused_sgd_
    """.split()  # noqa: SIM905
)
# Besides pointwise and foreach ops: those that are safe, and cheap, to run on small dummy tensors.
_REHEARSED = frozenset(
    """
    mm bmm addmm sum mean cat stack clone copy_ _to_copy fill_ zero_ ones_like zeros_like
    empty_like full_like scalar_tensor _softmax _log_softmax threshold_backward mse_loss
    mse_loss_backward linalg_vector_norm add_ sub_ mul_ div_ any all
    """.split()  # noqa: SIM905
)
# Their whole purpose is to raise, so the controller waits for them.
_CHECKS = frozenset({"_linalg_check_errors"})
_SUBSTITUTES = {"mkldnn_rnn_layer": "monarch.tensor_engine._kernels:rnn_layer"}

#: By op, a function of `(info, args, kwargs)` to try first. It may return NotImplemented.
handlers: dict[Any, Callable[..., Any]] = {}
#: By `id(op)`, because an op's own hash is a Python method.
infos: dict[int, OpInfo] = {}


class OpInfo:
    def __init__(self, op: Any) -> None:
        self.op = op
        self.name = str(op)
        schema = torch_private.schema(op)
        self.base: str = schema.name.removeprefix("aten::")
        self.parameters = [argument.name for argument in schema.arguments]
        self._writes = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.outs = {a.name for a in schema.arguments if a.is_out}
        returns_alias = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        self.is_view = returns_alias or self.base in _HIDDEN_VIEWS
        self.reshapes = torch.Tag.inplace_view in op.tags
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.waits = self.base in _CHECKS or torch.Tag.data_dependent_output in op.tags
        self.builtin = op.namespace == "aten"
        self.foreach = self.base.startswith("_foreach_")
        elementwise = self.builtin and (self.foreach or torch.Tag.pointwise in op.tags)
        #: Numbers travel with each command, so that a changing learning rate hits the cache.
        self.loose = elementwise or self.base in _LOOSE
        self.rehearsed = (elementwise or self.base in _REHEARSED) and not (
            self.random or self.waits
        )
        self.handler = handlers.get(op)
        if self.handler is None and torch_private.is_composite(op):
            self.handler = handlers["composite"]

    @functools.cached_property
    def function(self) -> str | Callable[..., Any]:
        """What a worker calls."""
        path = _SUBSTITUTES.get(self.base, f"torch.ops.{self.op}")
        kernel = torch_private.custom_kernel(self.op)
        if kernel is None:
            return path
        importable = kernel.__module__ != "__main__" and "<locals>" not in kernel.__qualname__
        return CustomOp(path, kernel.__module__, None if importable else cloudpickle.dumps(kernel))

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def written(self, named: dict[str, Any]) -> set[str]:
        """The names of the arguments that this call writes to."""
        if self.reshapes and not self.base.startswith("resize"):
            return set()
        hidden, flag = _HIDDEN_WRITES.get(self.base, ((), None))
        return self._writes.union(hidden if flag is None or named.get(flag) else ())


def describe(op: Any) -> OpInfo:
    return infos.get(id(op)) or infos.setdefault(id(op), OpInfo(op))
