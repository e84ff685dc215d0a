"""Ports: one-way channels that can be handed to any actor.

Threading: any thread may send or receive. Messages stay as bytes until they are read.
"""

from __future__ import annotations

import asyncio
import marshal
import os
from collections import deque
from collections.abc import Callable
from threading import RLock
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary, ref

from monarch._core.actors.context import current_instance, current_message
from monarch._core.actors.errors import error_text, pack_error
from monarch._core.actors.payload import Payload, pack_value, unpack_outcome
from monarch._core.futures.future import ENCODED, VALUE, Future, Outcome
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Link
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import Buffers, Frame

T = TypeVar("T")

_ALREADY_USED = "This once port was already used. Open it without once=True to send more."


class Port(Generic[T]):
    """The sending end of a channel. Sends never block, and keep each sender's order."""

    __module__ = "monarch.actor"
    return_undeliverable = True
    """Whether a message that finds no receiver is reported to the actor that sent it."""

    _used = False
    _rank: int | None = None

    def __init__(self, address: ProcAddress, identity: bytes, once: bool) -> None:
        self._address = address
        self._identity = identity
        self._once = once

    def send(self, obj: T, /, *classic: Any) -> None:
        """Send a value. The classic `send("result" or "exception", obj)` works too."""
        if not classic:
            self._post_checked(pack_value(obj))
        elif obj == "exception":
            self.exception(*classic)
        else:
            self.send(*classic)

    def exception(self, error: BaseException) -> None:
        """Make the receiver raise `error`."""
        if not isinstance(error, BaseException):
            raise TypeError(f"Port.exception takes an exception, not {error!r}.")
        self._post_checked((wire.RAISE_AS_IS, pack_error(error), None))

    def __copy__(self) -> Port[T]:
        copy: Port[T] = Port(self._address, self._identity, self._once)
        vars(copy).update(vars(self))
        return copy

    def __repr__(self) -> str:
        return f"<Port {self._identity.hex()} of {self._address[1]}>"

    def _report(self, error: BaseException) -> None:
        """Send the runtime's own error, which is of no interest if nobody listens."""
        runtime = slot.runtime()
        if self._address == runtime.address:
            inbox = runtime.ports.inboxes.get(self._identity)
            if inbox is not None:
                inbox.put(error)
        else:
            self.return_undeliverable = False
            self._post((wire.RAISE_AS_IS, pack_error(error), None))

    def _post_checked(self, payload: Payload) -> None:
        if self._once and self._used:
            raise ValueError(_ALREADY_USED)
        self._used = True
        self._post(payload)

    def _post(self, payload: Payload) -> None:
        flags, body, buffers = payload
        sender = current_instance()._return_to if self.return_undeliverable else 0
        rank = self._rank
        if rank is None:
            message = current_message.get()
            rank = slot.runtime().root.rank.rank if message is None else message[1]
        link = slot.runtime().links.to(self._address)
        link.last_one_way = (sender, "a port")
        link.send(wire.PORT, flags, sender, rank, 0, self._identity, body, buffers)


class _Inbox:
    """Pairs messages with the futures that wait for them, both in order."""

    def __init__(self, once: bool) -> None:
        self.once = once
        self.lock = RLock()
        self.messages: deque[Any] = deque()
        self.waiting: deque[ref[_Received[Any]]] = deque()
        """Weakly held, so that a future which was dropped takes no message."""
        self.watched: set[_Received[Any]] = set()
        """Those with a waiter or a callback, which may be all that refers to them."""

    def put(self, message: Any, *, first: bool = False) -> None:
        with self.lock:
            while self.waiting:
                future = self.waiting.popleft()()
                if future is not None and not future.done():
                    future.take(message)
                    return
            (self.messages.appendleft if first else self.messages.append)(message)


class _Received(Future[T]):
    """A wait that ends early gives up its place, so that it swallows no message."""

    def __init__(self, inbox: _Inbox, ranked: bool) -> None:
        self._inbox = inbox
        self._ranked = ranked
        self._in_line = False
        self._message: Any = None
        self._on_wait(None)

    def take(self, message: Any) -> None:
        self._message = message
        self._inbox.watched.discard(self)
        if isinstance(message, BaseException):
            self._fail(message)
        else:
            frame = message[0]
            self._settle(
                (ENCODED, message), error_text(frame[6]) if frame[1] & wire.ANY_ERROR else ""
            )

    def _describe(self) -> str:
        return "a message on a port"

    def _on_wait(self, loop: asyncio.AbstractEventLoop | None) -> None:
        with self._inbox.lock:
            if not self._in_line and not self.done():
                self._in_line = True
                if self._inbox.messages:
                    self.take(self._inbox.messages.popleft())
                else:
                    waiting = self._inbox.waiting
                    while waiting and waiting[-1]() is None:
                        waiting.pop()
                    waiting.append(ref(self))

    def _add_waker(self, wake: Callable[[], object]) -> None:
        with self._inbox.lock:
            self._inbox.watched.add(self)
            super()._add_waker(wake)

    def _remove_waker(self, wake: Callable[[], object]) -> None:
        with self._inbox.lock:
            super()._remove_waker(wake)
            if not self._wakers:
                self._inbox.watched.discard(self)

    def _on_cancel(self) -> None:
        self._inbox.watched.discard(self)

    def _on_give_up(self) -> None:
        with self._inbox.lock:
            if self._wakers or not self._in_line or self.cancelled():
                return
            if self._outcome is None:
                self._in_line = False
                self._inbox.waiting.remove(ref(self))
            elif self._message is not None:
                message, self._message = self._message, None
                if self._unread is not None:
                    self._unread.text = ""
                self._in_line = False
                self._outcome = self._unread = None
                self._inbox.put(message, first=True)

    def _decode(self, encoded: Any) -> Outcome:
        self._message = None
        frame, buffers = encoded
        outcome = unpack_outcome(frame[1], frame[6], buffers)
        return (VALUE, (frame[3], outcome[1])) if self._ranked and outcome[0] == VALUE else outcome


class PortReceiver(Generic[T]):
    """The receiving end of a channel. The channel closes when it is garbage collected."""

    __module__ = "monarch.actor"

    def __init__(self, inbox: _Inbox, ranked: bool = False) -> None:
        self._inbox = inbox
        self._ranked = ranked
        self._last: _Received[T] | None = None

    def recv(self) -> Future[T]:
        """Return a future of the next message."""
        if not self._inbox.once:
            return _Received(self._inbox, self._ranked)
        if self._last is None:
            self._last = _Received(self._inbox, self._ranked)
        elif self._last.done():
            raise ValueError(_ALREADY_USED)
        return self._last

    def ranked(self) -> PortReceiver[tuple[int, T]]:
        """Return a receiver of the same messages, each as `(sender's rank in its view, value)`."""
        return PortReceiver(self._inbox, True)

    def __reduce__(self) -> Any:
        raise TypeError("A PortReceiver stays where it was opened. Send its Port instead.")


class Channel(Generic[T]):
    """Opens a port and its receiver."""

    __module__ = "monarch.actor"

    @staticmethod
    def open(once: bool = False) -> tuple[Port[T], PortReceiver[T]]:
        """Open a channel. With `once`, it carries a single message."""
        runtime = slot.runtime()
        identity = os.urandom(12)
        inbox = runtime.ports.inboxes[identity] = _Inbox(once)
        return Port(runtime.address, identity, once), PortReceiver(inbox)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[T], PortReceiver[tuple[int, T]]]:
        """Open a channel whose receiver gives `(rank, value)`."""
        port, receiver = Channel[T].open(once)
        return port, receiver.ranked()


class PortTable:
    """The open channels of this process."""

    def __init__(self) -> None:
        self.inboxes: WeakValueDictionary[bytes, _Inbox] = WeakValueDictionary()

    def deliver(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        inbox = self.inboxes.get(frame[5])
        if inbox is not None:
            inbox.put((frame, buffers))
            if inbox.once:
                self.inboxes.pop(frame[5], None)
        elif frame[2]:
            why = "its receiver is gone, or was a once port that is already used"
            link.send(
                wire.BOUNCE, 0, frame[2], 0, 0, marshal.dumps((f"port {frame[5].hex()}", why))
            )
