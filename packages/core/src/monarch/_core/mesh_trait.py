"""Give every kind of mesh the same reshaping methods.

Threading: reshaping is local and makes a new view, so any thread may do it.
"""

from __future__ import annotations

from builtins import slice as PySlice
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, Self

from monarch._core.shape import Extent, Shape, Slice


class MeshTrait:
    """A mesh with ordered, named dimensions. Subclasses hold `_shape` and define `_with_shape`."""

    _shape: Shape

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Adapt a subclass written for Monarch, which defines the three members read here."""
        super().__init_subclass__(**kwargs)
        subclass: Any = cls
        if "_new_with_shape" in vars(cls):
            subclass._with_shape = subclass._new_with_shape
        if "_ndslice" in vars(cls) and "_labels" in vars(cls) and not hasattr(cls, "_shape"):
            subclass._shape = cached_property(lambda mesh: Shape(mesh._labels, mesh._ndslice))
            subclass._shape.__set_name__(cls, "_shape")

    def _new_with_shape(self, shape: Shape) -> Self:
        return self._with_shape(shape)

    def _with_shape(self, shape: Shape) -> Self:
        """A view of the same things, holding the root ranks in `shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define _with_shape")

    def slice(self, /, **dims: int | PySlice) -> Self:
        """Select along dimensions: an int removes one, and a `slice` keeps it."""
        return self._with_shape(self._shape.slice(**dims))

    def split(self, /, **kwargs: int | Sequence[str]) -> Self:
        """Divide dimensions in place, as in `split(gpus=("dp", "tp"), tp=2)`.

        One size of each divided dimension may be left out; it is inferred.
        """
        return self._with_shape(self._shape.split(**kwargs))

    def flatten(self, name: str) -> Self:
        """Merge every dimension into one called `name`. The ranks must be contiguous."""
        return self._with_shape(self._shape.flatten(name))

    def rename(self, /, **old_to_new: str) -> Self:
        """Relabel dimensions, as in `rename(gpus="dp")`."""
        return self._with_shape(self._shape.rename(**old_to_new))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The number of ranks: in all, along one dimension, or across several."""
        if dim is None:
            return len(self._shape)
        sizes = self._shape.sizes
        try:
            return sizes[dim] if isinstance(dim, str) else prod(sizes[name] for name in dim)
        except KeyError as missing:
            raise KeyError(f"Shape does not have dimension {missing}; it has {sizes}") from None

    @property
    def sizes(self) -> dict[str, int]:
        return self._shape.sizes

    @property
    def extent(self) -> Extent:
        return self._shape.extent

    @property
    def _labels(self) -> tuple[str, ...]:
        return self._shape.labels

    @property
    def _ndslice(self) -> Slice:
        return self._shape.ndslice

    def __len__(self) -> int:
        return len(self._shape)
