"""Answer requests for this process's regions.

Threading: one daemon thread per stream, which runs no user code, so that transfers go on while
actors are busy. It ends when the other side closes.
"""

from __future__ import annotations

import socket
import threading
import time
from contextlib import ExitStack, suppress

from . import regions
from .paths import installed_paths
from .regions import Exposure, TransferError
from .sockets import PLACE
from .spans import Piece
from .staging import receive_pieces, send_pieces
from .stream import BORROW, DROP, READ, REQUEST, WRITE, PathUnavailable, Stream

# The client reports its own timeout, so ours only frees the thread and the pin.
_GRACE_SECONDS = 5.0


def serve_transfers(sock: socket.socket) -> None:
    """Take over an authenticated socket that a `Peer` in another process opened."""
    threading.Thread(None, _serve, "monarch-transfer", (Stream(sock),), daemon=True).start()


def _serve(stream: Stream) -> None:
    with stream.sock, suppress(OSError, TransferError):  # closing reports it to the other side
        while True:
            stream.deadline = float("inf")
            operation, key, allowed, nbytes = REQUEST.unpack(stream.read(REQUEST.size))
            stream.deadline = time.monotonic() + allowed + _GRACE_SECONDS
            _handle(stream, operation, key, stream.read(nbytes))


def _handle(stream: Stream, operation: int, key: bytes, payload: bytes) -> None:
    with ExitStack() as stack:
        terms = b""
        try:
            if operation == DROP:
                regions.drop(key, stream.deadline - _GRACE_SECONDS)
            else:
                exposure = stack.enter_context(regions.pinned(key))
                if operation == BORROW:
                    terms = _lend(exposure, payload.decode())
                else:
                    pieces = _locate(exposure, payload, operation == WRITE)
        except Exception as error:
            stream.refuse(error)
            return
        stream.answer(terms)
        if operation == READ:
            send_pieces(pieces, stream.send)
        elif operation == WRITE:
            receive_pieces(pieces, stream.receive)
        elif operation == BORROW:
            try:
                stream.expect_answer()
            except OSError:
                regions.quarantine(exposure)
                raise
    if operation in (WRITE, BORROW):
        stream.answer()


def _lend(exposure: Exposure, name: str) -> bytes:
    if name not in installed_paths():
        raise PathUnavailable(f"the owner does not have the path {name}")
    return installed_paths()[name].lend(exposure)


def _locate(exposure: Exposure, places: bytes, writing: bool) -> list[Piece]:
    if writing and not exposure.writable:
        raise TransferError("The remote buffer is read-only, so it cannot be written.")
    spans, pieces = exposure.spans, []
    for segment, offset, nbytes in PLACE.iter_unpack(places):
        if segment >= len(spans) or offset + nbytes > spans[segment].nbytes:
            raise TransferError(f"{nbytes} bytes at offset {offset} are outside the remote buffer.")
        span = spans[segment]
        pieces.append((segment, offset, span.address + offset, nbytes, span.device))
    return pieces
