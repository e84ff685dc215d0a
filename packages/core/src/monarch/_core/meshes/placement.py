"""Where each rank of a proc mesh lives, without a table of ranks."""

from __future__ import annotations

import os
from typing import NamedTuple, TypeAlias

from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape

Destination: TypeAlias = tuple[ProcAddress, int, int]
"""A process, a rank in the view that is called, and its root rank."""


def new_uid(name: str) -> str:
    return f"{name}-{os.urandom(6).hex()}"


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

    def destinations(self, shape: Shape) -> list[Destination]:
        return [(self.address(root), rank, root) for rank, root in enumerate(shape.ranks())]

    def ranks_at(self, address: ProcAddress, shape: Shape) -> list[int]:
        """Return the root ranks of `shape` that live in the process `address`."""
        if self.fixed is not None:
            return shape.ranks() if address == self.fixed else []
        uid, _, rank = address[1].rpartition("/")
        return [int(rank)] if uid == self.uid and shape.index_of(int(rank)) is not None else []
