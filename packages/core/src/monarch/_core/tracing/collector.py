"""Start a recording on every live proc, and gather the records at the end.

Threading: a `Collector` belongs to the thread that made it, which it blocks.
"""

from __future__ import annotations

import time
import uuid
import warnings
from typing import Any

from monarch._core.tracing import recording
from monarch._core.tracing.recording import Process, Record, Recording
from monarch._core.tracing.timeline import Event, trace_events
from monarch.actor import Actor, Channel, SupervisionError, endpoint, extension

_PINGS = 5


class Recorder(Actor):
    """Answers for one proc on a thread of its own, whatever the other actors are doing."""

    @endpoint
    def join(self, started_by_unpickling: Recording | None) -> None:
        """The argument does the work."""

    @endpoint
    def finish(self, name: str) -> Process | None:
        return recording.finish(name)

    @endpoint
    def now(self) -> int:
        return time.time_ns()


class Collector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._name = uuid.uuid4().hex
        self._port, self._inbox = Channel[Any].open()
        self._labels: dict[Process, str] = {recording.this_process(): "controller"}
        self._recorders: dict[Any, Any] = {}  # by the address of each proc mesh's first proc
        self._late: set[str] = set()

    def start(self) -> None:
        ours = recording.start(self._name, self._port)
        self._ask(self._new_recorders(), "join", ours)

    def finish(self) -> list[Event]:
        marks: set[Process] = set()
        ahead = {recording.this_process()[0]: 0}
        try:
            self._new_recorders()
            asked = list(self._recorders.values())
            # A proc that is still recording may spawn more, which then record too.
            while asked:
                for recorder, mark in self._ask(asked, "finish", self._name):
                    if mark is not None:
                        marks.add(mark)
                        if mark[0] not in ahead:
                            ahead[mark[0]] = self._clock_lead(recorder)
                asked = self._new_recorders()
        finally:
            marks.add(recording.finish(self._name) or recording.this_process())
            for recorders in self._recorders.values():
                recorders.stop()
        records: list[Record] = []
        while marks:
            try:
                message = extension.block_on(self._inbox.recv(), self._timeout)
            except TimeoutError:
                self._late.update(self._labels.get(mark, str(mark)) for mark in marks)
                break
            if isinstance(message, list):
                records += message
            else:
                marks.discard(message)
        if self._late:
            warnings.warn(
                f"The trace may lack the latest work of {', '.join(sorted(self._late))}: no "
                f"answer in {self._timeout:g} s. `monarch stacks` shows where a proc is stuck.",
                stacklevel=4,
            )
        return trace_events(records, self._labels, ahead)

    def _new_recorders(self) -> list[Any]:
        procs = extension.block_on(extension.live_procs(), self._timeout)
        for proc in sorted(procs, key=lambda proc: (proc.mesh, proc.uid, proc.rank)):
            self._labels.setdefault((proc.hostname, proc.pid), f"{proc.mesh} rank {proc.rank}")
        new = []
        for mesh in extension.block_on(extension.live_proc_meshes(), self._timeout):
            key = extension.addresses_of(mesh)[0]
            if key not in self._recorders:
                self._recorders[key] = extension.spawn_service(mesh, "monarch.trace", Recorder)
                new.append(self._recorders[key])
        return new

    def _ask(self, meshes: list[Any], method: str, argument: object) -> list[tuple[Any, Any]]:
        """Call each recorder by itself, so that a dead or stuck one hides no other."""
        recorders = [
            mesh.flatten("rank").slice(rank=rank) for mesh in meshes for rank in range(len(mesh))
        ]
        calls = [getattr(recorder, method).call_one(argument) for recorder in recorders]
        deadline = time.monotonic() + self._timeout
        replies = []
        for recorder, call in zip(recorders, calls, strict=True):
            try:
                replies.append(
                    (recorder, extension.block_on(call, max(deadline - time.monotonic(), 0)))
                )
            except TimeoutError:
                self._late.add("proc {1} on {0}".format(*extension.addresses_of(recorder)[0]))
            except SupervisionError:
                pass  # It has ended, and sent the record of each call as it went.
        return replies

    def _clock_lead(self, recorder: Any) -> int:
        """Estimate a host's clock against ours from the quickest of a few round trips."""
        trips = []
        for _ in range(_PINGS):
            before = time.time_ns()
            try:
                theirs = extension.block_on(recorder.now.call_one(), self._timeout)
            except (TimeoutError, SupervisionError):
                break
            after = time.time_ns()
            trips.append((after - before, theirs - (before + after) // 2))
        return int(min(trips, default=(0, 0))[1])
