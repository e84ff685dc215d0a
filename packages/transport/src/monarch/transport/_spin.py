"""Poll briefly before sleeping, for as long as that pays.

Waking a sleeping core costs more than a whole call between two busy ones. So a thread that
waits for a message polls for up to `SPIN` seconds first, offering its core to others between
polls. Each miss doubles the number of waits that sleep at once, so an idle or oversubscribed
machine sees almost none of this.

Threading: only the holder of the reader role.
"""

from __future__ import annotations

from collections.abc import Callable
from os import sched_yield
from time import monotonic
from typing import TypeAlias

Poll: TypeAlias = Callable[[float, int], list[tuple[int, int]]]

SPIN = 500e-6
_MOST_SKIPS = 1023
_LOST_THE_CORE = 3 * SPIN


class Spinner:
    """Wraps `epoll.poll`."""

    __slots__ = ("_penalty", "_poll", "_skips")

    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        self._skips = 0
        self._penalty = 0

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        poll = self._poll
        if self._skips:
            self._skips -= 1
            return poll(timeout, most)
        if (events := poll(0, most)) or timeout == 0:
            return events
        start = monotonic()
        while True:
            sched_yield()
            events = poll(0, most)
            spent = monotonic() - start
            if spent > SPIN:
                growth = 8 if spent > _LOST_THE_CORE else 2
                self._skips = self._penalty = min(self._penalty * growth + 1, _MOST_SKIPS)
                return events or poll(timeout, most)
            if events:
                self._penalty -= self._penalty // 8
                return events
