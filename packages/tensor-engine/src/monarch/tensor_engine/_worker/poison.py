"""Mark the data that a failure has spoiled.

A failure is known everywhere by one integer, its *key*, so ranks can pass it on in a collective;
the least key is the earliest failure. Its traceback goes once, straight to the controller.
The mark sits on the storage, so views and borrowed aliases see it without any bookkeeping.

Threading: any thread. A storage is marked only by the stream that may write to it.
"""

from __future__ import annotations

import contextlib
import threading
import traceback
import weakref
from typing import Any

import cloudpickle
import torch

from monarch.tensor_engine._errors import Failure

_RANK_BITS = 22

#: The key of no failure. It is greater than every other, so `min` combines keys.
CLEAN = 2**63 - 1

#: The marks that still exist. While it is empty, streams skip every check.
live: set[weakref.ref[_Mark]] = set()


def failure_key(position: int, rank: int) -> int:
    return (position + 1) << _RANK_BITS | rank


def loss_key(rank: int) -> int:
    """Return the key that stands for the death of a rank. It comes before every failure."""
    return rank


def is_loss(key: int) -> bool:
    return key >> _RANK_BITS == 0


def rank_of(key: int) -> int:
    return key & ((1 << _RANK_BITS) - 1)


class Poisoned(Exception):
    """A command cannot run because of a failure that has been reported already."""

    def __init__(self, key: int) -> None:
        super().__init__(f"an earlier failure on rank {rank_of(key)}")
        self.key = key


class _Mark:
    def __init__(self, key: int) -> None:
        self.key = key
        live.add(weakref.ref(self, live.discard))


class Missing:
    """Stands in for the storage of a tensor that was never computed."""

    def __init__(self, key: int) -> None:
        spoil(self, key)


class Cell:
    """Holds an object that is not a tensor. One stream fills it and any stream may read it."""

    def __init__(self) -> None:
        self.value: Any = None
        self.ready = threading.Event()

    def fill(self, value: Any) -> None:
        self.value = value
        self.ready.set()


def holder(value: Any) -> Any:
    """Return what a value shares with its aliases."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.untyped_storage()
    return value


def key_of(value: Any) -> int:
    mark: _Mark | None = getattr(holder(value), "_monarch_poison", None)
    return CLEAN if mark is None else mark.key


def spoil(value: Any, key: int) -> None:
    if key < key_of(value):
        holder(value)._monarch_poison = _Mark(key)


def describe(error: BaseException, position: int, rank: int, site: int, name: str) -> Failure:
    """Turn an exception into plain data for the controller."""
    summary = traceback.TracebackException.from_exception(error)
    frames = tuple((f.filename, f.lineno or 0, f.name, f.line or "") for f in summary.stack)
    message = "".join(summary.format_exception_only()).rstrip()
    if summary.__cause__ is not None:
        message += "\nIt was caused by:\n" + "".join(summary.__cause__.format()).rstrip()
    pickled = b""
    with contextlib.suppress(Exception):  # the text says it all
        pickled = cloudpickle.dumps(error)
    return Failure(position, rank, site, name, message, frames, pickled)
