"""Move data between processes: `reduce`, `to_mesh` and their forms for pytrees.

Threading: on the calling thread.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from monarch.tensor_engine._commands import Reduce, TensorSpec, Transfer
from monarch.tensor_engine._controller import checks, state, torch_private
from monarch.tensor_engine._controller.engine import new_refs
from monarch.tensor_engine._controller.handles import Handle, Kind, Place
from monarch.tensor_engine._controller.mesh import DeviceMesh, as_device_mesh
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._sites import line_site

T = TypeVar("T")
Dims = str | Sequence[str]

REDUCTIONS = ("stack", "sum", "avg", "product", "min", "max", "band", "bor", "bxor")
# Joining a bucket costs two copies, which pays only where a collective's latency dominates.
_SMALL_BYTES = 1 << 20
_BUCKET_BYTES = 16 << 20


def _dense(shape: Sequence[int], like: TensorSpec) -> TensorSpec:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return TensorSpec(tuple(shape), tuple(strides), 0, like.dtype, like.device)


def _admit(name: str, tensors: Sequence[Any], written: Sequence[int] = ()) -> Place:
    plain = [(at, checks.LOCAL_TENSOR) for at, t in enumerate(tensors) if type(t) is not Tensor]
    if plain:
        raise checks.refusal(name, None, plain)
    first: Handle = tensors[0]._handle
    place = first.kind.place.mesh._place(checks.stream_for(first))
    handles = [tensor._handle for tensor in tensors]
    checks.admit(name, place, handles, written, checks.needing_grad(tensors))
    return place


def _check(
    tensor: Tensor, dims: Dims, reduction: str, scatter: bool, mesh: DeviceMesh | None
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the dimensions and the shape of the result."""
    if mesh is not None:
        raise NotImplementedError(
            "Reducing onto another mesh is not implemented. Reduce, then use to_mesh."
        )
    names = tensor.mesh._dims(dims) or tensor.mesh.names
    if reduction not in REDUCTIONS:
        raise ValueError(f"The reduction {reduction!r} is not supported. Choose from {REDUCTIONS}.")
    if len(names) > 1 and (scatter or reduction == "stack"):
        raise ValueError(
            f"{'scatter' if scatter else 'stack'} is not valid for multiple dimensions. Reduce "
            "along one at a time, or flatten the mesh."
        )
    fractional = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    if (reduction in ("band", "bor", "bxor") and fractional) or (
        reduction in ("min", "max") and tensor.dtype.is_complex
    ):
        raise ValueError(f"The reduction {reduction!r} is not supported for {tensor.dtype}.")
    count, shape = tensor.mesh.size(names), tensor._handle.spec.shape
    if scatter and shape[:1] != (count,):
        raise TypeError(
            f"When scattering, the first dimension of the tensor, whose shape is {shape}, must "
            f"match the {count} processes along {names}."
        )
    if reduction == "stack":
        return names, shape if scatter else (count, *shape)
    return names, shape[1:] if scatter else shape


def _emit(
    place: Place,
    how: tuple[tuple[str, ...], str, bool],
    inputs: Sequence[Handle],
    outputs: Sequence[Handle],
    fresh: bool,
) -> None:
    command = Reduce(
        line_site(sys._getframe(1)),
        place.mesh._shape,
        place.stream,
        *how,
        tuple(h.ref for h in inputs),
        tuple(h.spec for h in inputs),
        tuple(h.ref for h in outputs),
        tuple(h.spec for h in outputs),
        fresh,
    )
    if fresh:
        place.engine.emit(command, how, inputs, (), outputs)
    else:
        place.engine.emit(command, how, [*inputs, *outputs], outputs)


def _require_distinct_elements(spec: TensorSpec) -> None:
    if any(size > 1 and step == 0 for size, step in zip(spec.shape, spec.stride, strict=True)):
        raise RuntimeError(
            "More than one element of the written-to tensor refers to a single memory location. "
            "Clone it before reducing into it."
        )


def reduce_one(
    tensor: Tensor,
    dims: Dims,
    reduction: str,
    scatter: bool,
    mesh: DeviceMesh | None,
    out: Tensor | None,
) -> Tensor:
    names, shape = _check(tensor, dims, reduction, scatter, mesh)
    how, source = (names, reduction, bool(scatter)), tensor._handle
    if out is None:
        place = _admit("reduce", [tensor])
        result = Handle(new_refs(), place.kind(_dense(shape, source.spec)))
        _emit(place, how, [source], [result], fresh=True)
        return wrap(result)
    if (tuple(out.shape), out.dtype, out.device) != (shape, tensor.dtype, tensor.device):
        raise ValueError(
            f"Reduce expects the shape to be {torch.Size(shape)}, with {tensor.dtype} on "
            f"{tensor.device}, but out has {out.shape}, with {out.dtype} on {out.device}."
        )
    place = _admit("reduce", [tensor, out], [1])
    _require_distinct_elements(out._handle.spec)
    _emit(place, how, [source], [out._handle], fresh=False)
    torch.autograd.graph.increment_version(out)
    return out


def _map(function: Callable[[Tensor], Any], tree: Any, name: str) -> Any:
    def each(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and type(leaf) is not Tensor:
            raise checks.refusal(name, None, [(0, checks.LOCAL_TENSOR)])
        return function(leaf) if isinstance(leaf, (Tensor, MeshSliceTensor)) else leaf  # type: ignore[arg-type]

    return torch_private.tree_map(each, tree)


def reduce(
    tensors: T,
    dims: Dims,
    reduction: str = "sum",
    scatter: bool = False,
    mesh: DeviceMesh | None = None,
) -> T:
    """Apply `Tensor.reduce` to each tensor of a pytree."""
    reduced: T = _map(lambda t: t.reduce(dims, reduction, scatter, mesh), tensors, "reduce")
    return reduced


def reduce_(
    tensors: T,
    dims: Dims,
    reduction: str = "sum",
    scatter: bool = False,
    mesh: DeviceMesh | None = None,
) -> T:
    """Reduce each tensor of a pytree in place, once. Small tensors share a collective."""
    if scatter != (reduction == "stack"):
        raise ValueError(
            f"reduction={reduction!r} with scatter={scatter} changes the shape, so it is not "
            "valid for in-place operation. Use reduce()."
        )
    found: list[Tensor] = []
    _map(found.append, tensors, "reduce_")
    distinct: dict[tuple[int, Kind], tuple[Handle, tuple[str, ...]]] = {}
    for tensor in found:
        names, _ = _check(tensor, dims, reduction, scatter, mesh)
        _admit("reduce_", [tensor], [0])
        handle = tensor._handle
        _require_distinct_elements(handle.spec)
        distinct[id(handle.storage or handle), handle.kind] = handle, names

    def send(handles: list[Handle], names: tuple[str, ...]) -> None:
        _emit(handles[0].kind.place, (names, reduction, bool(scatter)), handles, handles, False)

    buckets: dict[tuple[Any, ...], list[Handle]] = {}
    filled: dict[tuple[Any, ...], int] = {}
    for handle, names in distinct.values():
        size = handle.spec.numel * handle.spec.dtype.itemsize
        if scatter or size > _SMALL_BYTES:
            send([handle], names)
            continue
        key = (names, handle.kind.place, handle.spec.dtype, handle.spec.device)
        buckets.setdefault(key, []).append(handle)
        filled[key] = filled.get(key, 0) + size
        if filled[key] >= _BUCKET_BYTES:
            send(buckets.pop(key), names)
            del filled[key]
    for key, handles in buckets.items():
        send(handles, key[0])
    torch.autograd.graph.increment_version(found)
    return tensors


class MeshSliceTensor:
    """The shards of a tensor on some of its processes, waiting to be sent."""

    def __init__(self, tensor: Tensor, slicing: DeviceMesh) -> None:
        self.tensor = tensor
        self.slicing = slicing

    def to_mesh(self, mesh: Any, stream: Stream | None = None) -> Tensor:
        """Copy to another mesh. Dimensions pair by name, and extra ones there broadcast."""
        target = as_device_mesh(mesh)
        if target._engine is not self.slicing._engine:
            raise ValueError(
                f"{target!r} is not a slice of the same root mesh as {self.slicing!r}. Spawn one "
                "mesh and slice it, or fetch the tensor and distribute it."
            )
        sizes = target.sizes
        if missing := [name for name in self.slicing.names if name not in sizes]:
            raise ValueError(
                f"The destination mesh does not have dimensions {missing}. Pick one source "
                "along each with slice_mesh(), or reduce along them."
            )
        for name, size in self.slicing.sizes.items():
            if sizes[name] != size:
                raise ValueError(
                    f"Dimension {name!r} of the destination mesh has a different length "
                    f"({sizes[name]}) from the source's ({size})."
                )
        origin = _admit("to_mesh", [self.tensor])
        source = self.tensor._handle
        place = target._place(origin.stream if stream is None else stream._id)
        result = Handle(new_refs(), place.kind(_dense(source.spec.shape, source.spec)))
        command = Transfer(
            line_site(sys._getframe(1)),
            source.ref,
            self.slicing._shape,
            origin.stream,
            result.ref,
            target._shape,
            place.stream,
            result.spec,
        )
        origin.engine.emit(command, self.slicing._shape, [source], (), [result])
        context = state.local.context
        if place is not context.place:
            context.move(place, False)
        return wrap(result)


def to_mesh(tensors: T, mesh: Any, stream: Stream | None = None) -> T:
    """Apply `Tensor.to_mesh` to each tensor of a pytree."""
    moved: T = _map(lambda tensor: tensor.to_mesh(mesh, stream), tensors, "to_mesh")
    return moved


def slice_mesh(tensors: Any, **dims: int | slice) -> Any:
    """Apply `Tensor.slice_mesh` to each tensor of a pytree."""
    return _map(lambda tensor: tensor.slice_mesh(**dims), tensors, "slice_mesh")
