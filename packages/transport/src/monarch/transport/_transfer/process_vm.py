"""Copy straight between two processes of one host, without the owner running at all.

Threading: any thread. The system call releases the GIL.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
from array import array
from functools import partial
from typing import Any

from .._memory import libc
from .job import Transfer, cores
from .regions import (
    GUARD_BYTES,
    KEY_BYTES,
    Region,
    TransferError,
    dropped_error,
    lock_request,
    this_machine,
)
from .spans import IOV_MAX, Piece, divide
from .stream import PathUnavailable

_CALL_BYTES = 32 << 20  # the deadline and the owner are checked between calls
_FORBIDDEN = (errno.EPERM, errno.EACCES, errno.ENOSYS)  # Yama, another user, or seccomp

_PROTOTYPE = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t,
    *(ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong),
    ctypes.c_ulong,
    use_errno=True,
)
_readv = _PROTOTYPE(("process_vm_readv", libc))
_writev = _PROTOTYPE(("process_vm_writev", libc))


def _call(function: Any, pid: int, local: list[int], remote: list[int]) -> None:
    """Copy between two flat lists of address and length."""
    here, there, count = array("L", local), array("L", remote), len(local) // 2
    moved = function(pid, here.buffer_info()[0], count, there.buffer_info()[0], count, 0)
    if moved != sum(local[1::2]):
        code = ctypes.get_errno() if moved < 0 else errno.EFAULT
        raise OSError(code, os.strerror(code))


def _read_guard(region: Region) -> bytes:
    guard = array("B", bytes(GUARD_BYTES))
    _call(_readv, region.pid, [guard.buffer_info()[0], GUARD_BYTES], [region.guard, GUARD_BYTES])
    return guard.tobytes()


class ProcessVm:
    priority = 40

    def __init__(self) -> None:
        self._forbidden: set[int] = set()

    def suits(self, transfer: Transfer) -> bool:
        region = transfer.region
        return (
            region.machine == this_machine()
            and not (region.on_gpu or transfer.on_gpu)
            and region.pid not in self._forbidden
        )

    def run(self, transfer: Transfer) -> str:
        region = transfer.region
        try:
            lock = self._open_lock(region)
            try:
                fcntl.fcntl(lock, fcntl.F_OFD_SETLK, lock_request(fcntl.F_RDLCK, region.key))
                if _read_guard(region) != region.key + b"\1":
                    raise dropped_error()
                transfer.in_parallel(partial(self._copy, transfer), min(cores(), 4))
            finally:
                try:  # closing is not enough if another thread has forked meanwhile
                    fcntl.fcntl(lock, fcntl.F_OFD_SETLK, lock_request(fcntl.F_UNLCK, region.key))
                finally:
                    os.close(lock)
        except TimeoutError:
            raise
        except OSError as error:
            if error.errno in _FORBIDDEN:
                self._forbidden.add(region.pid)
                raise PathUnavailable(error.strerror) from None
            raise TransferError(_explain(region, error)) from None
        return "process_vm"

    def _open_lock(self, region: Region) -> int:
        # First make sure that the pid is still the owner's, or we would open a stranger's file.
        if _read_guard(region)[:KEY_BYTES] != region.key:
            raise dropped_error()
        try:
            return os.open(f"/proc/{region.pid}/fd/{region.lock_fd}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError as error:  # it has just died, or this /proc is not ours
            raise PathUnavailable(error.strerror) from None

    def _copy(self, transfer: Transfer, pieces: list[Piece]) -> None:
        region = transfer.region
        for batch in divide(pieces, _CALL_BYTES, IOV_MAX):
            transfer.check_deadline()
            local: list[int] = []
            remote: list[int] = []
            for segment, offset, address, nbytes, _ in batch:
                local += address, nbytes
                remote += region.addresses[segment] + offset, nbytes
            _call(_writev if transfer.writing else _readv, region.pid, local, remote)
            if _read_guard(region)[:KEY_BYTES] != region.key:
                raise ProcessLookupError(errno.ESRCH, "it is exiting")


def _explain(region: Region, error: OSError) -> str:
    if error.errno == errno.ESRCH:
        return f"The buffer's owner (pid {region.pid}) has ended."
    if error.errno == errno.EFAULT:
        return (
            f"The buffer's owner (pid {region.pid}) has ended, or memory on one side is unmapped, "
            "read-only or beyond the end of its file."
        )
    return f"Cannot reach the memory of the buffer's owner (pid {region.pid}): {error}"


PATH = ProcessVm()
