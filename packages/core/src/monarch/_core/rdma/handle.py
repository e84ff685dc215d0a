"""What buffers and shared trees have in common: a region, its owner, and a way to transfer.

Threading: any thread. Small copies on one host finish before the call returns; all others run on
threads that end when idle.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from monarch import transport
from monarch._core.futures.future import Future, Promise, completed
from monarch._core.rdma import hardware, link
from monarch._core.runtime.wire import ProcAddress

_IMMEDIATE_BYTES = 1 << 20  # quicker to copy than to hand to a thread
_THREADS_PER_OWNER = 8


class _Lane:
    """Work for one owner, so that an owner which has stalled delays nobody else."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Callable[[], None], Promise[None]]] = deque()
        self.threads = 0


_lock = threading.Lock()  # guards the lanes
_lanes: dict[ProcAddress, _Lane] = {}


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _lanes.clear()


os.register_at_fork(after_in_child=_forget_parent)


def in_background(owner: ProcAddress, work: Callable[[], None]) -> Future[None]:
    promise: Promise[None] = Promise("a one-sided transfer")
    with _lock:
        lane = _lanes.setdefault(owner, _Lane())
        if lane.threads < _THREADS_PER_OWNER:
            threading.Thread(None, _drain, "monarch-transfer", (owner, lane), daemon=True).start()
            lane.threads += 1
        lane.waiting.append((work, promise))
    return promise.future


def _drain(owner: ProcAddress, lane: _Lane) -> None:
    while True:
        with _lock:
            if not lane.waiting:
                lane.threads -= 1
                if not lane.threads:
                    del _lanes[owner]
                return
            work, promise = lane.waiting.popleft()
        try:
            work()
        except Exception as error:
            promise.set_exception(error)
        else:
            del work  # and with it any temporary tensors
            promise.set_result(None)


def _seconds(timeout: float | None) -> float:
    if timeout is None:
        return float("inf")
    if not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, or None, not {timeout!r}.")
    return timeout


class Handle:
    """A picklable reference to memory that some process has exposed."""

    def __init__(self, spans: Sequence[transport.Span]) -> None:
        hardware.require_backend()
        self._process, self._owner = link.serve()
        self._region = transport.expose(spans)
        self._used: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_used": None}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._region.key == self._region.key

    def __hash__(self) -> int:
        return hash(self._region.key)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.size():,} bytes owned by {self._owner}>"

    def size(self) -> int:
        """Return the number of bytes."""
        return sum(self._region.lengths)

    @property
    def owner(self) -> str:
        """The id of the actor that exposed the memory."""
        return self._owner

    @property
    def backend(self) -> str:
        """How this copy of the handle last moved bytes, or else how it expects to.

        One of "process_vm", "cuda_ipc", "nixl", "unix" and "tcp", or a plugin's name.
        """
        if self._used is not None:
            return self._used
        probe = self._transfer([], False, None)
        probe.on_gpu = self._region.on_gpu
        name = transport.first_path(probe, hardware.allowed_paths(self._region))
        if name == "socket":
            return "unix" if self._region.machine == transport.this_machine() else "tcp"
        return name or "none"

    def drop(self, *, timeout: float | None = 60) -> Future[None]:
        """Release the memory, from any process. Transfers under way finish; later ones fail."""
        seconds = _seconds(timeout)
        if self._region.is_local() and transport.try_drop(self._region.key):
            return completed(None)
        peer = link.peer(self._process)
        return in_background(
            self._process, partial(transport.drop_region, self._region, peer, seconds)
        )

    def _transfer(
        self,
        places: Sequence[tuple[int, int, transport.Span]],
        writing: bool,
        timeout: float | None,
    ) -> transport.Transfer:
        peer = link.peer(self._process)
        return transport.Transfer(
            self._region, peer, places, writing=writing, timeout=_seconds(timeout)
        )

    def _run(
        self,
        transfer: transport.Transfer,
        paths: Sequence[str],
        finish: Callable[[], None] | None = None,
    ) -> None:
        try:
            self._used = transport.run_transfer(transfer, paths)
        finally:
            # Before the future settles, as its reader may at once close or resize the memory.
            transfer.release()
        if finish:
            finish()

    def _start(
        self, transfer: transport.Transfer, finish: Callable[[], None] | None = None
    ) -> Future[None]:
        paths = hardware.allowed_paths(self._region)
        direct = transport.first_path(transfer, paths) == "process_vm"
        if direct and transfer.nbytes <= _IMMEDIATE_BYTES and not finish:
            # Any error is met again, and reported, by the usual route.
            with suppress(transport.TransferError, TimeoutError):
                self._used = transport.run_transfer(transfer, ["process_vm"])
                return completed(None)
        return in_background(self._process, partial(self._run, transfer, paths, finish))
