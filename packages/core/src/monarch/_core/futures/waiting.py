"""Wait for several futures at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from monarch._core.futures.future import ENCODED, ERROR, VALUE, Future, Outcome, Settable

T = TypeVar("T")
U = TypeVar("U")


class DoneAndNotDone(NamedTuple, Generic[T]):
    done: set[Future[T]]
    not_done: set[Future[T]]


def as_completed(futures: Iterable[Future[T]], timeout: float | None = None) -> Iterator[Future[T]]:
    """Yield each future as it finishes. `timeout` bounds the whole iteration."""
    deadline = None if timeout is None else monotonic() + timeout
    return _as_completed(_distinct(futures), deadline)


def wait(
    futures: Iterable[Future[T]], timeout: float | None = None, return_when: str = ALL_COMPLETED
) -> DoneAndNotDone[T]:
    """Block as `concurrent.futures.wait` does, and return the finished and the unfinished."""
    if return_when not in (ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION):
        raise ValueError(
            f"return_when must be {ALL_COMPLETED!r}, {FIRST_COMPLETED!r} or "
            f"{FIRST_EXCEPTION!r}, not {return_when!r}."
        )
    every = _distinct(futures)
    try:
        for future in as_completed(every, timeout):
            if return_when == FIRST_COMPLETED or (
                return_when == FIRST_EXCEPTION and failed(future)
            ):
                break
    except TimeoutError:
        pass
    done = {future for future in every if future.done()}
    return DoneAndNotDone(done, set(every) - done)


def failed(future: Future[Any]) -> bool:
    """Whether a finished future holds an error. Does not count as reading it."""
    assert future._outcome is not None
    return future._outcome[0] == ERROR or future._unread is not None


def after_all(futures: Sequence[Future[Any]], what: str) -> Future[None]:
    """Return a future that is done once all of `futures` are, however they end."""
    joined: Future[None] = Settable(what)
    left = set(futures)

    def finish(future: Future[Any]) -> None:
        left.discard(future)
        if not left:
            joined._settle((VALUE, None))

    for future in futures:
        future._when_done(partial(finish, future))
    if not futures:
        joined._settle((VALUE, None))
    return joined


class Mapped(Future[U]):
    """The result of `source` passed through `function`, on the thread that first reads it."""

    def __init__(self, source: Future[T], function: Callable[[T], U]) -> None:
        self._source = source
        self._function = function
        source._when_done(partial(self._settle, (ENCODED, None)))

    def _describe(self) -> str:
        return self._source._describe()

    def _awaited(self) -> str:
        return self._source._awaited()

    def _on_cancel(self) -> None:
        self._source.cancel()

    def _decode(self, encoded: Any) -> Outcome:
        outcome = self._source._final()
        if outcome[0] != VALUE:
            return outcome
        try:
            return VALUE, self._function(outcome[1])
        except Exception as error:
            return ERROR, error


class Chained(Future[T]):
    """The outcome of `step()`, which runs once `needs` are done and must not block."""

    def __init__(
        self, needs: Sequence[Future[Any]], step: Callable[[], Future[T]], what: str
    ) -> None:
        self._needs = needs
        self._what = what
        after_all(needs, what)._when_done(partial(self._go_on, step))

    def _go_on(self, step: Callable[[], Future[T]]) -> None:
        try:
            second = step()
        except Exception as error:
            self._fail(error)
        else:
            second._when_done(partial(self._settle, (ENCODED, second)))

    def _describe(self) -> str:
        return self._what

    def _decode(self, encoded: Future[T]) -> Outcome:
        return encoded._final()


def _distinct(futures: Iterable[Future[T]]) -> list[Future[T]]:
    every = list(futures)
    for future in every:
        if not isinstance(future, Future):
            raise TypeError(f"Expected monarch futures, but got {future!r}.")
    return list(dict.fromkeys(every))


def _as_completed(futures: list[Future[T]], deadline: float | None) -> Iterator[Future[T]]:
    finished: deque[Future[T]] = deque()
    signal: Future[None] = Settable()

    def arrive(future: Future[T]) -> None:
        finished.append(future)
        signal._settle((VALUE, None))

    left = {future: partial(arrive, future) for future in futures}
    try:
        for future, wake in left.items():
            future._on_wait(None)
            future._add_waker(wake)
        while left:
            signal = Settable()
            if not finished:
                try:
                    signal._block(None if deadline is None else max(deadline - monotonic(), 0))
                except TimeoutError:
                    raise TimeoutError(
                        f"Timed out with {len(left)} of {len(futures)} futures unfinished, "
                        f"among them {next(iter(left))._awaited()}."
                    ) from None
            elif left.pop(future := finished.popleft(), None) is not None:
                yield future
    finally:
        for future, wake in left.items():
            future._remove_waker(wake)
