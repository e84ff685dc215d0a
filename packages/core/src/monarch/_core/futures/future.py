"""A result that any number of threads and event loops can wait for.

Threading: a future is settled by whichever thread reads its reply. Settling
and waking may be repeated without effect, because a signal can interrupt the
main thread while it does them. Replies are unpickled by their first reader.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import warnings
from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

from monarch._core.actors.context import current_message
from monarch._core.futures.callbacks import run_later
from monarch._core.runtime import slot
from monarch.transport import Waiter

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

VALUE, ERROR, ENCODED, CANCELLED = range(4)
Outcome: TypeAlias = tuple[int, Any]

_local = threading.local()
_waiters: WeakKeyDictionary[threading.Thread, Waiter] = WeakKeyDictionary()
_unread: set[ref[Unread]] = set()


class Unread:
    """Logs an error if it is dropped before `text` is cleared."""

    __slots__ = ("__weakref__", "text")

    def __init__(self, text: str) -> None:
        self.text = "" if slot.ending else text
        _unread.add(ref(self, _unread.discard))

    def log(self) -> None:
        text, self.text = self.text, ""
        if text:
            logging.getLogger("monarch").error("A future's error was never read: %s", text)

    __del__ = log


def log_unread_errors() -> None:
    """Log the errors of futures that are still held, since Python may never free them at exit."""
    for reference in _unread.copy():
        if (unread := reference()) is not None:
            unread.log()


class Signal(asyncio.Future[None]):
    """What a task really awaits. It names the future behind it, for the deadlock search."""

    future: Future[Any]


class Future(Generic[T_co]):
    """The outcome of a call. Read it with `get()` or `await`, as often as you like."""

    _outcome: Outcome | None = None
    _wakers: tuple[Callable[[], object], ...] | list[Callable[[], object]] = ()
    _unread: Unread | None = None
    _quiet = False

    def __init__(
        self,
        impl: Callable[[], Awaitable[T_co]],
        blocking_impl: Callable[[], T_co] | None = None,
        *,
        requires_loop: bool = True,
    ) -> None:
        """Make a future of `impl()`, which runs once, when the future is first waited for."""
        from monarch._core.futures.lazy import LazyFuture

        # Not in `__new__`, which every reply would pay for.
        self.__class__ = LazyFuture
        LazyFuture.__init__(self, impl, blocking_impl)  # type: ignore[arg-type]

    def get(self, timeout: float | None = None) -> T_co:
        """Wait for the result. After a `TimeoutError`, the future can be waited for again."""
        if self._outcome is None:
            if _get_running_loop() is not None:
                warnings.warn(
                    "Future.get() blocks the active event loop. Use `await` instead.", stacklevel=2
                )
            self._block(timeout)
        try:
            return self._read()
        finally:
            del self  # An exception's traceback must not keep its future in a cycle.

    result = get

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the outcome, and return its error, or None."""
        if self._outcome is None:
            self._block(timeout)
        state, value = self._final()
        if state == CANCELLED:
            raise CancelledError(f"{self._describe()} was cancelled")
        return value if state == ERROR else None

    def done(self) -> bool:
        return self._outcome is not None

    def cancelled(self) -> bool:
        return self._outcome is not None and self._outcome[0] == CANCELLED

    def cancel(self, msg: object = None) -> bool:
        """Drop the call if it is queued, or cancel it if it is async and running."""
        if self._outcome is None:
            self._settle((CANCELLED, None))
            if self.cancelled():
                self._on_cancel()
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Any], object], *, context: Any = None) -> None:
        """Call `fn(self)` once done: on the caller's event loop, or else on a helper thread."""
        loop = _get_running_loop()
        self._on_wait(loop)
        if loop is None and self._outcome is not None:
            fn(self)
            return
        run = run_later if loop is None else partial(_call_on, loop, context=context)
        self._add_waker(_Once(partial(run, partial(fn, self)), fn))
        _ensure_reader(loop)

    def remove_done_callback(self, fn: Callable[[Any], object]) -> int:
        found = [w for w in tuple(self._wakers) if isinstance(w, _Once) and w.key == fn]
        for waker in found:
            self._remove_waker(waker)
        return len(found)

    def as_asyncio(self) -> asyncio.Future[T_co]:
        """Return an asyncio future of the same outcome, on the running loop."""
        asyncio.get_running_loop()
        return asyncio.ensure_future(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        while self._outcome is None:
            loop = asyncio.get_running_loop()
            signal = Signal(loop=loop)
            signal.future = self
            if (message := current_message.get()) is not None:
                message[0]._on_wait(self, False)
            wake = partial(_call_on, loop, partial(_finish, signal))
            self._on_wait(loop)
            self._add_waker(wake)
            _ensure_reader(loop)
            try:
                yield from signal
            except BaseException:
                self._remove_waker(wake)
                self._on_give_up()
                raise
            finally:
                del signal.future
        if self.cancelled():
            raise asyncio.CancelledError(f"{self._describe()} was cancelled")
        try:
            return self._read()
        finally:
            del self

    def __reduce__(self) -> Any:
        raise TypeError("A Future cannot be sent to another process. Send its result, or a Port.")

    def __repr__(self) -> str:
        return f"<Future of {self._describe()}, {'done' if self.done() else 'pending'}>"

    def _describe(self) -> str:
        """Say what this is a future of."""
        return "an operation"

    def _awaited(self) -> str:
        """Say what has yet to happen."""
        return self._describe()

    def _decode(self, encoded: Any) -> Outcome:
        """Turn an ENCODED outcome into a value or an error."""
        raise NotImplementedError

    def _on_wait(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Somebody starts to wait."""

    def _on_give_up(self) -> None:
        """A waiter left without the outcome."""

    def _on_cancel(self) -> None:
        """The future was cancelled while pending."""

    def _settle(self, outcome: Outcome, error_text: str = "") -> None:
        if self._outcome is None:
            unread = Unread(error_text) if error_text and not self._quiet else None
            if self._outcome is None:
                self._unread = unread
                self._outcome = outcome
            elif unread is not None:
                unread.text = ""
        if self._wakers:
            for wake in tuple(self._wakers):
                wake()
            if self._outcome is not None:
                self._wakers = ()

    def _fail(self, error: BaseException) -> None:
        self._settle((ERROR, error), f"{type(error).__name__}: {error}")

    def _when_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on the settling thread. It must not block or run user code."""
        self._on_wait(None)
        self._add_waker(_Once(callback, None))
        _ensure_reader(None)

    def _add_waker(self, wake: Callable[[], object]) -> None:
        wakers = [wake]
        # No call separates the test from the store, so no other thread can come between.
        if self._wakers:
            self._wakers += wakers  # type: ignore[operator]
        else:
            self._wakers = wakers
        if self._outcome is not None:
            wake()
            self._remove_waker(wake)

    def _remove_waker(self, wake: Callable[[], object]) -> None:
        wakers = self._wakers
        if isinstance(wakers, list):
            try:
                wakers.remove(wake)
            except ValueError:
                pass

    def _block(self, timeout: float | None) -> None:
        deadline = None if timeout is None else monotonic() + timeout
        waiter = _thread_waiter()
        wake = waiter.wake
        left = timeout
        self._on_wait(None)
        if (message := current_message.get()) is not None:
            message[0]._on_wait(self, True)
        try:
            self._add_waker(wake)
            while True:
                waiter.woken = False
                if slot.interrupted and not (waiter.is_main or threading.current_thread().daemon):
                    raise SystemExit  # The one exception that ends a thread without a traceback.
                if self._outcome is not None:
                    return
                if deadline is not None:
                    left = deadline - monotonic()
                    if left <= 0:
                        raise TimeoutError(
                            f"Timed out after {timeout:g} s waiting for {self._awaited()}."
                        )
                waiter.poller.wait(waiter, left)
        except BaseException:
            self._remove_waker(wake)
            self._on_give_up()
            raise
        finally:
            waiter.woken = True  # In case a signal handler ran this inside another wait.

    def _final(self) -> Outcome:
        outcome = self._outcome
        assert outcome is not None
        if outcome[0] == ENCODED:
            decoded = self._decode(outcome[1])
            if self._outcome is outcome:
                self._outcome = decoded
            outcome = self._outcome
            assert outcome is not None
        if outcome[0] == ERROR:
            if self._unread is not None:
                self._unread.text = ""
            acknowledge = getattr(type(outcome[1]), "_acknowledge", None)
            if acknowledge is not None:
                acknowledge(outcome[1])
        return outcome

    def _read(self) -> T_co:
        state, value = self._final()
        if state == VALUE:
            return value  # type: ignore[no-any-return]
        try:
            if state == CANCELLED:
                raise CancelledError(f"{self._describe()} was cancelled")
            raise value
        finally:
            del self, value


class Settable(Future[T]):
    """A future that other code settles."""

    def __init__(self, what: str = "an operation", *, quiet: bool = False) -> None:
        self._what = what
        self._quiet = quiet

    def _describe(self) -> str:
        return self._what


class Promise(Generic[T]):
    """The writing end of `future`. The first outcome wins; any thread may set it.

    `what` names the future in a timeout. An error in a `quiet` one is not logged if unread.
    """

    def __init__(self, what: str = "an operation", *, quiet: bool = False) -> None:
        self.future: Future[T] = Settable(what, quiet=quiet)

    def set_result(self, value: T) -> None:
        self.future._settle((VALUE, value))

    def set_exception(self, error: BaseException) -> None:
        self.future._fail(error)


def completed(value: T) -> Future[T]:
    """Return a future that already holds `value`."""
    future: Future[T] = Settable()
    future._outcome = (VALUE, value)
    return future


def block_on(future: Future[T], timeout: float | None = None) -> T:
    """Like `future.get`, without the warning inside an event loop."""
    if future._outcome is None:
        future._block(timeout)
    return future._read()


def wake_blocked_threads() -> None:
    for thread in threading.enumerate():
        if (waiter := _waiters.get(thread)) is not None:
            waiter.wake()


class _Once:
    def __init__(self, callback: Callable[[], object], key: object) -> None:
        self.key = key
        self._callbacks = [callback]

    def __call__(self) -> None:
        try:
            callback = self._callbacks.pop()
        except IndexError:
            return
        callback()


def _thread_waiter() -> Waiter:
    poller = (slot.current or slot.runtime()).poller
    try:
        waiter: Waiter = _local.waiter
        if waiter.poller is poller:
            return waiter
    except AttributeError:
        pass
    waiter = _local.waiter = _waiters[threading.current_thread()] = Waiter(poller)
    return waiter


def _ensure_reader(loop: asyncio.AbstractEventLoop | None) -> None:
    if slot.current is not None and not getattr(loop, "reads_messages", False):
        slot.current.poller.kick()


def _call_on(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object], context: Any = None
) -> None:
    try:
        loop.call_soon_threadsafe(callback, context=context)
    except RuntimeError:
        pass  # The loop has closed, and its waiters with it.


def _finish(signal: asyncio.Future[None]) -> None:
    if not signal.done():
        signal.set_result(None)
