"""The way to one other process, and the replies that are still to come over it.

Threading: any thread may send. A link is ended under the reader role, and a
sender that races with that finds `loss` set and fails its own calls.
"""

from __future__ import annotations

import logging
from asyncio import _get_running_loop
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from monarch._core.futures.future import VALUE, Future, Settable
from monarch._core.runtime import wire
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import REPLY, Buffers, Connection, Frame, take_buffer

CREDIT_STEP = 128 << 10
STALL_SECONDS = 5.0


class Loss(NamedTuple):
    """Why a process cannot be reached. It is `expected` if it was stopped on purpose."""

    cause: str
    expected: bool


class Sink(Protocol):
    """What waits for replies. Either method may be called twice for one rank."""

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None: ...

    def lose(self, rank: int, loss: Loss) -> None: ...


class Window:
    """Back-pressure: the bytes sent to some receiver, against those that it has processed."""

    def __init__(self, receiver: str) -> None:
        self.sent = 0
        self.sent_limit = -1
        """A sender may skip every check up to here. Below zero, order with casts needs one too."""
        self.credited = 0
        self.loss: Loss | None = None
        self._receiver = receiver
        self._stalled_at = -1
        self._room: Future[None] | None = None

    def allow(self, bound: int) -> None:
        # Only a step at a time, so that a changed bound soon applies.
        self.sent_limit = min(self.credited + max(bound, 2 * CREDIT_STEP), self.sent + CREDIT_STEP)

    def credit(self, total: int) -> None:
        self.credited = max(self.credited, total)
        if self._room is not None:
            self._room._settle((VALUE, None))

    def wait_for_room(self, bound: int) -> None:
        """Block while over `bound` bytes are unprocessed and the receiver makes progress."""
        bound = max(bound, 2 * CREDIT_STEP)
        if self.sent - self.credited <= bound:
            return
        while _get_running_loop() is None and self.credited != self._stalled_at:
            credited = self.credited
            room = self._room
            if room is None or room.done():
                room = self._room = Settable()
            if self.sent - self.credited <= bound or self.loss is not None:
                break
            try:
                room._block(STALL_SECONDS)
            except TimeoutError:
                # Waiting for ever could deadlock two actors that flood each other.
                self._stalled_at = credited
                logging.getLogger("monarch").warning(
                    "%s has %d MiB of messages waiting and has taken none for %g s. "
                    "Sending on, past max_pending_bytes. Wait for replies before sending more.",
                    self._receiver,
                    (self.sent - credited) >> 20,
                    STALL_SECONDS,
                )


class Link(Window):
    """Carries frames to one incarnation of one process, which may be this one."""

    def __init__(
        self, address: ProcAddress, dispatch: Callable[[Link, Frame, Buffers], None]
    ) -> None:
        super().__init__(f"Proc {address[1]} on {address[0]}")
        self.address = address
        self.incarnation: int | None = None
        self.connection: Connection | None = None
        self.pending: dict[int, tuple[Sink, int]] = {}
        self.death: Loss | None = None
        self.superseded = False
        self.replaces_dead = False
        self.last_one_way: tuple[int, str] | None = None
        self.send = self._send_here
        self.dispatch = dispatch
        self._processed = 0
        self._reported = 0

    def use(self, connection: Connection) -> None:
        self.connection = connection
        self.send = connection.send

    def expect(self, token: int, sink: Sink, rank: int) -> None:
        """Have the reply `token` go to `sink`."""
        self.pending[token] = (sink, rank)
        if self.loss is not None:
            self.end(self.loss)

    def on_frame(self, connection: Connection | None, frame: Frame, buffers: Buffers) -> None:
        if frame[0] != REPLY:
            self.dispatch(self, frame, buffers)
        elif frame[1] & wire.CREDIT:
            self.credit(frame[2])
        elif (entry := self.pending.get(frame[2])) is not None:
            entry[0].deliver(entry[1], frame, buffers)
            self.pending.pop(frame[2], None)

    def end(self, loss: Loss) -> None:
        """Fail every call that still waits."""
        self.loss = loss
        for token in list(self.pending):
            if (entry := self.pending.pop(token, None)) is not None:
                entry[0].lose(entry[1], loss)
        self.credit(0)

    def processed(self, size: int) -> None:
        """Count a message from this link as off the queue, so that its sender may send more."""
        self._processed += size
        if self._processed - self._reported > CREDIT_STEP:
            self._reported = self._processed
            self.send(REPLY, wire.CREDIT, self._reported)

    def _send_here(
        self,
        kind: int,
        flags: int = 0,
        token: int = 0,
        rank: int = 0,
        slot: int = 0,
        route: bytes = b"",
        body: bytes = b"",
        buffers: Sequence[memoryview] | None = None,
    ) -> None:
        frame = (kind, flags, token, rank, slot, route, body)
        self.on_frame(None, frame, copy_buffers(buffers))


def copy_buffers(buffers: Sequence[memoryview] | None) -> Buffers:
    """Return writable copies, so that sender and receiver share nothing."""
    if not buffers:
        return None
    copies = [take_buffer(len(buffer)) for buffer in buffers]
    for copy, buffer in zip(copies, buffers, strict=True):
        copy[:] = buffer
    return copies
