"""Wait for a scheduler: pace the polls, show progress, and let SIGTERM unwind the wait.

Threading: a `Wait` belongs to the thread that made it.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_QUIET = 1.0  # A start quicker than this prints nothing.
_REPEAT = 30.0
_LONGEST_PAUSE = 2.0


def say(text: str) -> None:
    print(f"monarch: {text}", file=sys.stderr, flush=True)


class Wait:
    """One wait for `subject`, which fails after `timeout` seconds."""

    def __init__(self, subject: str, timeout: float | None) -> None:
        self._subject = subject
        self._timeout = timeout
        self._began = self._shown_at = time.monotonic()
        self._shown = ""
        self._pause = 0.05

    def pause(self, reason: str) -> None:
        """Sleep until the next poll is due. `reason` says why the last one was not enough."""
        now = time.monotonic()
        waited = now - self._began
        if self._timeout is not None and waited >= self._timeout:
            raise RuntimeError(
                f"Timeout waiting for {self._subject} after {self._timeout:g} s: {reason}"
            )
        if waited >= _QUIET and (reason != self._shown or now - self._shown_at >= _REPEAT):
            say(f"waiting for {self._subject} ({waited:.0f} s): {reason}")
            self._shown, self._shown_at = reason, now
        time.sleep(self._pause)
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn a SIGTERM that would end the process at once into `SystemExit`, so cleanup runs."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is leave:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
