"""Hold the small functions that the controller asks workers to run on its behalf.

Threading: on the stream of the command.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from monarch.tensor_engine._commands import TensorSpec, resolve
from monarch.tensor_engine._freezing import thaw

if TYPE_CHECKING:
    from monarch.actor.extension import Shape

CUDA_STATE_BYTES = 16


@dataclass(frozen=True)
class Hole:
    """Where the `at`th argument of an `Apply` goes."""

    at: int


class Apply(NamedTuple):
    """A function and its pytree of arguments as they were at the call, pickled."""

    frozen: bytes
    holes: int  # the operands after these many were inside objects or closures

    def __call__(self, *operands: Any) -> Any:
        function, arguments = thaw(self.frozen, operands[self.holes :])
        args, kwargs = tree_map_only(Hole, lambda hole: operands[hole.at], arguments)
        return resolve(function)(*args, **kwargs)


@dataclass(frozen=True)
class CustomOp:
    """An op from `torch.library.custom_op`, which a worker may not have registered."""

    path: str
    module: str  # importing it registers the op
    frozen: bytes | None  # or else the kernel itself, for an op that the script defines

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _load(self)(*args, **kwargs)


@functools.cache
def _load(op: CustomOp) -> Any:
    if op.frozen is not None:
        return pickle.loads(op.frozen)
    importlib.import_module(op.module)
    return resolve(op.path)


def spec_of(tensor: torch.Tensor, device: str | None = None) -> TensorSpec:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotImplementedError(
            "Distributed tensors are dense: sparse, nested and quantized tensors are not "
            "supported. Use them inside a monarch.remote function."
        )
    return TensorSpec(
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        tensor.dtype,
        device or tensor.device.type,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def identity(*values: Any) -> Any:
    return values


def digest(tensor: torch.Tensor) -> bytes:
    plain = tensor.resolve_conj().resolve_neg().cpu().reshape(-1)
    if plain.stride() != (1,):
        plain = plain.clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(plain.view(torch.uint8).numpy().data).digest()


def item(tensor: torch.Tensor) -> Any:
    return tensor.item()


#: These take only operands and change none, so a call needs no `Apply`.
READERS = (identity, digest, item)


def coordinate(shape: Shape, dims: Sequence[str], rank: int) -> torch.Tensor:
    at, sizes, index = shape.coordinates(rank), shape.sizes, 0
    for dim in dims:
        index = index * sizes[dim] + at[dim]
    return torch.tensor(index)


def shard(whole: torch.Tensor, shape: Shape, split: dict[str, int], rank: int) -> torch.Tensor:
    at, sizes = shape.coordinates(rank), shape.sizes
    for name, dim in split.items():
        length = whole.size(dim) // sizes[name]
        whole = whole.narrow(dim, at[name] * length, length)
    return whole.clone(memory_format=torch.contiguous_format)


def rnn_layer(*args: Any) -> Any:
    # This kernel fills the workspace that its backward reads only while grad mode is on.
    with torch.enable_grad():
        return torch.ops.aten.mkldnn_rnn_layer.default(*args)


def rng_state(cuda: bool) -> torch.Tensor:
    state = torch.get_rng_state()
    return torch.cat([state, torch.cuda.get_rng_state()]) if cuda else state


def set_rng_state(state: torch.Tensor, cpu_bytes: int) -> None:
    torch.set_rng_state(state[:cpu_bytes].clone())
    if len(state) > cpu_bytes:
        torch.cuda.set_rng_state(state[cpu_bytes:].clone())


class Box:
    """The result of an op whose shapes only a worker can tell."""

    def __init__(self, function: str | Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.given = tree_flatten((args, kwargs))[0]
        self.leaves, self.structure = tree_flatten(resolve(function)(*args, **kwargs))

    def describe(self) -> tuple[list[Any], Any, list[torch.Tensor]]:
        """Describe each leaf as (spec, the argument that it is) or (None, its value)."""
        tensors = [each for each in self.given if isinstance(each, torch.Tensor)]
        described: list[Any] = []
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor):
                same = [at for at, each in enumerate(tensors) if each is leaf]
                described.append((spec_of(leaf), same[0] if same else None))
            else:
                described.append((None, leaf))
        states = [each.get_state() for each in self.given if isinstance(each, torch.Generator)]
        return described, tree_unflatten([None] * len(described), self.structure), states


def run_boxed(function: str | Callable[..., Any], args: Any, kwargs: Any) -> Box:
    # Aliases, because an op may resize its `out` and a ref must keep its metadata.
    return Box(function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs)))


def open_box(box: Box) -> list[Any]:
    return box.leaves
