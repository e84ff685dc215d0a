"""One batch of copies to or from one region, and the interface of the paths that can run it.

Threading: a transfer is built on the thread that asks for it, then run by one thread.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from . import cuda
from .regions import Exposure, Region
from .spans import HOST, Piece, Span, divide
from .stream import BORROW, PathUnavailable, Peer, Stream

_MIN_SHARE = 4 << 20


class Transfer:
    """Copies between local spans and (segment, offset) places in a region.

    Bounds are checked here, and GPU work already queued on the caller's stream is waited for.
    """

    def __init__(
        self,
        region: Region,
        peer: Peer,
        places: Sequence[tuple[int, int, Span]],
        *,
        writing: bool,
        timeout: float,
    ) -> None:
        if writing and not region.writable:
            raise ValueError("The remote buffer is read-only, so it cannot be written.")
        self.region = region
        self.peer = peer
        self.writing = writing
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.spans = [span for _, _, span in places]  # keeps the local memory alive
        self.pieces: list[Piece] = []
        self.nbytes = 0
        lengths = region.lengths
        for segment, offset, (address, nbytes, device, writable, _) in places:
            if not (0 <= segment < len(lengths) and 0 <= offset <= lengths[segment] - nbytes):
                raise ValueError(
                    f"{nbytes} bytes at offset {offset} are outside the remote buffer."
                )
            if not (writing or writable):
                raise ValueError("The destination is read-only. Use a bytearray, array or tensor.")
            if nbytes:
                self.pieces.append((segment, offset, address, nbytes, device))
                self.nbytes += nbytes
        devices = {span.device for span in self.spans} - {HOST}
        self.on_gpu = bool(devices)
        self.fences = cuda.fences(cuda.current_streams(devices))

    def release(self) -> None:
        """Let go of the local memory, which an error's traceback would otherwise keep exported."""
        self.spans, self.pieces = [], []

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    @contextmanager
    def borrow(self, path: str) -> Iterator[tuple[bytes, Stream]]:
        """Have the owner keep the region alive, and yield what its `path.lend` returned."""
        with self.peer.stream(self.deadline) as stream:
            terms = stream.ask(BORROW, self.region.key, path.encode())
            try:
                yield terms, stream
            except PathUnavailable as error:
                declined: PathUnavailable | None = error
            else:
                declined = None
            stream.answer()
            stream.expect_answer()  # proves that the owner was alive throughout
        if declined:
            raise declined

    def in_parallel(self, run: Callable[[list[Piece]], None], most: int) -> None:
        """Divide a large transfer evenly among up to `most` threads, and wait for them all."""
        count = min(most, self.nbytes // _MIN_SHARE)
        if count <= 1:
            run(self.pieces)
            return
        errors: list[BaseException] = []

        def attempt(share: list[Piece]) -> None:
            try:
                run(share)
            except BaseException as error:
                errors.append(error)

        first, *others = divide(self.pieces, -(-self.nbytes // count))
        helpers = []
        try:
            for share in others:
                helper = threading.Thread(None, attempt, "monarch-transfer", (share,), daemon=True)
                helper.start()
                helpers.append(helper)
            attempt(first)
        finally:
            for helper in helpers:
                helper.join()
        if errors:
            raise errors[0]


def cores() -> int:
    return len(os.sched_getaffinity(0))


class TransferPath(Protocol):
    """A way to move bytes, registered by name in the entry-point group `monarch.transfer_paths`."""

    priority: int
    """Higher goes first. Built in: process_vm 40, cuda_ipc 30, nixl 20, socket 0."""

    def suits(self, transfer: Transfer) -> bool:
        """Return, without blocking, whether this path is worth trying."""

    def run(self, transfer: Transfer) -> str:
        """Move every piece by the deadline and return a name for how. May raise PathUnavailable."""

    def lend(self, exposure: Exposure) -> bytes:
        """In the owner, answer `Transfer.borrow`. A path that never borrows can omit this."""
