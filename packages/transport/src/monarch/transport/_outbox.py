"""Write frames to a socket without ever blocking or tearing one.

Threading: any thread may post. It writes at once if it can, and otherwise
leaves the bytes for the thread that holds the poller's reader role.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from itertools import starmap
from threading import RLock
from typing import TypeAlias

from ._poller import Poller

Unit: TypeAlias = tuple[tuple[bytes | memoryview, ...], int | None]
"""Bytes that nothing may come between, and a descriptor (owned) that goes with them."""

_MOST_PIECES = 512
_MOST_BYTES = 256 << 10
_WRITES_PER_TURN = 8


def _rights(fd: int | None) -> list[tuple[int, int, bytes]]:
    return [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))]


class Outbox:
    """The sending half of a connection. It queues until `attach` gives it a socket."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        # Re-entrant, because a finaliser or a signal handler may send while its thread does.
        self._lock = RLock()
        self._socket: socket.socket | None = None
        self._send: Callable[[bytes], int] = len
        self._clear = False
        self._closed = False
        self._writing: list[bytes | memoryview] = []
        self._writing_fd: int | None = None
        self._queue: deque[Unit] = deque()
        self._passing: deque[Unit] = deque()
        self._has_bulk = False

    @property
    def flushed(self) -> bool:
        """Whether nothing is waiting to be written."""
        return self._clear or self._closed

    def attach(self, sock: socket.socket) -> None:
        with self._lock:
            self._socket = sock
            self._send = sock.send
            self._ask_to_drain()

    def post(self, frame: bytes, may_pass: bool = False) -> None:
        """Send one frame. With `may_pass`, it need not wait for bulk data posted earlier."""
        sent: list[int] = []
        with self._lock:
            write = map(self._send, (frame,))
            if not self._clear:
                if not self._closed:
                    lane = self._passing if may_pass and self._has_bulk else self._queue
                    lane.append(((frame,), None))
                return
            try:
                # One C call writes and records it, so no signal can come between.
                sent.extend(write)
            except OSError:
                pass  # A full socket is drained later; a broken one is the reader's to report.
            finally:
                if not sent or sent[0] != len(frame):
                    self._writing.append(frame[sum(sent) :])
                    self._ask_to_drain()

    def post_with_fd(self, frames: bytes, fd: int) -> None:
        """Send `frames` with a copy of `fd`, which stays the caller's."""
        with self._lock:
            if self._closed:
                return
            if not self._clear or self._socket is None:
                self._queue.append(((frames,), os.dup(fd)))
                return
            sent: list[int] = []
            try:
                sent.extend(starmap(self._socket.sendmsg, (((frames,), _rights(fd)),)))
            except OSError:
                pass  # As in `post`.
            finally:
                if not sent or sent[0] != len(frames):
                    self._writing_fd = None if sent else os.dup(fd)
                    self._writing.append(frames[sum(sent) :])
                    self._ask_to_drain()

    def post_bulk(self, units: list[Unit]) -> None:
        """Queue a long message. Frames that may pass go between its units."""
        with self._lock:
            if self._closed:
                return
            try:
                self._has_bulk = True
                self._queue.extend(units)
            finally:
                if self._clear:
                    self._ask_to_drain()

    def drain(self) -> None:
        """Write what the socket takes. Runs under the reader role."""
        with self._lock:
            sock = self._socket
            if sock is None or self._closed:
                return
            for _ in range(_WRITES_PER_TURN):
                if not self._writing and not self._refill():
                    self._has_bulk = False
                    self._clear = True
                    self._poller.modify(sock.fileno(), select.EPOLLIN)
                    return
                try:
                    sent = sock.sendmsg(self._writing, _rights(self._writing_fd))
                except BlockingIOError:
                    return
                except (BrokenPipeError, ConnectionResetError):
                    # What the peer wrote before it went is still to be read.
                    self._discard()
                    self._poller.modify(sock.fileno(), select.EPOLLIN)
                    return
                self._advance(sent)

    def close(self) -> None:
        with self._lock:
            self._discard()

    def abandon(self) -> None:
        """Close in a forked child, where the lock may be held by a thread that is gone."""
        self._lock = RLock()
        self._discard()

    def _ask_to_drain(self) -> None:
        self._clear = False
        if self._socket is not None and not self._closed:
            self._poller.modify(self._socket.fileno(), select.EPOLLIN | select.EPOLLOUT)
            self._poller.kick()

    def _refill(self) -> bool:
        lane = self._passing or self._queue
        size = 0
        while lane and size < _MOST_BYTES and len(self._writing) < _MOST_PIECES:
            pieces, fd = lane[0]
            if fd is not None:
                if self._writing:
                    break
                self._writing_fd = fd
            lane.popleft()
            self._writing.extend(pieces)
            size += sum(map(len, pieces))
        return bool(self._writing)

    def _advance(self, sent: int) -> None:
        if self._writing_fd is not None:
            os.close(self._writing_fd)
            self._writing_fd = None
        done = 0
        for piece in self._writing:
            if sent < len(piece):
                self._writing[done] = memoryview(piece)[sent:]
                break
            sent -= len(piece)
            done += 1
        del self._writing[:done]

    def _discard(self) -> None:
        self._closed = True
        self._clear = False
        for fd in (self._writing_fd, *(fd for _, fd in self._queue)):
            if fd is not None:
                os.close(fd)
        self._writing_fd = None
        self._writing.clear()
        self._queue.clear()
        self._passing.clear()
