"""Blocking, authenticated sockets to the owners of regions, and what is said on them.

A request is a header and a payload; an answer is a status and a payload. Data follows raw.

Threading: a `Stream` has one user at a time. A `Peer` lends them to any thread.
"""

from __future__ import annotations

import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .regions import TransferError

READ, WRITE, BORROW, DROP = range(4)
REQUEST = struct.Struct("<B16sdQ")  # operation, region key, seconds allowed, payload length
_ANSWER = struct.Struct("<BQ")  # status, payload length
_LONGEST_WAIT = 86400.0


class PathUnavailable(TransferError):
    """Raised by a path, before any byte has moved, to pass a transfer on to the next path."""


_ERRORS: tuple[type[Exception], ...] = (TransferError, TimeoutError, PathUnavailable)
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    # A child's copy would hide this process's death from its peers.
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class Stream:
    def __init__(self, sock: socket.socket) -> None:
        # Kernel timeouts, unlike Python's, let one call move many megabytes without the GIL.
        sock.settimeout(None)
        self.sock = sock
        self.deadline = float("inf")
        _open_sockets.add(sock)

    def send(self, views: list[memoryview]) -> None:
        self._move(
            views, socket.SO_SNDTIMEO, lambda: self.sock.sendmsg(views, (), socket.MSG_NOSIGNAL)
        )

    def receive(self, views: list[memoryview]) -> None:
        self._move(
            views,
            socket.SO_RCVTIMEO,
            lambda: self.sock.recvmsg_into(views, 0, socket.MSG_WAITALL)[0],
        )

    def _move(self, views: list[memoryview], timeout_option: int, call: Callable[[], int]) -> None:
        while views:
            remaining = min(self.deadline - time.monotonic(), _LONGEST_WAIT)
            if remaining <= 0:
                raise TimeoutError
            limit = struct.pack("ll", *divmod(int(remaining * 1e6) + 1, 10**6))
            self.sock.setsockopt(socket.SOL_SOCKET, timeout_option, limit)
            try:
                moved = call()
            except BlockingIOError:
                continue
            if not moved:
                raise ConnectionResetError("the connection was closed")
            done = 0
            while done < len(views) and moved >= len(views[done]):
                moved -= len(views[done])
                done += 1
            del views[:done]
            if moved:
                views[0] = views[0][moved:]

    def read(self, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        if nbytes:
            self.receive([memoryview(data)])
        return bytes(data)

    def ask(self, operation: int, key: bytes, payload: bytes = b"") -> bytes:
        allowed = self.deadline - time.monotonic()
        self.send([memoryview(REQUEST.pack(operation, key, allowed, len(payload)) + payload)])
        return self.expect_answer()

    def answer(self, payload: bytes = b"") -> None:
        self.send([memoryview(_ANSWER.pack(0, len(payload)) + payload)])

    def refuse(self, error: Exception) -> None:
        status = _ERRORS.index(type(error)) if type(error) in _ERRORS else 0
        text = str(error) if type(error) in _ERRORS else f"The buffer's owner failed: {error!r}"
        payload = text.encode(errors="replace")
        self.send([memoryview(_ANSWER.pack(status + 1, len(payload)) + payload)])

    def expect_answer(self) -> bytes:
        status, nbytes = _ANSWER.unpack(self.read(_ANSWER.size))
        payload = self.read(nbytes)
        if status:
            raise _ERRORS[status - 1](payload.decode())
        return payload

    def is_quiet(self) -> bool:
        """Return whether the other side has neither spoken nor closed."""
        try:
            self.sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class Peer:
    """The streams to one owning process.

    `connect(timeout)` returns a new, authenticated socket whose other end is given to
    `serve_transfers` in that process. Up to `max_idle` streams are kept for later transfers.
    """

    def __init__(self, connect: Callable[[float], socket.socket], max_idle: int = 4) -> None:
        self._connect = connect
        self._max_idle = max_idle
        self._lock = threading.Lock()  # so that `close` never shuts down a reused descriptor
        self._idle: list[Stream] = []
        self._busy: set[Stream] = set()
        self._cause = ""

    @contextmanager
    def stream(self, deadline: float) -> Iterator[Stream]:
        """Lend a stream. After an error its state is unknown, so it is closed."""
        stream = self._take_idle() or Stream(self._connect(deadline - time.monotonic()))
        stream.deadline = deadline
        with self._lock:
            self._busy.add(stream)
        reusable = False
        try:
            yield stream
            reusable = True
        except TimeoutError:
            raise
        except OSError as error:
            raise TransferError(
                f"Lost the connection to the buffer's owner: {self._cause or error}"
            ) from None
        finally:
            with self._lock:
                self._busy.remove(stream)
                if reusable and not self._cause and len(self._idle) < self._max_idle:
                    self._idle.append(stream)
                else:
                    stream.sock.close()

    def _take_idle(self) -> Stream | None:
        with self._lock:
            while self._idle:
                stream = self._idle.pop()
                if stream.is_quiet():
                    return stream
                stream.sock.close()
        return None

    def close(self, cause: str = "this process closed it") -> None:
        """Close the idle streams and fail the transfers that are using the others."""
        with self._lock:
            self._cause = cause
            while self._idle:
                self._idle.pop().sock.close()
            for stream in self._busy:
                with suppress(OSError):
                    stream.sock.shutdown(socket.SHUT_RDWR)
