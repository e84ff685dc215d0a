"""Pickle a value without the tensors inside it, and put others in their places.

Threading: any thread. `thaw` keeps what it fills in with on the calling thread.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import cloudpickle

_filling: ContextVar[Sequence[Any]] = ContextVar("filling")


def _filled(at: int) -> Any:
    return _filling.get()[at]


class _Freezer(cloudpickle.Pickler):  # type: ignore[misc]
    is_held: Callable[[Any], bool]
    held: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if not self.is_held(obj):
            return super().reducer_override(obj)
        self.held.append(obj)
        return _filled, (len(self.held) - 1,)


def freeze(value: Any, is_held: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """Return the pickle, and the objects that were held back from it."""
    file = io.BytesIO()
    freezer = _Freezer(file)
    freezer.is_held, freezer.held = is_held, []
    freezer.dump(value)
    return file.getvalue(), freezer.held


def thaw(frozen: bytes, held: Sequence[Any]) -> Any:
    token = _filling.set(held)
    try:
        return pickle.loads(frozen)
    finally:
        _filling.reset(token)
