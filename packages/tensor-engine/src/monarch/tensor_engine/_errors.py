"""Define the errors that come back from a mesh.

Threading: plain values.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from traceback import FrameSummary, format_list
from typing import Any, NamedTuple

from monarch.tensor_engine._sites import frames_of


class Failure(NamedTuple):
    """An exception on a rank, as plain data. The least in order is the earliest."""

    position: int  # how many commands came before the one that failed
    rank: int
    site: int
    name: str  # of the op
    message: str  # such as "ValueError: too big"
    frames: tuple[tuple[str, int, str, str], ...]  # file, line number, function, source
    pickled: bytes = b""  # the exception, if it could be pickled


class RemoteException(Exception):
    """A command failed on a worker, and what was fetched depends on it."""

    def __init__(
        self,
        exception: BaseException,
        controller_frames: Sequence[FrameSummary] = (),
        worker_frames: Sequence[FrameSummary] = (),
        rank: int = 0,
        message: str | None = None,
    ) -> None:
        self.exception = exception
        self.controller_frames = list(controller_frames)
        self.worker_frames = list(worker_frames)
        self.rank = rank
        self.message = message or f"{type(exception).__name__}: {exception}"
        self.worker_error_string = "".join(format_list(self.worker_frames)) + self.message
        super().__init__(
            f"A remote function has failed asynchronously on rank {rank}.\n"
            "Traceback of where it was issued on the controller (most recent call last):\n"
            f"{''.join(format_list(self.controller_frames))}"
            "Traceback of where it failed on the worker (most recent call last):\n"
            f"{self.worker_error_string}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        frames = (self.controller_frames, self.worker_frames)
        plain = [
            [FrameSummary(f.filename, f.lineno, f.name, line=f.line) for f in s] for s in frames
        ]
        return type(self), (self.exception, *plain, self.rank, self.message)

    @classmethod
    def of(cls, failure: Failure) -> RemoteException:
        try:
            exception = pickle.loads(failure.pickled)
        except Exception:
            # Its class may exist only on the worker. The text is all there either way.
            exception = RuntimeError(failure.message)
        frames = [FrameSummary(*frame[:3], line=frame[3]) for frame in failure.frames]
        message = f"{failure.message}\n(while running {failure.name})"
        return cls(exception, frames_of(failure.site), frames, failure.rank, message)


class DeviceException(Exception):
    """The mesh itself was lost: a worker died, or the backend broke."""

    def __init__(
        self,
        exception: BaseException | str,
        frames: Sequence[FrameSummary] = (),
        source_actor_id: object = None,
        message: str = "",
    ) -> None:
        self.exception = RuntimeError(exception) if isinstance(exception, str) else exception
        self.frames = list(frames)
        self.source_actor_id = source_actor_id
        self.message = message
        super().__init__(exception, self.frames, source_actor_id, message)

    def __str__(self) -> str:
        heading = f"{self.message}\n" if self.message else ""
        return f"{heading}{''.join(format_list(self.frames))}{self.exception}"
