"""Keep this process's named timers.

Threading: any thread may call anything. `_lock` guards the tables and is never
held while waiting for a GPU, so a reader cannot stall a `stop`.
"""

import copy
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from monarch.timer._samples import Samples

_log = logging.getLogger("monarch.timer")
_lock = threading.Lock()


@dataclass(eq=False)
class _Start:
    thread: int
    mark: Any  # seconds on the CPU clock, or a CUDA event


@dataclass
class _Series:
    """The measurements of one name."""

    samples: Samples = field(default_factory=Samples)
    latest: float = 0.0
    latest_end: Any = None  # the CUDA event that ends the latest span, if one does
    # Bounded by the GPU's launch queue, since each stop collects what has finished.
    in_flight: deque[tuple[Any, Any]] = field(default_factory=deque)

    def collect(self) -> None:
        while self.in_flight and all(event.query() for event in self.in_flight[0]):
            begin, end = self.in_flight.popleft()
            ms = begin.elapsed_time(end)
            self.samples.add(ms)
            if end is self.latest_end:
                self.latest = ms


@dataclass
class _State:
    series: dict[str, _Series] = field(default_factory=dict)
    starts: dict[tuple[str, bool], list[_Start]] = field(default_factory=dict)
    warned: bool = False


_state = _State()


def _name(name: str | None) -> str:
    return "default" if name is None else name


def _on_cuda(use_cpu: bool) -> bool:
    if use_cpu:
        return False
    import torch

    if torch.cuda.is_available():
        return True
    if not _state.warned:
        _state.warned = True
        _log.warning("CUDA not available, falling back to CPU timing. Pass use_cpu=True to say so.")
    return False


def _mark(cuda: bool) -> Any:
    if not cuda:
        return perf_counter()
    import torch

    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _record(state: _State, name: str, cuda: bool, begin: Any, end: Any) -> None:
    with _lock:
        series = state.series.get(name)
        if series is None:
            series = state.series[name] = _Series()
        if cuda:
            series.in_flight.append((begin, end))
            series.latest_end = end
            series.collect()
        else:
            series.latest, series.latest_end = (end - begin) * 1000, None
            series.samples.add(series.latest)


def _finished(only: str | None = None) -> dict[str, tuple[Samples, float]]:
    """Wait for spans the GPU is still in; return each name's samples and latest value."""
    with _lock:
        chosen = {name: s for name, s in _state.series.items() if only in (None, name)}
        events = [event for s in chosen.values() for span in s.in_flight for event in span]
    for event in events:
        event.synchronize()
    with _lock:
        for series in chosen.values():
            series.collect()
        return {name: (copy.deepcopy(s.samples), s.latest) for name, s in chosen.items()}


def all_samples() -> dict[str, Samples]:
    """Return a copy of everything this process has measured."""
    return {name: samples for name, (samples, _) in _finished().items()}


class ExecutionTimer:
    """Named timers shared by the whole process.

    A span is timed with CUDA events on the current stream when CUDA is available
    and `use_cpu` is false, and with `time.perf_counter` otherwise. Stopping never
    waits for the GPU; the methods that read results do.
    """

    @classmethod
    @contextmanager
    def time(cls, name: str | None = None, use_cpu: bool = False) -> Iterator[None]:
        """Time a block, even one that raises. Safe in tasks that interleave."""
        state, cuda = _state, _on_cuda(use_cpu)
        begin = _mark(cuda)
        try:
            yield
        finally:
            _record(state, _name(name), cuda, begin, _mark(cuda))

    @classmethod
    def start(cls, name: str | None = None, use_cpu: bool = False) -> None:
        """Open a span. Spans of one name nest, last in, first out."""
        cuda = _on_cuda(use_cpu)
        start = _Start(threading.get_ident(), _mark(cuda))
        with _lock:
            _state.starts.setdefault((_name(name), cuda), []).append(start)

    @classmethod
    def stop(cls, name: str | None = None, use_cpu: bool = False) -> None:
        """Close this thread's newest open span of that name, or else another thread's."""
        name, cuda = _name(name), _on_cuda(use_cpu)
        end, thread = _mark(cuda), threading.get_ident()
        with _lock:
            state = _state
            starts = state.starts.get((name, cuda))
            if not starts:
                raise AssertionError(
                    f"No {'CUDA' if cuda else 'CPU'} start time found for {name!r}. Call "
                    f"ExecutionTimer.start({name!r}, use_cpu={use_cpu}) before each stop."
                )
            start = next((s for s in reversed(starts) if s.thread == thread), starts[-1])
            starts.remove(start)
        _record(state, name, cuda, start.mark, end)

    @classmethod
    def reset(cls) -> None:
        """Forget all measurements and all open spans."""
        global _state
        with _lock:
            _state = _State()

    @classmethod
    def summary(cls) -> dict[str, dict[str, float]]:
        """Return `count`, `mean_ms`, `total_ms`, `min_ms` and `max_ms` for each name."""
        return {name: samples.summary() for name, samples in all_samples().items()}

    @classmethod
    def percentiles(
        cls, name: str | None = None, percents: Iterable[float] = (50, 90, 99)
    ) -> dict[float, float]:
        """Return milliseconds by percentile, each within 0.5% of a measured value."""
        name = _name(name)
        found = _finished(name).get(name)
        if found is None:
            raise KeyError(f"Nothing was timed as {name!r}. Timers: {sorted(all_samples())}.")
        return {percent: found[0].percentile(percent) for percent in percents}

    @classmethod
    def get_latest_measurement(cls, name: str | None = None) -> float:
        """Return the last span's milliseconds; 0.0, with a warning, if there was none."""
        name = _name(name)
        found = _finished(name).get(name)
        if found is None:
            _log.warning("No measurements found for %r.", name)
            return 0.0
        return found[1]
