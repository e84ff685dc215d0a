"""The errors that a call can end in, and how an exception crosses to its caller."""

from __future__ import annotations

import marshal
import os
import traceback
from typing import Any

from monarch import transport
from monarch._core.runtime import slot
from monarch.transport import dumps, loads

_OUR_FILES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), transport.__file__)
)


class ActorError(Exception):
    """An endpoint raised, or returned what cannot be sent. The actor lives on.

    `exception` is the original, or a stand-in with its type's name and its text.
    """

    __module__ = "monarch.actor"

    def __init__(
        self,
        exception: BaseException,
        message: str = "A remote actor call has failed.",
        remote_traceback: str | None = None,
    ) -> None:
        super().__init__(exception)
        self.exception = exception
        self.message = message
        self.remote_traceback = remote_traceback or format_error(exception)

    @property
    def exception_formatted(self) -> str:
        return self.remote_traceback

    def _acknowledge(self) -> None:
        """An actor that passes on a failure to the program has told the program of it."""
        if isinstance(self.exception, ActorError | SupervisionError):
            self.exception._acknowledge()

    def __str__(self) -> str:
        return (
            f"{self.message}\n Traceback of where the remote call failed (most recent call last):\n"
            + self.remote_traceback.removeprefix("Traceback (most recent call last):\n")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_error, (pack_error(self.exception, self.remote_traceback), self.message)


class SupervisionError(RuntimeError):
    """The actor that was called has failed or was stopped."""

    __module__ = "monarch.actor"
    _view: Any = None

    def _acknowledge(self) -> None:
        """The program has now seen this failure, so it need not be interrupted for it."""
        if self._view is not None and slot.current is not None:
            slot.current.supervisor.acknowledge(*self._view)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"_view": self._view}


class UnsendableError(Exception):
    """Stands in for an exception that could not be pickled or rebuilt."""


def format_error(error: BaseException) -> str:
    """Return a traceback that shows the user's frames and not the runtime's."""
    report = traceback.TracebackException.from_exception(error)
    left = [report]
    while left:
        part = left.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OUR_FILES)]
        left += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(report.format()).rstrip()


def pack_error(error: BaseException, text: str | None = None) -> bytes:
    """Return bytes from which `unpack_error` can always make an error."""
    try:
        pickled = dumps(error)
    except Exception:
        pickled = (b"", None)
    try:
        message = str.__str__(str(error))  # Not a subclass, which `marshal` refuses.
    except Exception:
        message = "<its __str__ raised>"
    return marshal.dumps((text or format_error(error), type(error).__name__, message, *pickled))


def error_text(packed: bytes) -> str:
    """Return a packed error's traceback, without running any user code."""
    return str(marshal.loads(packed)[0])


def unpack_exception(packed: bytes) -> BaseException:
    _, name, message, body, buffers = marshal.loads(packed)
    try:
        exception = loads(body, buffers and [memoryview(bytearray(part)) for part in buffers])
    except Exception:
        exception = None
    if isinstance(exception, BaseException):
        return exception
    stand_in: BaseException = type(name, (UnsendableError,), {})(message)
    return stand_in


def unpack_error(packed: bytes, message: str) -> ActorError:
    return ActorError(unpack_exception(packed), message, error_text(packed))
