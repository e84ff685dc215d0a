"""Write a timeline in the Chrome trace format, which Perfetto opens.

Threading: reads a timeline that nothing is changing.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from .._model.records import Record
from .._model.steps import Origin
from .._model.timeline import Timeline
from .text import format_ranks

Event = dict[str, Any]


def write_trace(
    timeline: Timeline,
    path: str | os.PathLike[str],
    *,
    each_rank: bool = False,
    devices: bool = True,
    controller: Iterable[tuple[str, Origin]] = (),
) -> None:
    """`controller` names the commands to draw at their issue times, in process 0."""
    shown = timeline.records.listed(each_rank) if devices else []
    events = [_controller_events(controller)]
    for index, (ranks, record) in enumerate(shown):
        name = f"Device {index}" + ("" if ranks == [index] else f" [{format_ranks(ranks)}]")
        events.append(_device_events(timeline, record, index + 1, name))
    # Written an event at a time: a long trace is several times larger as objects than as text.
    with open(path, "w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
        for count, event in enumerate(event for process in events for event in process):
            file.write((",\n" if count else "") + json.dumps(event))
        file.write("\n]}\n")


def _name(what: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _span(name: str, pid: int, tid: int, start: float, end: float, origin: Origin) -> Event:
    return {
        "ph": "X",
        "cat": "compute",
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start * 1e6,
        "dur": (end - start) * 1e6,
        "args": {"cbid": origin.command, "stack": [str(frame) for frame in origin.frames]},
    }


def _controller_events(commands: Iterable[tuple[str, Origin]]) -> Iterator[Event]:
    yield _name("process", 0, 0, "Controller")
    previous = 0.0
    for name, origin in commands:
        yield _span(name, 0, 0, previous, origin.issued, origin)
        previous = origin.issued


def _device_events(timeline: Timeline, record: Record, pid: int, name: str) -> Iterator[Event]:
    yield _name("process", pid, 0, name)
    threads = {stream: tid for tid, stream in enumerate(record.clocks)}
    for stream, tid in threads.items():
        yield _name("thread", pid, tid, stream)
    for task in record.tasks:
        event = _span(task.name, pid, threads[task.stream], task.start, task.end, task.origin)
        event["args"].update(
            kind=task.kind, key=task.key, waited_us=(task.ready - task.start) * 1e6
        )
        yield event
    held = 0
    for change in timeline.device_memory(record):
        held += change.change * change.storage.nbytes
        args = {"allocated": held / 1e6}
        yield {"ph": "C", "name": "memory", "pid": pid, "ts": change.time * 1e6, "args": args}
