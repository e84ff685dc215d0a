"""What travels through a tree.

A *stream* is everything that one process casts to one proc mesh. Its casts are numbered, and all
follow one tree, pruned to the hosts that each is for, so they stay in order by themselves.

Threading: everything here is immutable.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

View: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The offset, sizes and strides of a slice of root ranks."""

Seat: TypeAlias = tuple[int, str]
"""A host's position in a proc mesh, and its name."""

Answer: TypeAlias = tuple[int, int, int, bytes, tuple[bytes, ...]]
"""A rank of the view, how many ranks from it on gave this reply, and its flags, body, buffers."""

# What a cast wants from its receivers.
NO_ANSWER, MERGED_ANSWERS, PROMPT_ANSWERS = range(3)

# Flags of an answer, below those of replies.
GONE = 1
"""The rank's process ended without answering."""
ASIDE = 2
"""The reply, if any, does not come through the tree."""


class Cast(NamedTuple):
    stream: str
    number: int
    view: View
    skipped: frozenset[int]
    """Root ranks that the sender reaches directly instead."""
    marked: frozenset[int]
    """Root ranks that must first read their direct link up to this cast's mark."""
    wants: int
    kind: int
    flags: int
    token: int
    route: bytes
    body: bytes
    buffers: tuple[bytes, ...]


class Plan(NamedTuple):
    """Makes the first of `seats` the relay for the others. A later `epoch` replaces it."""

    stream: str
    sender: tuple[tuple[str, str], int]
    uid: str
    per_host: int
    fanout: int
    seats: list[Seat]
    epoch: int = 0
    under_root: bool = True
    unfinished: frozenset[int] = frozenset()
    """The casts that will be sent again."""


def merged(answers: Iterable[Answer]) -> list[Answer]:
    """Join equal answers of neighbouring ranks."""
    runs: list[Answer] = []
    for answer in sorted(answers):
        last = runs[-1] if runs else None
        if last is not None and last[0] + last[1] == answer[0] and last[2:] == answer[2:]:
            runs[-1] = (last[0], last[1] + answer[1], *last[2:])
        else:
            runs.append(answer)
    return runs
