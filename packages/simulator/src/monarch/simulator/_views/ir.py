"""Export a timeline as graphs of commands and of storage lifetimes, for other tools to read.

Threading: reads a timeline that nothing is changing.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._model.timeline import Timeline

VERSION = 1


@dataclass(frozen=True)
class Command:
    """A task on `devices`, a group of like ranks led by `worker_rank`. Times are in µs."""

    worker_rank: int
    stream_name: str
    command_id: int
    command_name: str
    devices: list[int]
    control_dependencies: list[int]
    traceback: list[str]
    duration: float
    start: float
    key: str


@dataclass(frozen=True)
class StorageEvent:
    """`event` is "create" or "delete"; `command_id` is the command that made the storage."""

    event: str
    worker_rank: int
    stream_name: str
    command_id: int
    storage_id: int
    size: int
    time: float


@dataclass
class IRGraph:
    """What ran where (`control_dag`), and what memory it held (`data_dag`)."""

    control_dag: list[Command] = field(default_factory=list)
    data_dag: list[StorageEvent] = field(default_factory=list)
    version: int = VERSION

    def export_dag_json(self, path: str | os.PathLike[str]) -> None:
        """Write both graphs. Each group's ranks are listed once, under `devices`."""
        content = {
            "version": self.version,
            "devices": {command.worker_rank: command.devices for command in self.control_dag},
            "control_dag": [
                {name: value for name, value in vars(command).items() if name != "devices"}
                for command in self.control_dag
            ],
            "data_dag": [asdict(event) for event in self.data_dag],
        }
        Path(path).write_text(json.dumps(content), encoding="utf-8")


# Saved graphs name these classes, so they must carry the path that is kept for ever.
Command.__module__ = StorageEvent.__module__ = IRGraph.__module__ = "monarch.simulator"


def make_ir(timeline: Timeline, each_rank: bool) -> IRGraph:
    graph = IRGraph()
    for ranks, record in timeline.records.listed(each_rank):
        previous: dict[str, int] = {}
        for task in record.tasks:
            after = {previous.get(task.stream), task.after} - {None, task.origin.command}
            previous[task.stream] = task.origin.command
            graph.control_dag.append(
                Command(
                    worker_rank=ranks[0],
                    stream_name=task.stream,
                    command_id=task.origin.command,
                    command_name=task.name,
                    devices=ranks,
                    control_dependencies=sorted(c for c in after if c is not None),
                    traceback=[str(frame) for frame in task.origin.frames],
                    duration=(task.end - task.ready) * 1e6,
                    start=task.ready * 1e6,
                    key=task.key,
                )
            )
        graph.data_dag += [
            StorageEvent(
                event="create" if event.change > 0 else "delete",
                worker_rank=ranks[0],
                stream_name=event.stream,
                command_id=event.origin.command,
                storage_id=event.storage.id,
                size=event.storage.nbytes,
                time=event.time * 1e6,
            )
            for event in timeline.device_memory(record)
        ]
    return graph
