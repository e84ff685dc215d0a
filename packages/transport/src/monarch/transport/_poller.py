"""Decide which thread reads the process's sockets.

One thread at a time holds the *reader role*, and every callback runs under
it, so callbacks never overlap. By default the I/O thread holds it. Handing a
message from one thread to another costs as much as the socket does, so a
thread that is waiting for a message takes the role and reads for itself,
while the I/O thread steps back. The I/O thread returns when the role has gone
unused for `LEASE` seconds, and sleeps without a timer when nothing moves.

A signal handler can raise anywhere in the main thread. That thread therefore
only takes replies, in a way that is safe to repeat, and leaves all else to
the I/O thread.
"""

from __future__ import annotations

import heapq
import itertools
import os
import select
import sys
from _thread import allocate_lock, get_ident
from collections import deque
from collections.abc import Callable
from threading import Thread, main_thread
from time import monotonic
from typing import Protocol

from ._spin import Poll, Spinner

LEASE = 0.002
_BUSY_LEASE = 0.008
_BUSY_TAKES_A_SECOND = 1500
_MOST_HAND_OFFS = 16
_LONGEST_POLL = 86_400.0


class Source(Protocol):
    """Something with a descriptor that the poller watches."""

    def on_ready(self, events: int) -> None:
        """Read or write what is possible now."""

    def take_replies(self, events: int) -> bool:
        """Handle what is safe to interrupt. Return False if anything else is ready."""

    def abandon(self) -> None:
        """Close the descriptor in a forked child, without telling the peer."""


class _Watch:
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def on_ready(self, events: int) -> None:
        self._callback()

    def take_replies(self, events: int) -> bool:
        return False

    def abandon(self) -> None:
        """The descriptor belongs to whoever asked to watch it."""


class Timer:
    """A call scheduled by `Poller.call_later`."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Waiter:
    """One thread's wait. Any thread may call `wake`, any number of times."""

    __slots__ = ("gate", "is_main", "poller", "thread", "woken")

    def __init__(self, poller: Poller) -> None:
        self.poller = poller
        self.woken = False
        self.thread = get_ident()
        self.is_main = self.thread == main_thread().ident
        self.gate = allocate_lock()
        self.gate.acquire()

    def wake(self) -> None:
        self.woken = True
        poller = self.poller
        if poller.leader is self:
            if get_ident() != self.thread:
                poller.interrupt()
            return
        poller.urgent.discard(self)
        poller.step_back = True
        try:
            self.gate.release()
        except RuntimeError:
            pass  # Already open.


class Poller:
    """An epoll set, timers, and the reader role."""

    def __init__(self) -> None:
        self.leader: Waiter | None = None
        self.urgent: set[Waiter] = set()
        self.step_back = False
        self.nested_waits = 0
        self._epoll = select.epoll()
        self._poll: Poll = self._epoll.poll
        self._eager_poll: Poll = Spinner(self._poll).poll
        self._sources: dict[int, Source] = {}
        self._role = allocate_lock()
        self._takes = 0
        self._bell = allocate_lock()
        self._bell.acquire()
        self._asleep = False
        self._stopped = False
        self._chores: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._thread: Thread | None = None
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._alarm, select.EPOLLIN)

    def add(self, fd: int, source: Source, events: int = select.EPOLLIN) -> None:
        self._sources[fd] = source
        self._epoll.register(fd, events)

    def modify(self, fd: int, events: int) -> None:
        self._epoll.modify(fd, events)

    def watch(self, fd: int, callback: Callable[[], object], events: int = select.EPOLLIN) -> None:
        """Call `callback` whenever `fd` is readable."""
        self.add(fd, _Watch(callback), events)

    def unwatch(self, fd: int) -> None:
        """Stop watching `fd`. Call this before closing it."""
        if self._sources.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` under the reader role. Takes no lock, so finalisers may call it."""
        self._chores.append(callback)
        self.interrupt()
        self.kick()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` under the reader role after `delay` seconds. For any thread."""
        timer = Timer(callback)
        entry = (monotonic() + delay, next(self._order), timer)
        self.call_soon(lambda: heapq.heappush(self._timers, entry))
        return timer

    def interrupt(self) -> None:
        """Make the thread that holds the role return from its poll."""
        if not self._stopped:
            os.eventfd_write(self._alarm, 1)

    def kick(self) -> None:
        """Have the I/O thread take the role now, if nobody holds it."""
        if not self._role.locked():
            self._ring()

    def start(self) -> None:
        """Start the I/O thread."""
        self._thread = Thread(target=self.run, name="monarch-io", daemon=True)
        self._thread.start()

    def run(self) -> None:
        """Be the I/O thread until `stop`."""
        while not self._stopped:
            if self._role.acquire(False):
                try:
                    while not self._stopped:
                        self.step_back = False
                        self._turn(self._poll, -1.0)
                        if self.step_back and not self.urgent:
                            break
                finally:
                    self._role.release()
            if not self._stopped:
                self._park()

    def stop(self) -> None:
        """Make `run` return, and wait for the thread that `start` made."""
        self._stopped = True
        os.eventfd_write(self._alarm, 1)
        self._ring()
        if self._thread is not None and self._thread.ident != get_ident():
            self._thread.join()

    def close(self) -> None:
        """Close every descriptor without telling peers: after `stop`, or in a forked child."""
        self._stopped = True
        sources, self._sources = self._sources, {}
        for source in sources.values():
            source.abandon()
        if not self._epoll.closed:
            self._epoll.close()
            os.close(self._alarm)

    def wait(self, waiter: Waiter, timeout: float | None = None, urgent: bool = True) -> None:
        """Block until `waiter` is woken or `timeout` passes. May return early.

        A waiter that is not urgent accepts a delay of a few leases after another thread
        has given up the role, which spares that thread a hand-off on every message.
        """
        start = 0.0 if timeout is None else monotonic()
        if self.lead(waiter, timeout):
            return
        if timeout is not None:
            timeout = max(timeout - (monotonic() - start), 0.0)
        if self._is_reading(waiter.thread):
            self._wait_nested(waiter, timeout)
            return
        if urgent:
            self.urgent.add(waiter)
        try:
            self.kick()
            if not waiter.woken:
                waiter.gate.acquire(True, -1 if timeout is None else min(timeout, _LONGEST_POLL))
        finally:
            self.urgent.discard(waiter)

    def lead(self, waiter: Waiter, timeout: float | None) -> bool:
        """Read until `waiter` is woken or `timeout` passes. False if another thread must."""
        if self._stopped:
            return False
        held: list[bool] = []
        try:
            # One C call takes the lock and records it, so no signal can come between.
            held.extend(map(self._role.acquire, (False,)))
            if not held[0]:
                return False
            self._takes += 1
            self.leader = waiter
            deadline = None if timeout is None else monotonic() + timeout
            left = -1.0
            handed_off = 0
            while not waiter.woken:
                if deadline is not None:
                    left = min(deadline - monotonic(), _LONGEST_POLL)
                    if left <= 0:
                        break
                if self._stopped:
                    return False
                if waiter.is_main:
                    if not self._cautious_turn(left):
                        return waiter.woken
                    continue
                self._turn(self._eager_poll, left)
                if self.step_back and not waiter.woken:
                    self.step_back = False
                    handed_off += 1
                    if handed_off >= _MOST_HAND_OFFS and deadline is None:
                        return False  # The thread that these messages are for can read them.
            return True
        finally:
            if held and held[0]:
                self.leader = None
                self._role.release()
                if self._asleep or self.urgent or self._chores:
                    self._ring()

    def _is_reading(self, thread: int) -> bool:
        leader = self.leader
        if leader is not None:
            return leader.thread == thread
        return self._thread is not None and self._thread.ident == thread

    def _wait_nested(self, waiter: Waiter, timeout: float | None) -> None:
        if not waiter.is_main:
            raise RuntimeError(
                "A finaliser cannot wait for a reply here, because it interrupted the thread "
                "that reads replies. Send the message without waiting."
            )
        # A signal handler waits while the code it interrupted holds the role.
        self.nested_waits += 1
        try:
            if not waiter.woken:
                self._turn(self._poll, -1.0 if timeout is None else min(timeout, _LONGEST_POLL))
        finally:
            self.interrupt()

    def _turn(self, poll: Poll, timeout: float) -> None:
        if self._timers:
            timeout = self._until_timer(timeout)
        for fd, events in poll(timeout, 64):
            source = self._sources.get(fd)
            if source is not None:
                try:
                    source.on_ready(events)
                except Exception:
                    sys.excepthook(*sys.exc_info())
            elif fd == self._alarm and not self._stopped:
                self._silence_alarm()
        while self._chores:
            _run(self._chores.popleft())
        while self._timers and self._timers[0][0] <= monotonic():
            callback = heapq.heappop(self._timers)[2].callback
            if callback is not None:
                _run(callback)

    def _cautious_turn(self, timeout: float) -> bool:
        if self._chores:
            return False
        if self._timers:
            timeout = self._until_timer(timeout)
            if timeout == 0:
                return False
        for fd, events in self._eager_poll(timeout, 64):
            source = self._sources.get(fd)
            if source is not None:
                if not source.take_replies(events):
                    return False
            elif fd == self._alarm:
                if self._chores or self._stopped:
                    return False
                self._silence_alarm()
                if self._chores:
                    self.interrupt()
                    return False
        return True

    def _silence_alarm(self) -> None:
        try:
            os.eventfd_read(self._alarm)
        except BlockingIOError:
            pass  # A nested wait read it.

    def _until_timer(self, timeout: float) -> float:
        due = min(max(self._timers[0][0] - monotonic(), 0.0), _LONGEST_POLL)
        return due if timeout < 0 else min(due, timeout)

    def _park(self) -> None:
        pause = LEASE
        while True:
            takes = self._takes
            if self._bell.acquire(True, pause):
                return
            if self._takes == takes:
                self._asleep = True
                if self._role.locked():
                    self._bell.acquire()
                self._asleep = False
                return
            # Each look takes the GIL from the reader, so look less often at a busy one.
            pause = _BUSY_LEASE if self._takes - takes > pause * _BUSY_TAKES_A_SECOND else LEASE

    def _ring(self) -> None:
        try:
            self._bell.release()
        except RuntimeError:
            pass  # Already rung.


def _run(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        sys.excepthook(*sys.exc_info())
