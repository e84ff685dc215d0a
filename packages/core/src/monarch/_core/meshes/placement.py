"""Where each rank of a proc mesh lives, without a table of ranks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape

Destination: TypeAlias = tuple[ProcAddress, int, int]
"""A process, a rank in the view that is called, and its root rank."""


def new_uid(name: str) -> str:
    return f"{name}-{os.urandom(6).hex()}"


def locate(address: ProcAddress) -> tuple[str, int]:
    """Return a process's proc mesh and its root rank there, or "" and 0 if it has none."""
    uid, _, rank = address[1].rpartition("/")
    return (uid, int(rank)) if uid and rank.isdecimal() else ("", 0)


class Placement(NamedTuple):
    """Root rank r lives on `hosts[r // per_host]`, unless all are inside the process `fixed`."""

    uid: str
    name: str
    hosts: tuple[str, ...]
    per_host: int
    fixed: ProcAddress | None = None

    @staticmethod
    def at(address: ProcAddress) -> Placement:
        """Return the placement of one process that no proc mesh started."""
        return Placement(address[1], address[1], (address[0],), 1, address)

    def address(self, root_rank: int) -> ProcAddress:
        return self.fixed or (self.hosts[root_rank // self.per_host], f"{self.uid}/{root_rank}")

    def destination(self, shape: Shape, rank: int) -> Destination:
        root_rank = shape.rank_at(rank)
        return self.address(root_rank), rank, root_rank

    def destinations(self, shape: Shape) -> Sequence[Destination]:
        spread = Spread(self, shape)
        return spread if len(self.hosts) > 1 and len(shape) > 1 else spread.listed

    def ranks_at(self, address: ProcAddress, shape: Shape) -> list[int]:
        """Return the root ranks of `shape` that live in the process `address`."""
        if self.fixed is not None:
            return shape.ranks() if address == self.fixed else []
        uid, rank = locate(address)
        return [rank] if uid == self.uid and shape.index_of(rank) is not None else []


class Spread(Sequence[Destination]):
    """The destinations of a view over several hosts. A tree reaches them without the list."""

    def __init__(self, placement: Placement, shape: Shape) -> None:
        self.placement = placement
        self.shape = shape
        self._count = len(shape)

    @cached_property
    def listed(self) -> list[Destination]:
        address = self.placement.address
        return [(address(root), rank, root) for rank, root in enumerate(self.shape.ranks())]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self.listed[index]
