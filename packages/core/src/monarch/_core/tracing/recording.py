"""Record this process's part of a timeline and send it to the process that asked.

A `Recording` starts wherever it is unpickled, and it rides on every call sent
while it lasts, so a proc spawned in the middle of a trace joins by itself. The
record of a call leaves before its reply, so a later crash loses none.

Threading: any thread. `_lock` guards starting and finishing; the queues rely on
the atomicity of `deque` and `dict`.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Process = tuple[str, int]  # host name and pid

_KEY = "monarch.trace"
_STEPS_PER_MESSAGE = 512

#: Functions that return once all work a plugin has issued has run.
settle_hooks: list[Callable[[], None]] = []


class Sent(NamedTuple):
    """Where and when a call was sent."""

    process: Process
    thread: str
    time: int
    serial: int


class Record(NamedTuple):
    """A stretch of work, in nanoseconds on its own host's clock."""

    process: Process
    thread: str
    category: str
    name: str
    start: int
    end: int
    details: dict[str, Any] | None = None
    sent: Sent | None = None


def this_process() -> Process:
    return os.uname().nodename, os.getpid()


def _this_thread() -> str:
    thread = threading.current_thread()
    return f"{thread.name} {thread.native_id}"


class Recording:
    """One trace, as one process takes part in it."""

    def __init__(self, name: str, port: Any) -> None:
        self.name = name
        self._port = port
        self._process = this_process()
        self._serials = itertools.count()
        self._unsent: deque[Record] = deque()
        self._running: dict[int, Record] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return start, (self.name, self._port)

    def step(self, name: str, start: int, end: int, category: str = "tensor") -> None:
        self._unsent.append(Record(self._process, _this_thread(), category, name, start, end))
        if len(self._unsent) >= _STEPS_PER_MESSAGE:
            self.flush()

    def flush(self) -> None:
        records = []
        # Sent under the lock, so that `finish` cannot overtake another thread's records.
        with _lock:
            while self._unsent:
                records.append(self._unsent.popleft())
            if records and active is self:
                self._port.send(records)

    def sending(self) -> Sent:
        return Sent(self._process, _this_thread(), time.time_ns(), next(self._serials))

    @contextmanager
    def handling(self, name: str, rank: int, sent: Sent | None) -> Iterator[None]:
        details: dict[str, Any] = {"rank": rank}
        serial = next(self._serials)
        self._running[serial] = Record(
            self._process, _this_thread(), "endpoint", name, time.time_ns(), 0, details, sent
        )
        try:
            yield
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            with _lock:
                if record := self._running.pop(serial, None):
                    self._unsent.append(record._replace(end=time.time_ns()))
            self.flush()

    def finish(self) -> None:
        """Send what is left, calls still running included, then this process's name."""
        with _lock:
            now = time.time_ns()
            while self._running:
                _, record = self._running.popitem()
                details = {**(record.details or {}), "unfinished": True}
                self._unsent.append(record._replace(end=now, details=details))
            self.flush()
            self._port.send(self._process)


active: Recording | None = None
_finished: deque[str] = deque(maxlen=256)  # a straggling call must not start one again
_lock = threading.RLock()


def start(name: str, port: Any) -> Recording | None:
    """Begin recording, unless this trace has begun or ended here already."""
    global active
    from monarch.actor import extension

    with _lock:
        if name in _finished:
            return None
        if active is None or active.name != name:
            port.return_undeliverable = False
            if active is None:
                extension.annotators.append(_annotate)
                extension.interceptors.append(_intercept)
            if _flush not in extension.at_exit:
                extension.at_exit.append(_flush)
            active = Recording(name, port)
        return active


def finish(name: str) -> Process | None:
    """End a recording; return the mark that follows its last record, if it ran here."""
    global active
    from monarch.actor import extension

    with _lock:
        _finished.append(name)
        if active is None or active.name != name:
            return None
        extension.annotators.remove(_annotate)
        extension.interceptors.remove(_intercept)
        active.finish()
        active = None
        return this_process()


def step_recorder() -> Callable[[str, int, int], None] | None:
    """Return `record(name, start_ns, end_ns)` while a trace runs, and otherwise None.

    Times are from `time.time_ns`. The step appears on the thread that records it.
    """
    recording = active
    return None if recording is None else recording.step


def _flush() -> None:
    if recording := active:
        recording.flush()


def _annotate(endpoint: object) -> dict[str, Any] | None:
    recording = active
    return None if recording is None else {_KEY: (recording, recording.sending())}


@contextmanager
def _intercept(call: Any) -> Iterator[None]:
    recording = active
    if recording is None or call.actor_name == _KEY or not call.method:
        yield
        return
    theirs, sent = call.annotations.get(_KEY, (None, None))
    name = f"{call.actor_name}.{call.method}"
    with recording.handling(name, call.rank, sent if theirs is recording else None):
        yield
