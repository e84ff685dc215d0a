"""Define the mesh that tensors live on, and its process groups.

Threading: a mesh is immutable. Activation belongs to the calling thread.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from monarch.actor.extension import MeshTrait, Shape
from monarch.tensor_engine import _kernels
from monarch.tensor_engine._commands import (
    Backend,
    CreateGroup,
    Output,
    OwnRank,
    StreamId,
    TensorSpec,
)
from monarch.tensor_engine._controller import plans, state
from monarch.tensor_engine._controller.calls import Call, one
from monarch.tensor_engine._controller.engine import Engine, new_refs
from monarch.tensor_engine._controller.handles import Place
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._controller.tensor import Tensor

_INDEX = one(Output(0, TensorSpec((), (), 0, torch.int64, "cpu")))


@functools.lru_cache(maxsize=1024)
def _within(part: Shape, whole: Shape) -> bool:
    return all(whole.index_of(rank) is not None for rank in part.ranks())


class RemoteProcessGroup(Reference):
    """The processes of a mesh that differ only along `dims`.

    In a remote function it is a group for `torch.distributed`'s `group=`.
    """

    def __init__(self, mesh: DeviceMesh, dims: tuple[str, ...]) -> None:
        self.dims = dims
        self._size = mesh.size(dims)
        mesh._engine.require_open()
        self.ref, self.mesh = new_refs(), mesh
        # Never part of a recording: every replay uses the one group.
        mesh._engine.post(CreateGroup(self.ref, mesh._shape, dims))

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.mesh

    def size(self) -> int:
        return self._size


class DeviceMesh(MeshTrait):
    """Processes, with named dimensions, that each hold one shard of a distributed tensor."""

    _engine: Engine
    _places: dict[StreamId, Place]

    @staticmethod
    def _of(engine: Engine, shape: Shape) -> DeviceMesh:
        """Equal slices are one object, so that their tensors go together."""
        mesh = engine.meshes.get(shape)
        if mesh is None:
            mesh = DeviceMesh()
            mesh._engine, mesh._shape, mesh._places = engine, shape, {}
            mesh = engine.meshes.setdefault(shape, mesh)
        return mesh

    def _with_shape(self, shape: Shape) -> Self:
        return self._of(self._engine, shape)  # type: ignore[return-value]

    def _place(self, stream: StreamId) -> Place:
        return self._places.get(stream) or self._places.setdefault(stream, Place(self, stream))

    def _contains(self, other: DeviceMesh) -> bool:
        if self._engine is not other._engine:
            return False
        is_whole = len(self) == len(self._engine.backend.shape)
        return self is other or is_whole or _within(other._shape, self._shape)

    def _dims(self, dims: str | Sequence[str]) -> tuple[str, ...]:
        names = (dims,) if isinstance(dims, str) else tuple(dims)
        self.size(names)  # refuses an unknown dimension
        if len(set(names)) != len(names):
            raise ValueError(f"{names} names the same dimension twice.")
        return names

    def _rank_of(self, shard: Mapping[str, int] | None) -> int:
        if shard is None:
            return self._shape.rank_at(0)
        if missing := [name for name in self.names if name not in shard]:
            raise ValueError(f"Missing key {missing[0]!r}: name every dimension of {self.sizes}.")
        if extra := [name for name in shard if name not in self.names]:
            raise KeyError(f"{self!r} does not have dimension {extra[0]!r}")
        return self._shape.slice(**{k: operator.index(v) for k, v in shard.items()}).rank_at(0)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._shape.labels)

    def __call__(self, **dims: int | slice) -> Self:
        """The older spelling of `slice`."""
        return self.slice(**dims)

    def activate(self) -> state.MeshActivation:
        """Make factories such as `torch.zeros` use this mesh, now or for a `with` block."""
        self._engine.require_open()
        return state.MeshActivation(self)

    def deactivate(self) -> None:
        """Undo the latest `activate()` of this mesh."""
        state.deactivate(lambda mesh: mesh is self)

    def _coordinate(self, dims: Sequence[str], active: DeviceMesh) -> Tensor:
        if not self._contains(active):
            raise ValueError(
                f"Some processes of the active mesh, {active!r}, have no rank in {self!r}. "
                "Activate this mesh or a part of it."
            )
        call = Call("rank", (self._shape, dims, OwnRank()), {}, active)
        index: Tensor = call.run(_kernels.coordinate, _INDEX)
        return index

    def rank(self, dims: str | Sequence[str]) -> Tensor:
        """Return each process's coordinate along `dims`, as a tensor on the active mesh."""
        return self._coordinate(self._dims(dims), state.active_mesh() or self)

    @property
    def ranks(self) -> dict[str, Tensor]:
        return {name: self.rank(name) for name in self.names}

    def process_idx(self) -> Tensor:
        """Return each process's rank in the root mesh, as a tensor on the active mesh."""
        root = self._of(self._engine, self._engine.backend.shape)
        return root._coordinate(root.names, state.active_mesh() or self)

    def process_group(self, dims: str | Sequence[str]) -> RemoteProcessGroup:
        """Return a group of the processes that differ only along `dims`, for remote functions."""
        return RemoteProcessGroup(self, self._dims(dims))

    def to_table(self) -> str:
        """Draw the mesh, with a cell such as `0.gpu[1]` (host, then GPU) for each process."""
        root = self._engine.backend.shape
        per_host = root.sizes[root.labels[-1]] if root.labels else 1
        cells = ["{}.gpu[{}]".format(*divmod(rank, per_host)) for rank in self._shape.ranks()]
        *outer, last = self.names or ("",)
        columns = self.sizes.get(last, 1)
        rows = [["", *(f"{last} {at}" if last else "" for at in range(columns))]]
        for start in range(0, len(cells), columns):
            at = self._shape.coordinates(self._shape.rank_at(start))
            label = ", ".join(f"{name} {at[name]}" for name in outer)
            rows.append([label, *cells[start : start + columns]])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (" | ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join(lines)

    def flush(self) -> None:
        """Send the commands that are waiting for their batch to fill."""
        self._engine.flush()

    def exit(self) -> None:
        """Finish all work and stop the whole engine. Raises a failure that no fetch reported."""
        state.deactivate(lambda mesh: mesh._engine is self._engine, every=True)
        try:
            self._engine.close()
        finally:
            plans.purge(self._engine)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A DeviceMesh belongs to its controller and cannot be pickled. Pass mesh.ranks, "
            "mesh.sizes or a process group to the workers."
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"DeviceMesh({self.sizes}, first rank {self._shape.rank_at(0)})"


def connect(backend: Backend) -> DeviceMesh:
    """Return the mesh of a backend. Its `exit()` closes the backend."""
    # These build on this module. Importing them makes dispatch ready.
    from monarch.tensor_engine._controller import dispatch, special  # noqa: F401

    special.install()
    return DeviceMesh._of(Engine(backend), backend.shape)


def as_device_mesh(mesh: Any) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        return mesh
    from monarch.tensor_engine._controller.procs import spawn_tensor_engine

    return spawn_tensor_engine(mesh)
