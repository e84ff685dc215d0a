"""The future of a fetched value.

Threading: any thread may wait. Each `add_callback` runs on a thread of its own.
"""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from monarch.actor.extension import AdaptedFuture, block_on
from monarch.tensor_engine._controller import torch_private

T = TypeVar("T")


class Future(AdaptedFuture[T]):
    """A value on its way from a mesh. It is a `monarch.actor.Future` too."""

    def get(self, timeout: float | None = None) -> T:
        """Wait for the value. Raises the worker's failure, or TimeoutError."""
        with torch_private.local_torch():
            return block_on(self, timeout)

    result = get

    def add_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call `callback(self)` when the value or the failure is there."""
        # Not on the thread that delivers values, where waiting for another would never end.
        thread = threading.Thread(target=callback, args=(self,), daemon=True)
        self._source.add_done_callback(lambda _: thread.start())


def ready(value: Any, convert: Callable[[Any], T]) -> Future[T]:
    """Return a future of `convert(value)` that needs no worker."""
    source: concurrent.futures.Future[Any] = concurrent.futures.Future()
    source.set_result(value)
    return Future(source, convert, "a value")
