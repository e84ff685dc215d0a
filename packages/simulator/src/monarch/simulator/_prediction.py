"""Give the answers that a timeline holds, whether it came from a program or from a history.

Threading: any thread; `_settled` keeps the timeline still while it is read.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ._model.steps import Origin
from ._model.timeline import Timeline
from ._views.page import Page, make_page
from ._views.report import OutOfMemoryWarning, Report, make_report
from ._views.snapshot import write_memory_snapshot
from ._views.trace import write_trace

PathLike = str | os.PathLike[str]
# A trace lists every rank of a mesh this small, and groups of like ranks of a larger one.
MOST_LISTED_RANKS = 16


class Prediction:
    """What a simulated run shows: a report, a page, a trace and a memory snapshot."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._each_rank = timeline.hosts * timeline.gpus <= MOST_LISTED_RANKS
        self._trace_devices = True
        self._controller: Sequence[tuple[str, Origin]] = ()

    def report(self, since: Report | None = None) -> Report:
        """Time and memory so far, or `since` an earlier report. Warns if a device overflows."""
        with self._settled() as timeline:
            report = make_report(timeline, _start(since))
        if report.out_of_memory:
            warnings.warn(report.out_of_memory, OutOfMemoryWarning, stacklevel=2)
        return report

    def display(self, since: Report | None = None) -> Page:
        """A self-contained HTML timeline. A notebook shows it; elsewhere, use its `save(path)`."""
        with self._settled() as timeline:
            return make_page(timeline, make_report(timeline, _start(since)))

    def save_trace(self, path: PathLike) -> None:
        """Write a trace for ui.perfetto.dev."""
        with self._settled() as timeline:
            write_trace(
                timeline,
                writable(path),
                each_rank=self._each_rank,
                devices=self._trace_devices,
                controller=self._controller,
            )

    def save_memory_snapshot(self, path: PathLike) -> None:
        """Write a snapshot for pytorch.org/memory_viz."""
        with self._settled() as timeline:
            write_memory_snapshot(timeline, writable(path))

    @contextmanager
    def _settled(self) -> Iterator[Timeline]:
        yield self._timeline


def writable(path: PathLike) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _start(since: Report | None) -> float:
    if since is not None and not isinstance(since, Report):
        raise TypeError(f"since must be an earlier result of report(), not {since!r}.")
    return since.end_seconds if since else 0.0
