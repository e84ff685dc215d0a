"""Snapshot a large message once, however many connections will carry it."""

from __future__ import annotations

import marshal
import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _frames as frames
from ._buffers import take_buffer
from ._outbox import Unit
from ._slabs import Lease, SlabPool

if TYPE_CHECKING:
    from ._connection import Connection

INLINE_LIMIT = 48 << 10
"""A message up to this size travels inside one frame."""

_CHUNK_SIZE = 2 << 20
_ALIGNMENT = 64

_pools: dict[int, SlabPool] = {}


def slab_pool() -> SlabPool:
    """This process's pool. A forked child gets its own."""
    pid = os.getpid()
    return _pools.get(pid) or _pools.setdefault(pid, SlabPool())


def lay_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return aligned offsets for buffers of these sizes in one block, and the block's size."""
    offsets = []
    end = 0
    for size in sizes:
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        offsets.append(start)
        end = start + size
    return offsets, end


class Parcel:
    """A message's bytes, copied at construction. Send it once on each of `connections`."""

    __slots__ = ("body", "flags", "lease", "readers", "size", "units")

    def __init__(
        self, body: bytes, buffers: Sequence[memoryview] | None, connections: Sequence[Connection]
    ) -> None:
        parts = list(buffers or ())
        self.size = len(body) + sum(map(len, parts))
        self.lease: Lease | None = None
        self.readers: set[Connection] = set()
        self.units: list[Unit] = []
        self.flags = 0
        self.body = body
        if self.size <= INLINE_LIMIT:
            if parts:
                self.flags = frames.BUFFERS_INLINE
                self.body = marshal.dumps((body, parts))
            return
        self.flags = frames.HAS_BUFFERS
        if len(body) > INLINE_LIMIT:
            self.flags |= frames.BODY_IS_BUFFER
            parts.append(memoryview(body))
            self.body = b""
        near = [connection for connection in connections if connection.same_machine]
        if near:
            self.lease = slab_pool().pack(parts, len(near))
        if self.lease is not None:
            self.readers = set(near)
        if self.lease is None or len(near) < len(connections):
            self.units = _chunks(parts)


def _chunks(parts: list[memoryview]) -> list[Unit]:
    sizes = [len(part) for part in parts]
    offsets, total = lay_out(sizes)
    block = take_buffer(total)
    end = 0
    for part, offset in zip(parts, offsets, strict=True):
        # The block is reused, so its padding holds bytes of other messages.
        block[end:offset] = bytes(offset - end)
        end = offset + len(part)
        block[offset:end] = part
    table = struct.pack(f"<{len(sizes)}Q", *sizes)
    units: list[Unit] = [((frames.encode(frames.BUFFERS, body=table),), None)]
    for start in range(0, total, _CHUNK_SIZE):
        chunk = block[start : min(start + _CHUNK_SIZE, total)]
        units.append(((frames.encode(frames.CHUNK, token=len(chunk)), chunk), None))
    return units
