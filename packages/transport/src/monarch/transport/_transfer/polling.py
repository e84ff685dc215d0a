"""Wait for what offers no timed wait: file locks, CUDA events and NIXL. Threading: any thread."""

from __future__ import annotations

import time
from collections.abc import Callable


def poll(done: Callable[[], bool], deadline: float, complaint: str = "") -> None:
    """Ask `done` less and less often until it holds, or raise TimeoutError at the deadline."""
    pause = 1e-5
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(complaint)
        time.sleep(pause)
        pause = min(pause * 1.5, 1e-3)
