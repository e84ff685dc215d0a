"""Expose memory to other processes, and keep it alive until the last transfer has left it.

A transfer that goes through a socket *pins* the region here. One that reads this process's
memory directly does not involve us at all: it takes a shared lock on the region's byte of a lock
file and then checks the region's *guard*. `drop` does the reverse, so one of them always sees the
other, and the kernel frees a dead reader's lock.

Threading: any thread.
"""

from __future__ import annotations

import atexit
import ctypes
import fcntl
import functools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import anchors, cuda
from .polling import poll
from .spans import HOST, Span

KEY_BYTES = 16
GUARD_BYTES = KEY_BYTES + 1  # the key, then whether new transfers may start
_FLOCK = struct.Struct("hhqqi4x")


class TransferError(RuntimeError):
    """A one-sided transfer failed. Its destination may hold part of the data."""


def dropped_error() -> TransferError:
    return TransferError(
        "The remote buffer has been dropped, or its owner has restarted. Ask the owner for a new "
        "handle."
    )


class Region(NamedTuple):
    """A picklable description of exposed memory. Whoever has it can read and write that memory."""

    key: bytes
    machine: str
    pid: int
    guard: int
    lock_fd: int
    addresses: tuple[int, ...]
    lengths: tuple[int, ...]
    writable: bool
    on_gpu: bool

    def is_local(self) -> bool:
        """Return whether this process is the owner."""
        return self.pid == os.getpid() and self.machine == this_machine()


@functools.cache
def this_machine() -> str:
    """Name the set of processes that see the same pids and count as one host."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            spaces = (os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "net"))
            return " ".join((file.read().strip(), *spaces))
    except OSError:
        return socket.gethostname()


def lock_request(kind: int, key: bytes) -> bytes:
    """Return the `struct flock` for a region's byte of its owner's lock file."""
    return _FLOCK.pack(kind, os.SEEK_SET, int.from_bytes(key[:7]), 1, 0)


class Exposure:
    """The owner's record of a region."""

    def __init__(self, key: bytes, spans: Sequence[Span], guard: ctypes.Array[Any]) -> None:
        self.key = key
        self.spans = tuple(spans)
        self.writable = all(span.writable for span in spans)
        self.streams = cuda.current_streams(span.device for span in spans)
        self.cleanups: dict[str, Callable[[], None]] = {}
        """For a path's registration of this memory, by the path's name: how to undo it."""
        self.terms: dict[str, bytes] = {}
        """For a path that lends the same bytes to every transfer, by the path's name."""
        self._guard = guard
        self._pins = 0
        self._dropped = False


_lock = threading.Lock()  # guards the tables below and each exposure's pins
_dropping = threading.RLock()  # so that a second drop cannot return before the memory is released
_exposed: dict[bytes, Exposure] = {}
_spare_guards: list[ctypes.Array[Any]] = []  # never freed, so a stale handle reads a real guard
_quarantined: dict[bytes, Exposure] = {}
_lock_fd = -1


def expose(spans: Sequence[Span]) -> Region:
    """Open `spans` to transfers, without copying them, until `drop`."""
    global _lock_fd
    key = os.urandom(KEY_BYTES)
    with _lock:
        if _lock_fd < 0:
            _lock_fd = os.memfd_create("monarch-region-locks", os.MFD_CLOEXEC)
        guard = _spare_guards.pop() if _spare_guards else ctypes.create_string_buffer(GUARD_BYTES)
        for span in spans:
            anchors.anchor(span)
        guard.raw = key + b"\1"
        exposure = _exposed[key] = Exposure(key, spans, guard)
    return Region(
        key,
        this_machine(),
        os.getpid(),
        ctypes.addressof(guard),
        _lock_fd,
        tuple(span.address for span in spans),
        tuple(span.nbytes for span in spans),
        exposure.writable,
        any(span.device != HOST for span in spans),
    )


@contextmanager
def pinned(key: bytes) -> Iterator[Exposure]:
    """Keep a region's memory alive for one transfer, after the GPU work queued on it so far."""
    with _lock:
        exposure = _exposed.get(key)
        if exposure is None or exposure._dropped:
            raise dropped_error()
        exposure._pins += 1
    try:
        if any(map(anchors.has_moved, exposure.spans)):
            raise TransferError(
                "The remote tensor was resized after it was exposed, so its old memory is gone. "
                "Ask the owner for a new handle."
            )
        cuda.wait_for(cuda.fences(exposure.streams))
        yield exposure
    finally:
        with _lock:
            exposure._pins -= 1


def quarantine(exposure: Exposure) -> None:
    """Keep memory for good, because a transfer that we lost track of may still write to it."""
    _quarantined[exposure.key] = exposure


def try_drop(key: bytes) -> bool:
    """Refuse new transfers. Release the memory and return True, unless one is under way."""
    with _dropping:
        return _try_drop(key)


def _try_drop(key: bytes) -> bool:
    with _lock:
        exposure = _exposed.get(key)
        if exposure is None:
            return True
        exposure._dropped = True
        exposure._guard[KEY_BYTES] = 0
        holder = fcntl.fcntl(_lock_fd, fcntl.F_OFD_GETLK, lock_request(fcntl.F_WRLCK, key))
        if exposure._pins or _FLOCK.unpack(holder)[0] != fcntl.F_UNLCK:
            return False
        del _exposed[key]
        _spare_guards.append(exposure._guard)
        if key in _quarantined:
            return True
        for span in exposure.spans:
            anchors.release(span)
    for cleanup in exposure.cleanups.values():
        cleanup()
    exposure.spans = ()  # a serving thread may still refer to the record
    return True


def drop(key: bytes, deadline: float) -> None:
    """Refuse new transfers, wait for those under way, and release the memory."""
    poll(
        functools.partial(try_drop, key),
        deadline,
        "A transfer is still using the buffer, so its memory was kept. No new transfer can start; "
        "call drop() again to release it.",
    )


@atexit.register
def _revoke_all() -> None:
    """The interpreter is about to free everything, so make transfers under way fail."""
    for exposure in list(_exposed.values()):
        exposure._guard.raw = bytes(GUARD_BYTES)


def _forget_parent() -> None:
    global _lock, _dropping, _lock_fd
    _lock, _dropping = threading.Lock(), threading.RLock()
    _quarantined.update(_exposed)  # freeing a parent's GPU memory here could crash
    for exposure in _exposed.values():
        for span in exposure.spans:
            anchors.release(span)
    _exposed.clear()
    if _lock_fd >= 0:
        os.close(_lock_fd)
        _lock_fd = -1
    this_machine.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
