"""Futures of a coroutine that starts when it is first waited for."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Awaitable, Callable
from threading import Thread
from typing import Any, ParamSpec, TypeVar

from monarch._core.futures.future import CANCELLED, VALUE, Future

P = ParamSpec("P")
T = TypeVar("T")


class LazyFuture(Future[T]):
    """Runs on the loop of its first awaiter, or on a private loop for `get`."""

    _cancel_on_timeout = False

    def __init__(
        self,
        impl: Callable[[], Awaitable[T]],
        blocking_impl: Callable[[], T] | None = None,
        *,
        requires_loop: bool = True,
    ) -> None:
        if not callable(impl):
            raise TypeError(f"A Future is made from an async callable, not from {impl!r}.")
        self._name = getattr(impl, "__qualname__", "a coroutine")
        self._unstarted = [(impl, blocking_impl)]
        self._task: asyncio.Task[Any] | None = None
        self._thread: Thread | None = None

    def _describe(self) -> str:
        return self._name

    def _on_wait(self, loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            impl, blocking_impl = self._unstarted.pop()
        except IndexError:
            return
        if loop is not None:
            self._task = loop.create_task(self._run(impl))
            return
        work = blocking_impl and functools.partial(self._run_blocking, blocking_impl)
        self._thread = Thread(
            target=contextvars.copy_context().run,
            args=(work or (lambda: asyncio.run(self._run(impl))),),
            name="monarch-future",
            daemon=True,
        )
        self._thread.start()

    def _block(self, timeout: float | None) -> None:
        try:
            super()._block(timeout)
        except TimeoutError:
            if self._cancel_on_timeout:
                self.cancel()
            raise

    def _on_cancel(self) -> None:
        self._unstarted.clear()
        if self._task is not None and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _run(self, impl: Callable[[], Awaitable[T]]) -> None:
        self._task = asyncio.current_task()
        try:
            if not self.done():
                self._settle((VALUE, await impl()))
        except asyncio.CancelledError:
            self._settle((CANCELLED, None))
        except BaseException as error:
            self._fail(error)

    def _run_blocking(self, impl: Callable[[], T]) -> None:
        try:
            self._settle((VALUE, impl()))
        except BaseException as error:
            self._fail(error)


def returns_future(function: Callable[P, Awaitable[T]]) -> Callable[P, Future[T]]:
    """Make an `async def` return a `Future`. A timeout in `get` cancels its body."""

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = LazyFuture(functools.partial(function, *args, **kwargs))
        future._name = f"{function.__qualname__}()"
        future._cancel_on_timeout = True
        return future

    return start
