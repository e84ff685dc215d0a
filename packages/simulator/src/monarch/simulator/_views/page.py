"""Draw a timeline as one HTML page with no script and no outside resource.

Everything a program supplies is escaped. Threading: reads a timeline that nothing is changing.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib import resources
from pathlib import Path

from .._model.records import MemoryEvent, Record, Task
from .._model.timeline import Timeline
from .report import HEADINGS, Report
from .text import format_bytes, format_ranks, format_seconds

_MOST_GROUPS = 32
# Marks per stream. Neighbours too short to see even when zoomed in are drawn as one.
_RESOLUTION = 4000


class Page(str):
    """The text of an HTML page, which a notebook shows inline."""

    __slots__ = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self, encoding="utf-8")

    def _repr_html_(self) -> str:
        return self.partition("<body>")[2].rpartition("</body>")[0]

    def __repr__(self) -> str:
        return "<HTML timeline: use .save(path) outside a notebook>"


@dataclass
class _Mark:
    start: float
    end: float
    kind: str
    task: Task
    count: int = 1


def make_page(timeline: Timeline, report: Report) -> Page:
    """Draw the stretch of `timeline` that `report` covers."""
    style = (resources.files(__package__) / "page.css").read_text(encoding="utf-8")
    chart = _Chart(timeline, report)
    by_rank = {int(record.ranks[0]): record for record in timeline.records.all()}
    groups = report.groups[:_MOST_GROUPS]
    notes = report.notes()
    if len(groups) < len(report.groups):
        notes.append(f"Showing {len(groups)} of {len(report.groups)} groups. The trace has all.")
    rows = ["".join(f"<th>{heading}</th>" for heading in HEADINGS)]
    rows += ["".join(f"<td>{escape(cell)}</td>" for cell in group.cells()) for group in groups]
    legend = {"compute": "compute", "communication": "communication", "wait": "waiting"}
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        "<title>Simulated timeline</title></head><body>",
        f'<style>{style}</style><form class="msim"><h1>{escape(report.headline())}</h1>',
        "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>",
        *(f"<pre>{escape(note)}</pre>" for note in notes),
        '<div class="bar">',
        *(f'<span class="{kind}"><i></i>{word}</span>' for kind, word in legend.items()),
        '<span class="memory"><i></i>memory</span><span class="zoom">Zoom',
        *(
            f'<label><input type="radio" name="z" value="{n}"{" checked" * (n == 1)}>{n}×</label>'
            for n in (1, 8, 64)
        ),
        '</span></div><div class="scroll"><div class="chart">',
        chart.axis(),
    ]
    for group in groups:
        parts.append(f"<h2>Ranks {format_ranks(group.ranks)}</h2>")
        parts += chart.rows(by_rank[group.ranks[0]], group.peak_memory_bytes)
    return Page("\n".join([*parts, "</div></div></form></body></html>\n"]))


class _Chart:
    def __init__(self, timeline: Timeline, report: Report) -> None:
        self._timeline, self._report = timeline, report
        self._since = report.end_seconds - report.seconds
        self._length = report.seconds or 1.0

    def _percent(self, time: float) -> float:
        return max(time - self._since, 0.0) / self._length * 100

    def axis(self) -> str:
        power = 10 ** math.floor(math.log10(self._length / 10))
        step = next(n * power for n in (1, 2, 5, 10, 20) if n * power * 10 >= self._length)
        ticks = "".join(
            f'<svg x="{n * step / self._length:.4%}"><line y1="0" y2="20"/>'
            f'<text x="4" y="14">{format_seconds(n * step)}</text></svg>'
            for n in range(math.ceil(self._length / step - 0.5))
        )
        return _row("axis", "", f"<svg>{ticks}</svg>")

    def rows(self, record: Record, peak: int) -> Iterator[str]:
        for stream in record.clocks:
            marks = self._marks([task for task in record.tasks if task.stream == stream])
            boxes = "".join(self._box(mark, index) for index, mark in enumerate(marks))
            yield _row("stream", stream, f"<svg>{''.join(self._backdrop(marks))}{boxes}</svg>")
        curve = self._curve(self._timeline.device_memory(record))
        yield _row("memory", f"peak {format_bytes(peak)}", curve)

    def _marks(self, tasks: Sequence[Task]) -> list[_Mark]:
        least = self._length / _RESOLUTION
        marks: list[_Mark] = []
        for task in tasks:
            pieces = (task.start, task.ready, "wait"), (task.ready, task.end, task.kind)
            for start, end, kind in pieces:
                if end <= max(start, self._since):
                    continue
                last = marks[-1] if marks else None
                if last and last.kind == kind and end - last.start < least:
                    last.end, last.count = max(last.end, end), last.count + 1
                else:
                    marks.append(_Mark(start, end, kind, task))
        return marks

    def _backdrop(self, marks: Sequence[_Mark]) -> Iterator[str]:
        """Solid bars under runs of marks, which look pale when each is thinner than a pixel."""
        runs: list[_Mark] = []
        for mark in marks:
            if runs and runs[-1].kind == mark.kind and mark.start <= runs[-1].end:
                runs[-1].end = mark.end
            else:
                runs.append(replace(mark))
        return (f'<rect {self._place(run)} height="100%"/>' for run in runs)

    def _place(self, mark: _Mark) -> str:
        left, right = self._percent(mark.start), self._percent(mark.end)
        return f'class="{mark.kind}" x="{left:.4f}%" width="{right - left:.4f}%"'

    def _box(self, mark: _Mark, index: int) -> str:
        task = mark.task
        name = task.name if mark.kind == task.kind else f"{task.name}: waiting for other ranks"
        if mark.count > 1:
            name += f" and {mark.count - 1} more"
        details = [name, format_seconds(mark.end - mark.start), task.key]
        tip = "\n".join(filter(None, [*details, *map(str, task.origin.frames[:1])]))
        return (
            f"<svg {self._place(mark)}><title>{escape(tip)}</title>"
            f'<rect class="{"odd" * (index % 2)}" width="100%" height="100%"/>'
            f'<text x="8" y="14">{escape(name)}</text></svg>'
        )

    def _curve(self, events: Sequence[MemoryEvent]) -> str:
        # Each column keeps its highest and its last value, so no spike is lost.
        columns: dict[int, tuple[int, int]] = {}
        held = 0
        for event in events:
            held += event.change * event.storage.nbytes
            x = int(self._percent(event.time) / 100 * _RESOLUTION)
            earlier = 0 if event.time < self._since else columns.get(x, (0, 0))[0]
            columns[x] = max(earlier, held), held
        top = max(self._report.peak_memory_bytes, 1) * 1.05

        def y(nbytes: int) -> str:
            return f"{100 - 100 * nbytes / top:.2f}"

        path = "".join(f"H{x}V{y(high)}H{x + 1}V{y(last)}" for x, (high, last) in columns.items())
        limit = y(self._report.device_memory_bytes)
        line = f'<line class="limit" x2="{_RESOLUTION}" y1="{limit}" y2="{limit}"/>'
        return (
            f'<svg viewBox="0 0 {_RESOLUTION} 100" preserveAspectRatio="none">'
            f'<title>memory</title><path d="M0 100{path}H{_RESOLUTION}V100Z"/>'
            f"{'' if self._report.fits else line}</svg>"
        )


def _row(kind: str, name: str, drawing: str) -> str:
    return f'<div class="row {kind}"><div class="name">{escape(name)}</div>{drawing}</div>'
