"""Sum a timeline up: how long, whether it fits, and where each group of ranks spends its time.

Threading: reads a timeline that nothing is changing.
"""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .._model.records import MemoryEvent, Record
from .._model.timeline import Timeline
from .text import format_bytes, format_ranks, format_seconds

HEADINGS = ("Ranks", "Compute", "Exposed comm", "Idle", "FLOP utilisation", "Peak memory")


class OutOfMemoryWarning(UserWarning):
    """The simulated program needs more memory than the device has."""


@dataclass(frozen=True)
class GroupReport:
    """Figures for each of `ranks`. The three times add up to the report's `seconds`."""

    ranks: tuple[int, ...] = field(repr=False)
    compute_seconds: float
    exposed_communication_seconds: float
    idle_seconds: float
    flop_utilization: float
    peak_memory_bytes: int

    def cells(self) -> tuple[str, ...]:
        return (
            format_ranks(self.ranks),
            format_seconds(self.compute_seconds),
            format_seconds(self.exposed_communication_seconds),
            format_seconds(self.idle_seconds),
            f"{self.flop_utilization:.1%}",
            format_bytes(self.peak_memory_bytes),
        )


@dataclass(frozen=True, repr=False)
class Report:
    """A prediction. `seconds` and `peak_memory_bytes` are the maximum over ranks."""

    seconds: float
    peak_memory_bytes: int
    groups: tuple[GroupReport, ...]
    hardware: str
    hosts: int
    gpus: int
    device_memory_bytes: int
    end_seconds: float
    out_of_memory: str | None
    opaque_functions: tuple[str, ...]

    @property
    def fits(self) -> bool:
        return self.out_of_memory is None

    def to_dict(self) -> dict[str, Any]:
        """The same figures, ready for `json.dumps`."""
        return {**asdict(self), "fits": self.fits}

    def headline(self) -> str:
        return (
            f"{format_seconds(self.seconds)} on {self.hosts} x {self.gpus} {self.hardware}, "
            f"peak memory {format_bytes(self.peak_memory_bytes)} "
            f"of {format_bytes(self.device_memory_bytes)}"
        )

    def notes(self) -> list[str]:
        notes = [self.out_of_memory] if self.out_of_memory else []
        if self.opaque_functions:
            notes.append(
                f"Priced only by the bytes they take and return: {', '.join(self.opaque_functions)}"
                ". Give their times under [op_seconds] in a hardware file."
            )
        return notes

    def __repr__(self) -> str:
        rows = [HEADINGS, *(group.cells() for group in self.groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join([self.headline(), *lines, *self.notes()])


def make_report(timeline: Timeline, since: float = 0.0) -> Report:
    """Report on the stretch from `since` to the end. Ranks with equal figures share a row."""
    end = timeline.seconds
    limit = int(timeline.hardware.device.memory_bytes)
    rows: dict[tuple[float, float, float, float, int], list[int]] = defaultdict(list)
    overflows: dict[int, tuple[MemoryEvent, int]] = {}
    for record in timeline.records.all():
        peak, overflow = _peak(timeline.device_memory(record), since, limit)
        rows[(*_times(record, since, end), peak)] += record.ranks.tolist()
        if overflow:
            overflows.update(dict.fromkeys(record.ranks.tolist(), overflow))
    groups = tuple(GroupReport(tuple(sorted(ranks)), *row) for row, ranks in rows.items())
    return Report(
        seconds=end - since,
        peak_memory_bytes=max(group.peak_memory_bytes for group in groups),
        groups=groups,
        hardware=timeline.hardware.name,
        hosts=timeline.hosts,
        gpus=timeline.gpus,
        device_memory_bytes=limit,
        end_seconds=end,
        out_of_memory=_describe(overflows, limit) if overflows else None,
        opaque_functions=tuple(sorted(timeline.opaque)),
    )


def _times(record: Record, since: float, end: float) -> tuple[float, float, float, float]:
    if end <= since:
        return 0.0, 0.0, 0.0, 0.0
    tasks = [task for task in record.tasks if task.end > since]
    compute = _covered(((t.ready, t.end) for t in tasks if t.kind == "compute"), since)
    busy = _covered(((t.ready, t.end) for t in tasks), since)
    ideal = sum(
        t.ideal * (t.end - max(t.ready, since)) / (t.end - t.ready)
        for t in tasks
        if t.end > t.ready
    )
    return compute, max(busy - compute, 0.0), max(end - since - busy, 0.0), ideal / (end - since)


def _covered(spans: Iterable[tuple[float, float]], since: float) -> float:
    """The length of the union of `spans`, from `since` on."""
    total, low, high = 0.0, since, since
    for start, end in sorted(spans):
        if start > high:
            total, low = total + (high - low), start
        high = max(high, end)
    return total + (high - low)


def _peak(
    events: Sequence[MemoryEvent], since: float, limit: int
) -> tuple[int, tuple[MemoryEvent, int] | None]:
    """The most bytes held from `since` on, and the first allocation that did not fit."""
    held = peak = 0
    overflow = None
    for event in events:
        held += event.change * event.storage.nbytes
        settling = since > 0 and event.time <= since
        peak = held if settling else max(peak, held)
        if held > limit and overflow is None:
            overflow = event, held
    return peak, overflow


def _describe(overflows: dict[int, tuple[MemoryEvent, int]], limit: int) -> str:
    rank = min(overflows, key=lambda rank: (overflows[rank][0].time, rank))
    event, held = overflows[rank]
    text = (
        f"Out of memory on ranks {format_ranks(sorted(overflows))}: at "
        f"{format_seconds(event.time)}, allocating {format_bytes(event.storage.nbytes)} takes rank "
        f"{rank} to {format_bytes(held)}, which exceeds the device's {format_bytes(limit)}."
    )
    for frame in event.origin.frames[:3]:
        source = linecache.getline(frame.filename, frame.line).strip()
        text += f"\n  {frame}" + (f"\n    {source}" if source else "")
    return text
