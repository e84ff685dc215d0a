"""Run users' callbacks on a thread of their own, so that they can block without harm."""

from __future__ import annotations

import os
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, Thread

from monarch._core.runtime.hooks import run_all


class _CallbackThread:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.unstarted = Lock()

    def serve(self) -> None:
        while True:
            run_all((self.queue.get(),))


_thread = _CallbackThread()
os.register_at_fork(after_in_child=_thread.reset)


def run_later(callback: Callable[[], object]) -> None:
    """Run `callback` on the callback thread, after those given earlier."""
    _thread.queue.put(callback)
    if _thread.unstarted.acquire(False):
        try:
            Thread(target=_thread.serve, name="monarch-callbacks", daemon=True).start()
        except RuntimeError:
            _thread.unstarted.release()
            raise
