"""An event loop that reads the process's sockets while it is idle.

Threading: `LoopWaiter.wake` is for any thread; the rest runs on the loop's own.
"""

from __future__ import annotations

import asyncio
import select
import selectors
from collections.abc import Callable
from threading import get_ident
from typing import Any

from monarch.transport import Poller, Waiter

_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class LoopWaiter(Waiter):
    __slots__ = ("loop",)
    loop: asyncio.AbstractEventLoop

    def wake(self) -> None:
        self.woken = True
        if self.poller.leader is self:
            if get_ident() != self.thread:
                self.poller.interrupt()
            return
        self.poller.step_back = True
        try:
            self.loop.call_soon_threadsafe(int)
        except RuntimeError:
            pass  # The loop has closed.


class _Selector(selectors.EpollSelector):
    """Nests the loop's own descriptors in the poller, so that one wait covers both."""

    def __init__(self, waiter: LoopWaiter, on_wake: Callable[[], None]) -> None:
        super().__init__()
        self._waiter = waiter
        self._on_wake = on_wake
        self._armed = True
        waiter.poller.watch(self.fileno(), self._own_events, _ONCE)

    def select(self, timeout: float | None = None) -> list[Any]:
        waiter, poller = self._waiter, self._waiter.poller
        ready: list[Any] = []
        if waiter.woken or (timeout is not None and timeout <= 0):
            ready = super().select(0)
        else:
            if not self._armed:
                self._armed = True
                poller.modify(self.fileno(), _ONCE)
            if not poller.lead(waiter, timeout):
                ready = super().select(0 if waiter.woken else timeout)
            elif not self._armed:
                ready = super().select(0)
        if waiter.woken:
            waiter.woken = False
            self._on_wake()
        return ready

    def close(self) -> None:
        self._waiter.poller.unwatch(self.fileno())
        super().close()

    def _own_events(self) -> None:
        self._armed = False
        self._waiter.woken = True
        if self._waiter.poller.leader is not self._waiter:
            self._waiter.wake()


class ActorLoop(asyncio.SelectorEventLoop):
    """Calls `on_wake` on its thread soon after each `waiter.wake()`."""

    reads_messages = True

    def __init__(self, poller: Poller, on_wake: Callable[[], None]) -> None:
        self.waiter = LoopWaiter(poller)
        self.waiter.loop = self
        super().__init__(_Selector(self.waiter, on_wake))
