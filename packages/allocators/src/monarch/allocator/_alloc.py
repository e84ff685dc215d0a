"""What an allocator is asked for, and what it gives.

Threading: any thread. An `Alloc` goes to the first that uses it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from monarch.actor import Future, ProcMesh
from monarch.actor.extension import Promise, Shape

Setup = Callable[[], Any] | None


class AllocConstraints:
    """Labels that tell an allocator which hosts will do."""

    def __init__(self, match_labels: Mapping[str, str] | None = None) -> None:
        self.match_labels = dict(match_labels or {})
        if not all(isinstance(text, str) for pair in self.match_labels.items() for text in pair):
            raise TypeError(f"match_labels maps strings to strings, but got {match_labels!r}.")

    def __repr__(self) -> str:
        return f"AllocConstraints({self.match_labels})"


class AllocSpec:
    """The mesh to allocate. Keyword order is dimension order."""

    def __init__(self, constraints: AllocConstraints, **dims: int) -> None:
        if not isinstance(constraints, AllocConstraints):
            raise TypeError(
                f"AllocSpec takes AllocConstraints first, but got {constraints!r}. "
                "Write AllocSpec(AllocConstraints(), gpus=2)."
            )
        if not dims:
            raise ValueError("An AllocSpec needs at least one dimension, such as gpus=2.")
        self.constraints = constraints
        self.extent = Shape.of(dims).sizes

    def __repr__(self) -> str:
        dims = ", ".join(f"{label}={size}" for label, size in self.extent.items())
        return f"AllocSpec({self.constraints}, {dims})"


class Alloc:
    """The right to start one proc mesh. `spawn(setup)` starts it; until then nothing runs."""

    def __init__(self, spawn: Callable[[Setup], ProcMesh]) -> None:
        self._unused = [spawn]

    def _spawn_procs(self, setup: Setup) -> ProcMesh:
        try:
            spawn = self._unused.pop()
        except IndexError:
            raise RuntimeError(
                "Alloc object already been used. Call allocate() again for another mesh."
            ) from None
        return spawn(setup)


class Allocator(ABC):
    """A source of procs."""

    @abstractmethod
    def allocate(self, spec: AllocSpec) -> Future[Alloc]:
        """Obtain the procs that `spec` describes."""


def ready(alloc: Alloc) -> Future[Alloc]:
    promise: Promise[Alloc] = Promise()
    promise.set_result(alloc)
    return promise.future
