"""`RDMABuffer` and `RDMAAction`. Threading: any thread; an action has one builder at a time."""

from __future__ import annotations

import operator
import threading
from functools import partial
from typing import Any, NamedTuple, Self

from monarch import transport
from monarch._core.futures.future import Future, Promise
from monarch._core.rdma import hardware
from monarch._core.rdma.handle import Handle, in_background


class _Copy(NamedTuple):
    buffer: RDMABuffer
    offset: int
    span: transport.Span
    writing: bool
    target: Any = None

    def transfer(self, timeout: float | None) -> transport.Transfer:
        if self.target is not None:
            transport.note_overwritten([self.target])
        return self.buffer._transfer([(0, self.offset, self.span)], self.writing, timeout)


class RDMABuffer(Handle):
    """Exposes a contiguous tensor, array or buffer, without copying it, until `drop()`.

    Send the buffer to other actors; they can then read and write its bytes while the owner is busy.
    """

    def __init__(self, data: Any) -> None:
        span = transport.span_of(data)
        if not span.nbytes:
            raise ValueError("Cannot create RDMABuffer with size 0.")
        super().__init__([span])

    def read_into(
        self, dst: Any, offset: int | None = None, timeout: float | None = 60
    ) -> Future[None]:
        """Copy the whole buffer to the start of `dst`.

        With `offset`, copy from that byte on, as much as fits in `dst`.
        """
        return self._start(self._reading(dst, offset).transfer(timeout))

    def write_from(self, src: Any, offset: int = 0, timeout: float | None = 60) -> Future[None]:
        """Copy all of `src` into the buffer, starting at byte `offset`."""
        return self._start(self._writing(src, offset).transfer(timeout))

    write = write_from

    def _room(self, offset: int) -> int:
        if not 0 <= operator.index(offset) <= self.size():
            raise ValueError(f"offset {offset} is outside the buffer of {self.size()} bytes.")
        return self.size() - int(offset)

    def _reading(self, dst: Any, offset: int | None) -> _Copy:
        span, room = transport.span_of(dst), self._room(offset or 0)
        if offset is None and span.nbytes < room:
            raise ValueError(
                f"The destination local memory size ({span.nbytes}) must be >= remote buffer size "
                f"({room}). Pass offset= to read a part."
            )
        span = span._replace(nbytes=min(span.nbytes, room))
        return _Copy(self, int(offset or 0), span, False, dst)

    def _writing(self, src: Any, offset: int) -> _Copy:
        span, room = transport.span_of(src), self._room(offset)
        if span.nbytes > room:
            after = f" after offset {offset}" if offset else ""
            raise ValueError(
                f"The source local memory size ({span.nbytes}) must be <= remote buffer size "
                f"({room}){after}."
            )
        return _Copy(self, int(offset), span, True)


class RDMAAction:
    """A list of copies to submit together, as often as wanted.

    The result is that of making them in order. Copies that cannot affect each other overlap.
    """

    def __init__(self) -> None:
        self._copies: list[_Copy] = []

    def read_remote(self, dst: Any, src: RDMABuffer) -> Self:
        """Add a copy of the remote `src` to the start of the local `dst`."""
        self._copies.append(_remote(src, "read_remote(local, buffer)")._reading(dst, None))
        return self

    def write_remote(self, dst: RDMABuffer, src: Any) -> Self:
        """Add a copy of the local `src` to the start of the remote `dst`."""
        self._copies.append(_remote(dst, "write_remote(buffer, local)")._writing(src, 0))
        return self

    def read_into(self, src: RDMABuffer, dst: Any) -> Self:
        """An earlier spelling of `read_remote`."""
        return self.read_remote(dst, src)

    def write_from(self, dst: RDMABuffer, src: Any) -> Self:
        """An earlier spelling of `write_remote`."""
        return self.write_remote(dst, src)

    def submit(self, *, timeout: float | None = 60) -> Future[None]:
        """Start the copies. The future settles when all have ended, with the first error if any."""
        in_order = self._share_local_memory()
        chains: dict[object, list[tuple[RDMABuffer, transport.Transfer]]] = {}
        for copy in self._copies:
            chain = chains.setdefault(None if in_order else copy.buffer._process, [])
            chain.append((copy.buffer, copy.transfer(timeout)))

        promise: Promise[None] = Promise("an RDMAAction")
        lock, outcomes = threading.Lock(), list[Exception | None]()

        def run(chain: list[tuple[RDMABuffer, transport.Transfer]]) -> None:
            outcome = None
            try:
                for buffer, transfer in chain:
                    buffer._run(transfer, hardware.allowed_paths(transfer.region))
            except Exception as error:
                outcome = error
            with lock:
                outcomes.append(outcome)
                if len(outcomes) < len(chains):
                    return
            if errors := [error for error in outcomes if error is not None]:
                promise.set_exception(errors[0])
            else:
                promise.set_result(None)

        for chain in chains.values():
            in_background(chain[0][0]._process, partial(run, chain))
        if not chains:
            promise.set_result(None)
        return promise.future

    def _share_local_memory(self) -> bool:
        """Return whether one copy may fill local memory that another touches."""
        if any(copy.buffer._region.is_local() for copy in self._copies):
            return True  # both ends of such a copy are local
        touched_end = filled_end = 0
        for copy in sorted(self._copies, key=lambda copy: copy.span.address):
            start, end = copy.span.address, copy.span.address + copy.span.nbytes
            if start < (filled_end if copy.writing else touched_end):
                return True
            touched_end = max(touched_end, end)
            if not copy.writing:
                filled_end = max(filled_end, end)
        return False


def _remote(buffer: object, usage: str) -> RDMABuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"Expected an RDMABuffer but got {type(buffer).__name__}. Write {usage}.")
    return buffer
