"""Carry large payloads between processes of one host in reused shared memory.

The sender copies a message's buffers into a slab (a memfd) and passes its descriptor. A sole
reader maps the slab in place and keeps the mapping warm; each reader of a cast maps it
copy-on-write. The slab is reused when every reader has let go.

Threading: `SlabPool` may be used from any thread. Its `release` and a reader's `on_release` run
in finalisers, which can interrupt code that holds the pool's lock, so they never wait for it.
`SlabReader.open` is called by one thread at a time.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence

from ._memory import copy_into, libc, size_class, view_at

_HEADER = struct.Struct("<QQQ?")  # lease, slab, slab size, shared by several readers; then lengths
_ALIGN = 64
_MAX_SLABS = 128  # each holds a file descriptor
_MAX_IDLE_BYTES = 1 << 30
_MAX_WARM_MAPPINGS = 64
_MADV_POPULATE_WRITE = 23

_mmap = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long),
    use_errno=True,
)(("mmap", libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(("munmap", libc))
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", libc)
)


class _Mapping:
    """A mapped file. Unlike `mmap.mmap` it keeps no descriptor open."""

    __slots__ = ("address", "size")

    def __init__(self, fd: int, size: int, flags: int) -> None:
        self.size = size
        self.address: int = -1
        self.address = _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if self.address == -1:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size:,} bytes of shared memory: {os.strerror(code)}")

    def __del__(self, unmap: Callable[[int, int], int] = _munmap) -> None:
        if self.address != -1:
            unmap(self.address, self.size)


class _Slab:
    __slots__ = ("fd", "id", "size", "view")

    def __init__(self, slab_id: int, size: int, needed: int) -> None:
        self.id = slab_id
        self.size = size
        self.fd = os.memfd_create("monarch-slab", os.MFD_CLOEXEC)
        try:
            os.ftruncate(self.fd, size)
            mapping = _Mapping(self.fd, size, mmap.MAP_SHARED)
        except BaseException:
            os.close(self.fd)
            raise
        # One call is cheaper than a fault per page. Old kernels refuse it, which is harmless.
        _madvise(mapping.address, needed, _MADV_POPULATE_WRITE)
        self.view = view_at(mapping.address, size, mapping)


class Lease:
    """One message's use of a slab. `fd` belongs to the pool and is valid until the last release."""

    __slots__ = ("_readers", "_reusable", "_slab", "descriptor", "fd", "id")

    def __init__(self, lease_id: int, slab: _Slab, lengths: list[int], readers: int) -> None:
        self.id = lease_id
        self.fd = slab.fd
        self.descriptor = _HEADER.pack(lease_id, slab.id, slab.size, readers > 1) + struct.pack(
            f"<{len(lengths)}Q", *lengths
        )
        self._slab = slab
        self._readers = readers
        self._reusable = True


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Return where each buffer starts, and last the total."""
    offsets = [0]
    for length in lengths:
        offsets.append(offsets[-1] + (length + _ALIGN - 1) // _ALIGN * _ALIGN)
    return offsets


class SlabPool:
    """The slabs that one process sends through. By default they fill at most a quarter of RAM."""

    def __init__(self, max_bytes: int | None = None) -> None:
        if max_bytes is None:
            max_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4
        self._max_bytes = max_bytes
        self._ids = itertools.count(1)
        self._lock = threading.Lock()  # guards all below but _released
        self._closed = not hasattr(os, "memfd_create")
        self._idle: list[_Slab] = []  # most recently used last
        self._idle_bytes = 0
        self._leases: dict[int, Lease] = {}
        self._slab_count = 0
        self._slab_bytes = 0
        self._released: deque[tuple[int, bool]] = deque()

    def pack(self, buffers: Sequence[memoryview], readers: int) -> Lease | None:
        """Copy flat byte views into a slab. None means there is no room: use the socket."""
        lengths = [len(buffer) for buffer in buffers]
        offsets = _offsets(lengths)
        with self._lock:
            self._settle()
            slab = self._take(offsets[-1])
            if slab is None:
                return None
            lease = Lease(next(self._ids), slab, lengths, readers)
            self._leases[lease.id] = lease
            view = slab.view
        try:
            for buffer, offset in zip(buffers, offsets, strict=False):
                copy_into(view[offset : offset + len(buffer)], buffer)
        except BaseException:
            lease._readers = 1
            self.release(lease.id)
            raise
        return lease

    def release(self, lease_id: int, reusable: bool = True) -> None:
        """Record that one reader is done. Pass `reusable=False` if it may still see the memory."""
        self._released.append((lease_id, reusable))
        while self._released and self._lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._lock.release()

    @property
    def is_small(self) -> bool:
        """Whether every slab would be kept if it fell idle."""
        return self._slab_bytes <= _MAX_IDLE_BYTES

    def release_lazily(self, lease_id: int) -> None:
        """Like `release`, but safe to interrupt: the next `pack` does the accounts."""
        self._released.append((lease_id, True))

    def close(self) -> None:
        """Close every slab. What readers have mapped stays valid."""
        with self._lock:
            self._closed = True
            # No truncating: in a forked child these slabs are still the parent's.
            for slab in (*self._idle, *(lease._slab for lease in self._leases.values())):
                os.close(slab.fd)
            self._idle.clear()
            self._leases.clear()

    def _take(self, needed: int) -> _Slab | None:
        size = size_class(needed)
        if self._closed or size > self._max_bytes:
            return None
        idle = self._idle
        for index in range(len(idle) - 1, -1, -1):
            if idle[index].size == size:
                self._idle_bytes -= size
                return idle.pop(index)
        while self._slab_count >= _MAX_SLABS or self._slab_bytes + size > self._max_bytes:
            if not idle:
                return None
            self._evict()
        try:
            slab = _Slab(next(self._ids), size, needed)
        except OSError:
            return None
        self._slab_count += 1
        self._slab_bytes += size
        return slab

    def _settle(self) -> None:
        while self._released:
            lease_id, reusable = self._released.popleft()
            lease = self._leases.get(lease_id)
            if lease is None:
                continue
            lease._reusable &= reusable
            lease._readers -= 1
            if lease._readers > 0:
                continue
            del self._leases[lease_id]
            if not lease._reusable:
                self._forget(lease._slab)
                continue
            self._idle.append(lease._slab)
            self._idle_bytes += lease._slab.size
            while self._idle_bytes > _MAX_IDLE_BYTES:
                self._evict()

    def _evict(self) -> None:
        slab = self._idle.pop(0)
        self._idle_bytes -= slab.size
        os.ftruncate(slab.fd, 0)  # readers' warm mappings would otherwise keep the pages
        self._forget(slab)

    def _forget(self, slab: _Slab) -> None:
        os.close(slab.fd)
        self._slab_count -= 1
        self._slab_bytes -= slab.size


class _Forks:
    """Counts forks on both sides of each, so that a hold which overlaps one can tell."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


os.register_at_fork(before=_Forks.note, after_in_parent=_Forks.note)


class _Hold:
    """Lives as long as any buffer of one message."""

    __slots__ = ("forks", "lease_id", "mapping", "on_release", "pid", "slab_id", "warm")

    def __init__(
        self,
        lease_id: int,
        slab_id: int,
        mapping: _Mapping,
        warm: dict[int, _Mapping],
        on_release: Callable[[int, bool], None],
    ) -> None:
        self.lease_id = lease_id
        self.slab_id = slab_id
        self.mapping = mapping
        self.warm = warm
        self.on_release = on_release
        self.forks = _Forks.count
        self.pid = os.getpid()

    def __del__(self, forks: type[_Forks] = _Forks, getpid: Callable[[], int] = os.getpid) -> None:
        if self.forks == forks.count:
            self.on_release(self.lease_id, True)
        elif self.pid == getpid():
            # A forked child may still be reading these pages.
            self.warm.pop(self.slab_id, None)
            self.on_release(self.lease_id, False)


class SlabReader:
    """Maps the slabs that arrive on one connection."""

    def __init__(self) -> None:
        self._warm: dict[int, _Mapping] = {}

    def open(
        self, descriptor: bytes | memoryview, fd: int, on_release: Callable[[int, bool], None]
    ) -> list[memoryview]:
        """Return a message's buffers, writable, and close `fd`.

        `on_release(lease_id, reusable)` is called when the last reference to them is gone.
        """
        try:
            lease_id, slab_id, size, shared = _HEADER.unpack_from(descriptor)
            count = (len(descriptor) - _HEADER.size) // 8
            lengths = struct.unpack_from(f"<{count}Q", descriptor, _HEADER.size)
            offsets = _offsets(lengths)
            mapping = None if shared else self._warm.pop(slab_id, None)
            if offsets[-1] > (mapping.size if mapping else min(size, os.fstat(fd).st_size)):
                raise ValueError("a shared-memory message describes more bytes than its slab has")
            if mapping is None:
                mapping = _Mapping(fd, size, mmap.MAP_PRIVATE if shared else mmap.MAP_SHARED)
        finally:
            os.close(fd)
        if not shared:
            self._warm[slab_id] = mapping
            if len(self._warm) > _MAX_WARM_MAPPINGS:
                self._warm.pop(next(iter(self._warm.copy())), None)
        hold = _Hold(lease_id, slab_id, mapping, self._warm, on_release)
        whole = view_at(mapping.address, offsets[-1], hold)
        return [whole[at : at + length] for at, length in zip(offsets, lengths, strict=False)]

    def close(self) -> None:
        """Drop the warm mappings. Buffers still in use stay valid."""
        self._warm.clear()
