"""The lists through which plugins take part in calls. An empty list costs nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

before_send: list[Callable[[Any], None]] = []
"""Called with an actor mesh before each message to it, and a proc mesh before its stop."""

annotators: list[Callable[[Any], dict[str, Any] | None]] = []
"""Called with the endpoint; what they return travels with the call."""

interceptors: list[Callable[[Any], AbstractContextManager[Any]]] = []
"""Called with an `IncomingCall`; the context manager surrounds the endpoint's body."""

endpoint_failed: list[Callable[[BaseException], None]] = []
"""Called on the actor's thread with an endpoint's exception, before it is reported."""

proc_lost: list[Callable[[tuple[str, str], str, bool], None]] = []
"""Called with a proc's address, the cause and whether it was stopped. They must not block."""

at_exit: list[Callable[[], None]] = []
"""Called before the runtime shuts down, in the client and in procs."""


def run_all(callbacks: Iterable[Callable[..., object]], *args: object) -> None:
    """Call each one. One that raises is reported and does not stop the rest."""
    for callback in tuple(callbacks):
        try:
            callback(*args)
        except Exception:
            sys.excepthook(*sys.exc_info())
