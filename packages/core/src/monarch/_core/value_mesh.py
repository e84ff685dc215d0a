"""Hold one value for each rank of a mesh.

Threading: a value mesh never changes, and any thread may read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from monarch._core.mesh_trait import MeshTrait
from monarch._core.shape import Point, Shape, UnknownRank

R = TypeVar("R")


class ValueMesh(MeshTrait, Generic[R]):
    """The replies to a call, shaped like the mesh that was called."""

    def __init__(self, shape: Shape, values: list[R]) -> None:
        if len(values) != shape.extent.nelements:
            raise ValueError(f"A mesh of {len(shape)} ranks cannot hold {len(values)} values.")
        self._extent = shape.extent
        self._values = values

    @staticmethod
    def from_indexed(shape: Shape, pairs: Iterable[tuple[int, R]]) -> ValueMesh[R]:
        """Make a mesh from `(rank, value)` pairs in any order. A rank's last value wins."""
        by_rank = dict(pairs)
        if wrong := sorted(by_rank.keys() ^ range(len(shape))):
            raise ValueError(f"Ranks {wrong} are missing from, or outside, a mesh of {len(shape)}.")
        return ValueMesh(shape, [by_rank[rank] for rank in range(len(shape))])

    @cached_property
    def _shape(self) -> Shape:  # type: ignore[override]
        # Dense, whatever view was called: a rank is then an index into `_values`.
        return self._extent.shape

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(shape, [self._values[rank] for rank in shape.ranks()])

    def item(self, /, **coordinates: int) -> R:
        """The value at one point. Every dimension needs an index."""
        labels = self._extent.labels
        if coordinates.keys() != set(labels):
            raise KeyError(
                f"item() needs an index for each of {labels} and no other, "
                f"but got {list(coordinates)}"
            )
        return self._values[self._shape.ndslice.nditem([coordinates[name] for name in labels])]

    def get(self, rank: int) -> R:
        """The value of a row-major rank."""
        if not 0 <= rank < len(self._values):
            raise UnknownRank(f"index out of range: rank {rank} of {len(self._values)}")
        return self._values[rank]

    def values(self) -> list[R]:
        return list(self._values)

    def items(self) -> Iterator[tuple[Point, R]]:
        extent = self._extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self._values))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._values)

    def __repr__(self) -> str:
        from pprint import pformat

        return f"ValueMesh({self._extent}):\n  " + pformat(tuple(self)).replace("\n", "\n  ")
