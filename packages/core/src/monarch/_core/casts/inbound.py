"""The receiving end of streams: keep casts in order with direct messages, and answer them.

`outbound` describes marks and fences.

Threading: the reader role, except that any thread may answer through an `Upstream`.
"""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from monarch._core.runtime import wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import REPLY, Buffers, Frame

from .messages import ASIDE

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

LARGEST_ANSWER = 8 << 10
"""A longer reply goes straight to the caller: merging would save nothing."""


class Upstream(Link):
    """What an actor takes for the link that a cast came over."""

    def __init__(self, inbound: Inbound, address: ProcAddress, number: int, frame: Frame) -> None:
        """`number` is 0 for casts that want no answer."""
        super().__init__(address, inbound.runtime.dispatch)
        self.send = self._send_up
        self._inbound = inbound
        self._number = number
        self._rank = frame[3]
        self._is_one_way = bool(frame[1] & wire.ONE_WAY)
        self._has_answered = not number
        self._has_failed = False

    def processed(self, size: int) -> None:
        if self._is_one_way:
            self._send_up(REPLY)

    def answer(self, flags: int, body: bytes = b"", buffers: tuple[bytes, ...] = ()) -> None:
        answer = (self._rank, 1, flags, body, buffers)
        self._inbound.runtime.control.send(("cast_answer", self._inbound.id, self._number, answer))

    def _send_up(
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
        inbound = self._inbound
        if kind != REPLY:
            receipt = None
            if kind == wire.FAILED:
                self._has_failed = True
                receipt = _Receipt(inbound, None)
                inbound.unread_failures.add(receipt)
            frame = (kind, flags, token, rank, slot, route, body)
            inbound.send_directly(self.address, frame, buffers, receipt)
        elif not self._has_answered:
            self._has_answered = True
            size = len(body) + sum(map(len, buffers or ()))
            # The owner must hear of a failure before a call fails with it.
            if size > LARGEST_ANSWER or flags & wire.DEAD or self._has_failed:
                frame = (wire.FORWARDED_REPLY, flags, token, 0, 0, b"", body)
                inbound.send_directly(self.address, frame, buffers, _Receipt(inbound, self))
                self.answer(ASIDE)
            else:
                self.answer(flags, body, tuple(map(bytes, buffers or ())))


class _Receipt:
    """Hears whether the sender of a stream has read what was sent to it directly."""

    def __init__(self, inbound: Inbound, answering: Upstream | None) -> None:
        self._inbound = inbound
        self._answering = answering

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        self._settle()

    def lose(self, rank: int, loss: Loss) -> None:
        if self._answering is not None:
            cause = f"Its reply could not reach the caller. {loss.cause}"
            self._answering.answer(wire.DEAD, marshal.dumps(cause))
        self._settle()

    def _settle(self) -> None:
        if self._answering is None:
            self._inbound.unread_failures.discard(self)
            self._inbound.runtime.poller.call_soon(self._inbound.advance)


class _Arrival(NamedTuple):
    sender: ProcAddress
    number: int
    wants: int
    is_marked: bool
    frame: Frame
    buffers: tuple[bytes, ...]


class Inbound:
    """One stream, and the direct links from its sender that wait for it."""

    def __init__(self, receiver: Receiver, stream: str) -> None:
        self.id = stream
        self.runtime = receiver.runtime
        self.unread_failures: set[_Receipt] = set()
        """While there are any, a refusal over another link could overtake them."""
        self._upstreams = receiver.upstreams
        self._link: Link | None = None
        self._unanswering: Upstream | None = None
        self._delivered = 0
        self._marked = 0
        self._is_lifted = False
        self._casts: deque[_Arrival] = deque()
        self._held: dict[Link, deque[tuple[Frame, Buffers]]] = {}

    def send_directly(
        self,
        address: ProcAddress,
        frame: Frame,
        buffers: Sequence[memoryview] | None,
        receipt: _Receipt | None,
    ) -> None:
        link = self._link
        if link is None or link.loss is not None:
            link = self.runtime.links.to(address)
        link.send(*frame, buffers)
        if receipt is not None:
            token = next(self.runtime.tokens)
            link.expect(token, receipt, 0)
            link.send(wire.SYNC, 0, token)

    def on_cast(self, arrival: _Arrival) -> None:
        if not self._is_lifted:
            self._casts.append(arrival)
            self.advance()

    def on_frame(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        """Take a mark, a fence or a lift, or any frame of a link that is held."""
        if frame[0] == wire.LIFT:
            # The sender has given up on the casts that are still to come, and reported them.
            self._is_lifted = True
            self._casts.clear()
        else:
            if frame[0] == wire.FENCE:
                self._link = link
            self._held.setdefault(link, deque()).append((frame, buffers))
            link.dispatch = self.on_frame
        self.advance()

    def advance(self) -> None:
        """Deliver whatever waits for nothing any more."""
        casts = self._casts
        while True:
            while casts and (not casts[0].is_marked or casts[0].number <= self._marked):
                self._deliver(casts.popleft())
            if not self._held or not any(map(self._release, list(self._held))):
                return

    def _release(self, link: Link) -> bool:
        """Pass on the next frame of a held link, unless it is a fence that stands."""
        held = self._held[link]
        frame, buffers = held[0]
        stands = frame[2] > self._delivered or self.unread_failures
        if frame[0] == wire.FENCE and stands and not self._is_lifted:
            return False
        held.popleft()
        if not held:
            del self._held[link]
            link.dispatch = self.runtime.dispatch
        if frame[0] == wire.MARK:
            self._marked = max(self._marked, frame[2])
        elif frame[0] != wire.FENCE:
            self.runtime.dispatch(link, frame, buffers)
        return True

    def _deliver(self, arrival: _Arrival) -> None:
        sender, self._delivered, wants, _, frame, parts = arrival
        buffers = [memoryview(bytearray(part)) for part in parts] if parts else None
        if frame[0] == wire.CANCEL:
            if (cancelled := self._upstreams.get((sender, frame[2]))) is not None:
                self.runtime.dispatch(cancelled, frame, None)
                cancelled.send(REPLY)
            return
        if wants:
            upstream = Upstream(self, sender, arrival.number, frame)
            if not frame[1] & wire.ONE_WAY:
                self._upstreams[sender, frame[2]] = upstream
        else:
            upstream = self._unanswering = self._unanswering or Upstream(self, sender, 0, frame)
        self.runtime.dispatch(upstream, frame, buffers)


class Receiver:
    """The streams that reach this process."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.upstreams: WeakValueDictionary[tuple[ProcAddress, int], Upstream] = (
            WeakValueDictionary()
        )
        self._streams: dict[str, Inbound] = {}
        runtime.control.on(
            "cast", lambda stream, *arrival: self._stream(stream).on_cast(_Arrival(*arrival))
        )
        runtime.control.on("cast_end", lambda stream: self._streams.pop(stream, None))

    def on_frame(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        self._stream(frame[5].decode()).on_frame(link, frame, buffers)

    def link_of_call(self, link: Link, token: int) -> Link:
        """Return what carried the call `token` from the process at the end of `link`."""
        return self.upstreams.get((link.address, token)) or link

    def _stream(self, stream: str) -> Inbound:
        return self._streams.get(stream) or self._streams.setdefault(stream, Inbound(self, stream))
