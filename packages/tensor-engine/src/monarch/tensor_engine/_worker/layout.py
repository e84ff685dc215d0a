"""Work out which ranks of a mesh take part in a collective.

Threading: pure functions.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monarch.actor.extension import Shape


@functools.lru_cache(maxsize=4096)
def contains(mesh: Shape, rank: int) -> bool:
    return mesh.index_of(rank) is not None


def coordinates(mesh: Shape, rank: int) -> dict[str, int]:
    index = mesh.index_of(rank)
    assert index is not None
    coordinates = {}
    for label, size in reversed(mesh.sizes.items()):
        index, coordinates[label] = divmod(index, size)
    return coordinates


def _rank_at(mesh: Shape, coordinates: dict[str, int]) -> int:
    index = 0
    for label, size in mesh.sizes.items():
        index = index * size + coordinates[label]
    return mesh.rank_at(index)


def _vary(mesh: Shape, fixed: dict[str, int], dims: tuple[str, ...]) -> tuple[int, ...]:
    points = itertools.product(*(range(mesh.sizes[dim]) for dim in dims))
    return tuple(_rank_at(mesh, fixed | dict(zip(dims, point, strict=True))) for point in points)


@functools.lru_cache(maxsize=4096)
def group_ranks(mesh: Shape, dims: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """Return the ranks that differ from `rank` only along `dims`, row-major in their order."""
    return _vary(mesh, coordinates(mesh, rank), dims)


@functools.lru_cache(maxsize=4096)
def sender_to(source: Shape, destination: Shape, rank: int) -> int | None:
    """Return the rank that `rank` receives a transfer from."""
    if not contains(destination, rank):
        return None
    return _rank_at(source, coordinates(destination, rank))


@functools.lru_cache(maxsize=4096)
def receivers_from(source: Shape, destination: Shape, rank: int) -> tuple[int, ...]:
    """Return the ranks that `rank` sends a transfer to."""
    if not contains(source, rank):
        return ()
    extra = tuple(label for label in destination.labels if label not in source.labels)
    return _vary(destination, coordinates(source, rank), extra)
