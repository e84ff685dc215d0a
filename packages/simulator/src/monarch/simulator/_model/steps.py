"""What a program asks of a cluster, as plain data that says nothing of the hardware.

Steps are in program order, and each depends only on earlier ones. A history is a list of them.
Threading: all values are immutable.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._hardware.costs import Kernel

RankArray = NDArray[np.int64]


class Ranks(NamedTuple):
    """A strided block of the cluster's ranks."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self) -> RankArray:
        result = np.array(self.offset, dtype=np.int64)
        for size, stride in zip(self.sizes, self.strides, strict=True):
            result = result[..., None] + np.arange(size, dtype=np.int64) * stride
        return result

    def groups(self, axes: tuple[int, ...]) -> RankArray:
        """One row for each set of ranks that differ only along `axes`."""
        others = [axis for axis in range(len(self.sizes)) if axis not in axes]
        rows = int(np.prod([self.sizes[axis] for axis in others]))
        return self.array().transpose([*others, *axes]).reshape(rows, -1)


class Frame(NamedTuple):
    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.line} in {self.function}"


class Origin(NamedTuple):
    """The command behind a step. `frames` has the innermost first; `issued` is in seconds."""

    command: int
    label: str
    frames: tuple[Frame, ...]
    issued: float


class Storage(NamedTuple):
    id: int
    nbytes: int
    cuda: bool


class Compute(NamedTuple):
    ranks: Ranks
    stream: str
    kernel: Kernel
    creates: tuple[Storage, ...]
    origin: Origin


class Collective(NamedTuple):
    """`nbytes` is the larger of one rank's input and output."""

    ranks: Ranks
    axes: tuple[int, ...]
    stream: str
    kind: str
    nbytes: int
    creates: tuple[Storage, ...]
    origin: Origin


class Send(NamedTuple):
    """`source` is `ranks` without the broadcast `axes`, with its other dimensions in that order."""

    source: Ranks
    source_stream: str
    ranks: Ranks
    axes: tuple[int, ...]
    stream: str
    nbytes: int
    creates: tuple[Storage, ...]
    origin: Origin


class Mark(NamedTuple):
    """Note how far `stream` has got, for a later `Wait` on the same ranks."""

    ranks: Ranks
    stream: str
    event: int


class Wait(NamedTuple):
    ranks: Ranks
    stream: str
    event: int
    origin: Origin


class Free(NamedTuple):
    """Release a storage once its stream has run everything issued so far."""

    ranks: Ranks
    storage: int


Step = Compute | Collective | Send | Mark | Wait | Free
