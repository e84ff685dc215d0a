"""Describe which ranks a mesh holds, and what its dimensions are called.

A view of any size is an offset, sizes and strides, so it pickles to a few bytes.

Threading: every object here is immutable, and any thread may use it.
"""

from __future__ import annotations

import operator
from builtins import slice as PySlice
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, TypeVar, overload

T = TypeVar("T")


class FrozenList(tuple[T, ...]):
    """A tuple that also equals, and adds to, a list: programs treat labels and sizes as either."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Iterable[Any]) -> FrozenList[Any]:
        return FrozenList((*self, *other))

    def __radd__(self, other: Iterable[Any]) -> FrozenList[Any]:
        return FrozenList((*other, *self))

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class UnknownLabel(KeyError, ValueError):
    """A dimension name that a point or an extent does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnknownRank(IndexError, ValueError):
    """A position past the end of a slice or a value mesh."""


def row_major_strides(sizes: Sequence[int]) -> list[int]:
    strides = [1] * len(sizes)
    for dim in range(len(sizes) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * sizes[dim]
    return strides


def _labels_for(labels: Iterable[str], ndim: int) -> FrozenList[str]:
    names = FrozenList(map(str.__str__, labels))  # An enum's member cannot travel in a route.
    if len(names) != ndim:
        raise ValueError(f"{ndim} dimensions need {ndim} labels, but got {names}.")
    if len(set(names)) != ndim:
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(
            f"Duplicate dimension name {repeated!r} in {names}. Give each its own label."
        )
    return names


def _checked_size(label: object, size: Any) -> int:
    if not isinstance(label, str):
        raise TypeError(f"A dimension's label must be a string, but got {label!r}.")
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"The size of dimension {label!r} must be an int, but got {size!r}.")
    if size < 1:
        raise ValueError(f"The size of dimension {label!r} must be at least 1, but got {size}.")
    return operator.index(size)


class Slice:
    """The ranks `offset + sum(index * stride)`, for every index within `sizes`, row-major."""

    __slots__ = ("_count", "offset", "sizes", "strides")

    def __init__(self, offset: int, sizes: Iterable[int], strides: Iterable[int]) -> None:
        self.offset = offset
        self.sizes = FrozenList(sizes)
        self.strides = FrozenList(strides)
        self._count: int = prod(self.sizes)
        if len(self.sizes) != len(self.strides):
            raise ValueError(
                f"sizes {self.sizes} and strides {self.strides} must have the same length."
            )
        span = 1
        for stride, size in sorted(zip(self.strides, self.sizes, strict=True)):
            if size < 0 or (size > 1 and stride < span):
                raise ValueError(f"{self!r} has a negative size, or names some rank twice.")
            span += max(size - 1, 0) * stride

    @staticmethod
    def new_row_major(sizes: Iterable[int]) -> Slice:
        sizes = tuple(sizes)
        return Slice(0, sizes, row_major_strides(sizes))

    @staticmethod
    def from_list(ranks: Iterable[int]) -> list[Slice]:
        """Cover `ranks` with evenly spaced runs, in increasing order."""
        runs: list[list[int]] = []
        for rank in sorted(set(ranks)):
            run = runs[-1] if runs else None
            if run and (len(run) == 1 or rank - run[-1] == run[1] - run[0]):
                run.append(rank)
            else:
                runs.append([rank])
        return [Slice(r[0], [len(r)], [r[1] - r[0] if len(r) > 1 else 1]) for r in runs]

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def get(self, index: int) -> int:
        """The rank at position `index`."""
        if not 0 <= index < self._count:
            raise UnknownRank(f"index out of range: {index} is not one of {self._count} ranks")
        rank = self.offset
        for size, stride in zip(reversed(self.sizes), reversed(self.strides), strict=True):
            index, coordinate = divmod(index, size)
            rank += coordinate * stride
        return rank

    def nditem(self, coordinates: Sequence[int]) -> int:
        """The rank at `coordinates`."""
        if len(coordinates) != self.ndim or not all(
            0 <= c < size for c, size in zip(coordinates, self.sizes, strict=True)
        ):
            raise IndexError(f"index out of range: {list(coordinates)} in sizes {self.sizes}")
        return self.offset + sum(map(operator.mul, coordinates, self.strides))

    def _locate(self, rank: int) -> list[int] | None:
        rest = rank - self.offset
        if rest < 0 or not self._count:
            return None
        found = [0] * self.ndim
        for dim in sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True):
            if self.sizes[dim] > 1:
                found[dim], rest = divmod(rest, self.strides[dim])
                if found[dim] >= self.sizes[dim]:
                    return None
        return None if rest else found

    def find(self, rank: int) -> int | None:
        """The position of `rank`, or None if it is not here."""
        coordinates = self._locate(rank)
        if coordinates is None:
            return None
        index = 0
        for coordinate, size in zip(coordinates, self.sizes, strict=True):
            index = index * size + coordinate
        return index

    def coordinates(self, rank: int) -> list[int]:
        found = self._locate(rank)
        if found is None:
            raise ValueError(f"rank {rank} is not in {self!r}")
        return found

    def index(self, rank: int) -> int:
        found = self.find(rank)
        if found is None:
            raise ValueError(f"rank {rank} is not in {self!r}")
        return found

    def tolist(self) -> list[int]:
        ranks = [self.offset]
        for size, stride in zip(self.sizes, self.strides, strict=True):
            ranks = [rank + i * stride for rank in ranks for i in range(size)]
        return ranks

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: PySlice) -> tuple[int, ...]: ...
    def __getitem__(self, index: int | PySlice) -> int | tuple[int, ...]:
        if isinstance(index, PySlice):
            return tuple(map(self.get, range(self._count)[index]))
        return self.get(index)

    def __contains__(self, rank: object) -> bool:
        return isinstance(rank, int) and self._locate(rank) is not None

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __len__(self) -> int:
        return self._count

    def _key(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return self.offset, tuple(self.sizes), tuple(self.strides)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Slice) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return Slice, self._key()

    def __repr__(self) -> str:
        return f"Slice(offset={self.offset}, sizes={self.sizes}, strides={self.strides})"


class Extent(Mapping[str, int]):
    """The size of each named dimension, in order."""

    __slots__ = ("labels", "nelements", "sizes")

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self.sizes = FrozenList(sizes)
        self.labels = _labels_for(labels, len(self.sizes))
        self.nelements: int = prod(self.sizes)

    @property
    def shape(self) -> Shape:
        """The dense shape with these dimensions, whose ranks count from 0."""
        return Shape(self.labels, Slice.new_row_major(self.sizes))

    def position(self, label: str) -> int:
        try:
            return self.labels.index(label)
        except ValueError:
            raise UnknownLabel(f"Dimension {label!r} not found among {self.labels}") from None

    def __getitem__(self, label: str) -> int:
        return self.sizes[self.position(label)]

    def keys(self) -> Any:
        return list(self.labels)

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            return self.labels == other.labels and self.sizes == other.sizes
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self.labels, self.sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Extent, (tuple(self.labels), tuple(self.sizes))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"


class Point(Mapping[str, int]):
    """One rank of an extent, as an index along each named dimension."""

    __slots__ = ("extent", "rank")

    def __init__(self, rank: int, extent: Extent | Shape) -> None:
        self.rank = rank
        self.extent: Extent = extent.extent if isinstance(extent, Shape) else extent
        if not 0 <= rank < self.extent.nelements:
            raise ValueError(f"rank {rank} is out of range for the extent {self.extent}")

    @property
    def shape(self) -> Shape:
        return self.extent.shape

    def size(self, label: str) -> int:
        return self.extent[label]

    def keys(self) -> Any:
        return self.extent.keys()

    def __getitem__(self, label: str) -> int:
        dim, sizes = self.extent.position(label), self.extent.sizes
        return self.rank // prod(sizes[dim + 1 :]) % sizes[dim]

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent.labels)

    def __len__(self) -> int:
        return len(self.extent.labels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return self.rank == other.rank and self.extent == other.extent
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self.rank, self.extent))

    def __reduce__(self) -> tuple[Any, ...]:
        return Point, (self.rank, self.extent)

    def __repr__(self) -> str:
        parts = (f"{label!r}: {self[label]}/{size}" for label, size in self.extent.items())
        return "{" + ", ".join(parts) + "}"


class Shape:
    """A slice of a root mesh's ranks, with a name for each dimension. No dimensions is one rank."""

    __slots__ = ("extent", "labels", "ndslice")

    def __init__(self, labels: Iterable[str], slice: Slice) -> None:
        self.ndslice = slice
        self.extent = Extent(labels, slice.sizes)
        self.labels = self.extent.labels

    @staticmethod
    def of(sizes: Mapping[str, int]) -> Shape:
        """The dense shape with these dimensions. Checks sizes that come from a user."""
        if not isinstance(sizes, Mapping):
            raise TypeError(f'Dimensions are a dict such as {{"gpus": 8}}, but got {sizes!r}.')
        checked = [_checked_size(label, size) for label, size in sizes.items()]
        return Shape(sizes, Slice.new_row_major(checked))

    @staticmethod
    def unity() -> Shape:
        return Shape.of({})

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.ndslice.sizes, strict=True))

    def ranks(self) -> list[int]:
        """The root ranks, in row-major order."""
        return self.ndslice.tolist()

    def rank_at(self, view_rank: int) -> int:
        return self.ndslice.get(view_rank)

    def index_of(self, root_rank: int) -> int | None:
        return self.ndslice.find(root_rank)

    def coordinates(self, root_rank: int) -> dict[str, int]:
        return dict(zip(self.labels, self.ndslice.coordinates(root_rank), strict=True))

    def _dims(self) -> Iterator[tuple[str, int, int]]:
        return zip(self.labels, self.ndslice.sizes, self.ndslice.strides, strict=True)

    def _require(self, labels: Iterable[str], error: type[Exception]) -> None:
        for label in labels:
            if label not in self.labels:
                raise error(
                    f"Shape does not have dimension labeled {label!r}; it has {self.sizes}."
                )

    def slice(self, /, **dims: int | PySlice) -> Shape:
        """Select along dimensions: an int removes one, and a `slice` keeps it."""
        self._require(dims, TypeError)
        offset = self.ndslice.offset
        kept = []
        for label, size, stride in self._dims():
            choice = dims.get(label, PySlice(None))
            if isinstance(choice, PySlice):
                picked = range(size)[choice]
                if picked.step < 0:
                    raise ValueError(f"{label}={choice} has a negative step; ranks keep order.")
                if not picked:
                    raise ValueError(f"{label}={choice} is an empty range of its {size} ranks.")
                offset += picked.start * stride
                kept.append((label, len(picked), stride * picked.step))
            elif not hasattr(choice, "__index__"):
                raise TypeError(f"{label} must be an int or a slice, but got {choice!r}.")
            elif 0 <= choice < size:
                offset += operator.index(choice) * stride
            else:
                raise IndexError(f"index out of range: {label}={choice}, but its size is {size}.")
        return _from_dims(offset, kept)

    def at(self, label: str, index: int) -> Shape:
        return self.slice(**{label: index})

    def select(self, label: str, choice: PySlice) -> Shape:
        return self.slice(**{label: choice})

    def index(self, /, **coordinates: int) -> Shape:
        return self.slice(**coordinates)

    def split(self, /, **kwargs: int | Sequence[str]) -> Shape:
        """Divide dimensions in place, as in `split(gpus=("dp", "tp"), tp=2)`."""
        parts: dict[str, tuple[str, ...]] = {}
        given: dict[str, int] = {}
        for key, value in kwargs.items():
            if isinstance(value, Sequence):
                parts[key] = (value,) if isinstance(value, str) else tuple(value)
            else:
                given[key] = _checked_size(key, value)
        self._require(parts, ValueError)
        dims: list[tuple[str, int, int]] = []
        for label, size, stride in self._dims():
            names = parts.get(label, (label,))
            sizes = _divide(label, size, names, given)
            strides = [stride * step for step in row_major_strides(sizes)]
            dims.extend(zip(names, sizes, strides, strict=True))
        if unused := tuple(key for key in given if all(key != dim[0] for dim in dims)):
            raise ValueError(f"unused size constraints: {unused}. No dimension has that name.")
        return _from_dims(self.ndslice.offset, dims)

    def flatten(self, name: str) -> Shape:
        """Merge every dimension into one. The ranks must be contiguous."""
        dense = row_major_strides(self.ndslice.sizes)
        for (_, size, stride), expected in zip(self._dims(), dense, strict=True):
            if size > 1 and stride != expected:
                raise ValueError(
                    f"cannot flatten sparse mesh: the ranks of {self.ndslice} are not "
                    "contiguous. Flatten first, then slice."
                )
        return Shape((name,), Slice(self.ndslice.offset, (len(self),), (1,)))

    def rename(self, /, **old_to_new: str) -> Shape:
        self._require(old_to_new, ValueError)
        return Shape([old_to_new.get(label, label) for label in self.labels], self.ndslice)

    def __len__(self) -> int:
        return self.extent.nelements

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return NotImplemented
        return self.labels == other.labels and self.ndslice == other.ndslice

    def __hash__(self) -> int:
        return hash((self.labels, self.ndslice))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (tuple(self.labels), *self.ndslice._key())

    def __repr__(self) -> str:
        return f"Shape(labels={self.labels}, slice={self.ndslice})"


def _rebuild(
    labels: Sequence[str], offset: int, sizes: Sequence[int], strides: Sequence[int]
) -> Shape:
    return Shape(labels, Slice(offset, sizes, strides))


def _from_dims(offset: int, dims: Sequence[tuple[str, int, int]]) -> Shape:
    return _rebuild([d[0] for d in dims], offset, [d[1] for d in dims], [d[2] for d in dims])


def _divide(label: str, size: int, names: Sequence[str], given: Mapping[str, int]) -> list[int]:
    unknown = [name for name in names if name not in given]
    if len(unknown) > 1:
        raise ValueError(
            f"Cannot infer size of {tuple(names)} because both {unknown[0]} and {unknown[1]} "
            f"have unknown size. Specify all but one, e.g. {unknown[1]}=2."
        )
    known = prod(given.get(name, 1) for name in names)
    if unknown and size % known:
        raise ValueError(
            f"Cannot infer size of {unknown[0]} because {label} ({size}) is not evenly divided "
            f"by the other sizes ({known})."
        )
    if not unknown and known != size:
        raise ValueError(
            f"Cannot split {label} ({size}): it is not evenly divided into {tuple(names)}, "
            f"whose sizes multiply to {known}."
        )
    return [given.get(name, size // known) for name in names]
