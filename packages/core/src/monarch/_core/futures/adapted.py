"""Give a `concurrent.futures.Future` the interface of ours."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

from monarch._core.futures.future import ENCODED, ERROR, VALUE, Future, Outcome

T = TypeVar("T")


class AdaptedFuture(Future[T]):
    """The result of `source`, passed through `convert` by its first reader. It cannot be cancelled.

    `what` names it in a timeout.
    """

    def __init__(
        self, source: concurrent.futures.Future[Any], convert: Callable[[Any], T], what: str
    ) -> None:
        self._source = source
        self._convert = convert
        self._what = what
        # The source keeps its callbacks, and a cycle would keep a large result alive.
        waiting = [self]
        source.add_done_callback(lambda _: waiting.pop()._take())

    def cancel(self, msg: object = None) -> bool:
        return False

    def _take(self) -> None:
        if (error := self._source.exception()) is None:
            self._settle((ENCODED, None))
        else:
            self._fail(error)

    def _block(self, timeout: float | None) -> None:
        try:
            self._source.exception(timeout)
        except TimeoutError:
            raise TimeoutError(f"Timed out after {timeout:g} s waiting for {self._what}.") from None
        self._take()  # The source wakes its waiters before it runs its callbacks.

    def _describe(self) -> str:
        return self._what

    def _decode(self, encoded: Any) -> Outcome:
        try:
            return VALUE, self._convert(self._source.result())
        except Exception as error:
            return ERROR, error
