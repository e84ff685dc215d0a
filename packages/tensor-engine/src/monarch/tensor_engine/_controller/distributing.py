"""Copy tensors, pytrees and modules from the controller onto a mesh.

Threading: on the calling thread.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch

from monarch.tensor_engine import _kernels
from monarch.tensor_engine._commands import Op, Output, OwnRank, Run, TensorSpec, Value
from monarch.tensor_engine._controller import issue, state, torch_private
from monarch.tensor_engine._controller.calls import Call, one
from monarch.tensor_engine._controller.engine import new_refs
from monarch.tensor_engine._controller.handles import Handle, Place
from monarch.tensor_engine._controller.mesh import as_device_mesh
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._sites import line_site

T = TypeVar("T")
_SEND_AT_ONCE = 1 << 20  # bytes; so that the controller never holds a second copy of a model


def _shard_shape(tensor: torch.Tensor, place: Place, split: Mapping[str, int]) -> list[int]:
    shape = list(tensor.shape)
    for name, dim in split.items():
        parts = place.mesh.size(name)
        if not -len(shape) <= dim < len(shape):
            raise IndexError(f"Cannot split dimension {dim} of a tensor of shape {tensor.shape}.")
        if shape[dim] % parts:
            raise ValueError(
                f"Cannot split dimension {dim} of a tensor of shape {tuple(tensor.shape)} evenly "
                f"over {name!r}, which has {parts} processes. Pad it to a multiple of {parts}."
            )
        shape[dim] //= parts
    return shape


def _shard_spec(
    tensor: torch.Tensor, place: Place, split: Mapping[str, int], device: str
) -> TensorSpec:
    shape = _shard_shape(tensor, place, split)
    with torch_private.local_torch():
        like = torch.empty(shape, device="meta")
    return TensorSpec(tuple(shape), like.stride(), 0, tensor.dtype, device)


def _own_part(tensor: Tensor, place: Place, split: Mapping[str, int]) -> Tensor:
    """Split a tensor that is on the mesh already, such as a batch made under `activate()`."""
    spec = _shard_spec(tensor, place, split, tensor.device.type)
    call = Call("distribute", (tensor, place.mesh._shape, dict(split), OwnRank()), {})
    part: Tensor = call.run(_kernels.shard, one(Output(0, spec)))
    return part


def upload(tensor: torch.Tensor, place: Place, split: Mapping[str, int] | None = None) -> Tensor:
    """Copy a plain tensor to `place`, whole or in equal parts."""
    engine = place.engine
    computes = engine.backend.computes
    if tensor.is_meta and computes:
        raise ValueError(
            "A meta tensor has no data to distribute. Build it under mesh.activate(), or load "
            "its values first."
        )
    _kernels.spec_of(tensor)  # refuses layouts that a mesh cannot hold
    device = "cuda" if not tensor.is_cpu and engine.uses_cuda() else "cpu"
    known = not (split or tensor.is_meta) and tensor.numel() <= issue.CONSTANT_ELEMENTS
    # A simulator follows masks and indices, because programs branch on them.
    small = not (split or tensor.is_meta) and tensor.numel() <= 2**20
    exact = small and not tensor.is_floating_point()
    value = issue.snapshot(tensor) if computes or known or exact else None
    if split or value is None:
        spec = _shard_spec(tensor, place, split or {}, device)
    else:
        spec = _kernels.spec_of(value, device)
    shape = place.mesh._shape
    args: tuple[Any, ...] = (Value(0), shape, dict(split), OwnRank()) if split else (Value(0),)
    op = Op(
        "distribute",
        _kernels.shard if split else torch.clone,
        args,
        {},
        shape,
        place.stream,
        (),
        (Output(0, spec),),
        (),
        True,
        torch.get_default_dtype(),
    )
    handle = Handle(new_refs(), place.kind(spec))
    command = Run(op, line_site(sys._getframe(1)), handle.ref, (value,))
    engine.emit(command, (op, [value]), made=[handle])
    batch = state.local.context.batch
    if known and device == "cpu" and not (batch is not None and batch.records):
        handle.remember(issue.snapshot(tensor))
    elif batch is None and spec.nbytes >= _SEND_AT_ONCE:
        engine.flush()
    return wrap(handle)


class _Copier:
    """Copies each tensor once, however many times it appears."""

    def __init__(self, place: Place, split: Mapping[str, int] | None) -> None:
        self._place = place
        self._split = split
        self._copies: dict[int, tuple[torch.Tensor, Tensor]] = {}

    def _is_here(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is Tensor and tensor.mesh is not self._place.mesh:
            raise TypeError(
                f"This tensor is already distributed, on {tensor.mesh!r}. Move it with to_mesh()."
            )
        return type(tensor) is Tensor and not self._split

    def _copy(self, tensor: torch.Tensor) -> Tensor:
        if type(tensor) is Tensor:
            made = _own_part(tensor, self._place, self._split or {})
        else:
            made = upload(tensor, self._place, self._split)
        if isinstance(tensor, torch.nn.Parameter):
            vars(made).update(vars(tensor), _is_param=True, _handle=made._handle)
        made.requires_grad_(tensor.requires_grad)
        return made

    def leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            return self._module(leaf)
        if isinstance(leaf, torch.Tensor):
            if self._is_here(leaf):
                return leaf
            if id(leaf) not in self._copies:
                self._copies[id(leaf)] = leaf, self._copy(leaf)
            return self._copies[id(leaf)][1]
        if isinstance(leaf, UserDict):  # such as what a Hugging Face tokenizer returns
            mapping = copy.copy(leaf)
            mapping.update(torch_private.tree_map(self.leaf, dict(leaf)))
            return mapping
        if isinstance(leaf, torch.optim.Optimizer):
            return self._optimizer(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            with torch_private.local_torch():
                tensor = torch.from_numpy(leaf.copy())
            return self._copy(tensor)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            record = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                value = torch_private.tree_map(self.leaf, getattr(leaf, field.name))
                object.__setattr__(record, field.name, value)  # it may be frozen
            return record
        return leaf

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        for kept in optimizer.state.values():
            # The controller reads the step count at every step, so that stays here.
            moved = {name: value for name, value in kept.items() if name != "step"}
            kept.update(torch_private.tree_map(self.leaf, moved))
        return optimizer

    def _module(self, module: torch.nn.Module) -> torch.nn.Module:
        parameters = {n: p for n, p in module.named_parameters() if not self._is_here(p)}
        with torch_private.unreferenced_weights(module), ExitStack() as undo:
            for name, parameter in parameters.items():
                undo.callback(torch.utils.swap_tensors, parameter, self._swap(name, parameter))
            for each in module.modules():
                # Buffers, and tensors kept as plain attributes.
                held = dict(each.named_buffers(recurse=False, remove_duplicate=False))
                for name, value in (held | vars(each)).items():
                    if isinstance(value, torch.Tensor):
                        setattr(each, name, self.leaf(value))
                        undo.callback(setattr, each, name, value)
            undo.pop_all()
        return module

    def _swap(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """Return the old contents. The object stays, so ties and earlier optimizers hold."""
        replacement = self._copy(parameter)
        if parameter.grad is not None:
            replacement.grad = self._copy(parameter.grad)
        try:
            torch.utils.swap_tensors(parameter, replacement)
        except RuntimeError as error:
            raise RuntimeError(
                f"Cannot distribute the parameter {name!r} while a view of it or an autograd "
                "graph holds it. Delete the outputs of earlier forward passes, and try again."
            ) from error
        return replacement


def distribute(obj: T, mesh: Any = None, split: Mapping[str, int] | None = None) -> T:
    """Copy a tensor, or a pytree of them, onto a mesh (by default the active one).

    Every process gets the whole of each tensor, except that `split={"mesh_dim": tensor_dim}`
    gives each its equal part along that dimension. A module or an optimizer is converted in
    place, and a numpy array becomes a tensor.
    """
    target = state.get_active_mesh() if mesh is None else as_device_mesh(mesh)
    target.size(tuple(split or ()))  # refuses an unknown dimension
    copier = _Copier(target._place(state.local.context.stream), split)
    result: T = torch_private.tree_map(copier.leaf, obj)
    return result
