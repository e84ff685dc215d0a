"""Wait for a fetched value.

Threading: any thread may wait. Each callback runs on a thread of its own.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from monarch.tensor_engine._controller import torch_private

T = TypeVar("T")
U = TypeVar("U")


class Future(Generic[T]):
    """A value on its way from a mesh."""

    def __init__(
        self, source: concurrent.futures.Future[Any], convert: Callable[[Any], T] | None = None
    ) -> None:
        self._source = source
        self._convert = convert
        self._lock = threading.Lock()  # so that every waiter gets the same object
        self._value: list[T] = []

    @staticmethod
    def of(value: U) -> Future[U]:
        source: concurrent.futures.Future[U] = concurrent.futures.Future()
        source.set_result(value)
        return Future(source)

    def map(self, function: Callable[[T], U]) -> Future[U]:
        return Future(self._source, lambda _: function(self.result()))

    def result(self, timeout: float | None = None) -> T:
        """Wait for the value. Raises the worker's failure, or TimeoutError."""
        with torch_private.local_torch():
            raw = self._source.result(timeout)
        with self._lock:
            if not self._value:
                self._value.append(self._convert(raw) if self._convert else raw)
        return self._value[0]

    get = result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, and return what `result` would raise."""
        with torch_private.local_torch():
            error = self._source.exception(timeout)
        if error is None:
            try:
                self.result()
            except Exception as raised:
                return raised
        return error

    def done(self) -> bool:
        return self._source.done()

    def add_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call `callback(self)` when the value or the failure is there."""
        # Not on the thread that delivers values, where waiting for another would never end.
        self._source.add_done_callback(
            lambda _: threading.Thread(target=callback, args=(self,), daemon=True).start()
        )

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            # Cancelling the waiter must not cancel the fetch, which others may wait for.
            arrived: concurrent.futures.Future[None] = concurrent.futures.Future()
            arrived.set_running_or_notify_cancel()
            self._source.add_done_callback(lambda _: arrived.set_result(None))
            yield from asyncio.wrap_future(arrived).__await__()
        return self.result()
