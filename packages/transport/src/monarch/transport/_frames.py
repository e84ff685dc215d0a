"""The wire format, with no I/O: a fixed header, a route and a body.

The route says where a message goes and is read by the runtime. The body is
opaque until it reaches the code that it is for. `token`, `rank` and `slot`
sit in the header because they differ between the receivers of one cast,
whose route and body are built once.
"""

from __future__ import annotations

import struct
from typing import TypeAlias

VERSION = 1
HEADER = struct.Struct("<BBHIIQII")
HEADER_SIZE = HEADER.size
MAX_PART = 64 << 20
"""The longest route or body of one frame. Longer bodies travel as buffers."""

# Kinds that the transport handles itself.
SLAB, RELEASE, BUFFERS, CHUNK, CONTROL = range(1, 6)
REPLY = 8
"""A kind that may be delivered twice, which lets the main thread read it safely."""
FIRST_FREE_KIND = 9

HAS_FD = 1
HAS_BUFFERS = 2
BODY_IS_BUFFER = 4
BUFFERS_INLINE = 8
TRANSPORT_FLAGS = 0xFF
FIRST_FREE_FLAG = 0x100

Frame: TypeAlias = tuple[int, int, int, int, int, bytes, bytes]
"""kind, flags, token, rank, slot, route, body."""

_pack = HEADER.pack
_unpack = HEADER.unpack_from


class ProtocolError(ConnectionError):
    """The peer sent bytes that are not frames of this version."""


def encode(
    kind: int,
    flags: int = 0,
    token: int = 0,
    rank: int = 0,
    slot: int = 0,
    route: bytes = b"",
    body: bytes = b"",
) -> bytes:
    """Return one frame as bytes."""
    return _pack(VERSION, kind, flags, len(route), len(body), token, rank, slot) + route + body


def decode(data: bytes) -> tuple[list[Frame], int]:
    """Return the whole frames at the start of `data`, and how many bytes they take.

    Stops after a CHUNK frame, because `token` raw bytes follow one.
    """
    frames: list[Frame] = []
    start = 0
    length = len(data)
    while length - start >= HEADER_SIZE:
        version, kind, flags, route_size, body_size, token, rank, slot = _unpack(data, start)
        if version != VERSION:
            raise ProtocolError(f"expected a frame of version {VERSION}, but got byte {version}")
        route_start = start + HEADER_SIZE
        body_start = route_start + route_size
        end = body_start + body_size
        if end > length:
            if route_size > MAX_PART or body_size > MAX_PART:
                raise ProtocolError(f"a frame claims {route_size + body_size} bytes")
            break
        frames.append(
            (kind, flags, token, rank, slot, data[route_start:body_start], data[body_start:end])
        )
        if end == length or kind == CHUNK:
            return frames, end
        start = end
    return frames, start
