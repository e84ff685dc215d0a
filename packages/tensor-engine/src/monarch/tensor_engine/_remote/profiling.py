"""Run PyTorch's profiler and its CUDA memory recorder on each worker.

Threading: as tensors. The profiler records the CPU work of the stream that starts it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from monarch.tensor_engine._remote.objects import OpaqueObject
from monarch.tensor_engine._remote.remote import remote
from monarch.tensor_engine._worker.groups import current


class Schedule(NamedTuple):
    """Which steps to record, as in `torch.profiler.schedule`."""

    wait: int
    warmup: int
    active: int
    repeat: int = 0
    skip_first: int = 0


def _own_file(directory: str | os.PathLike[str], stem: str, suffix: str) -> Path:
    Path(directory).mkdir(parents=True, exist_ok=True)
    return Path(directory) / f"{stem}_{current.rank}{suffix}"


def _profiler(directory: str, schedule: Schedule | None, args: Any, kwargs: Any) -> Any:
    cycles = itertools.count()

    def export(profiler: Any) -> None:
        cycle = next(cycles)
        path = _own_file(directory, "trace", f"_{cycle}.json" if cycle else ".json")
        profiler.export_chrome_trace(str(path))

    steps = None if schedule is None else torch.profiler.schedule(**schedule._asdict())
    return torch.profiler.profile(*args, on_trace_ready=export, schedule=steps, **kwargs)


class profile:
    """`torch.profiler.profile` on each worker of the active mesh.

    Each writes `trace_<rank>.json` in the directory `on_trace_ready`, on its own host. Later
    cycles of a schedule write `trace_<rank>_<cycle>.json`.
    """

    def __init__(
        self,
        *args: Any,
        on_trace_ready: str | os.PathLike[str],
        schedule: Schedule | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(on_trace_ready, (str, os.PathLike)):
            raise TypeError(f"on_trace_ready must be a directory, not {on_trace_ready!r}.")
        if schedule is not None and not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a monarch.profiler.Schedule, not {schedule!r}.")
        directory = os.fspath(on_trace_ready)
        self._profiler = OpaqueObject(_profiler, directory, schedule, args, kwargs)

    def __enter__(self) -> Self:
        self._profiler.call_method("start", "inspect")
        return self

    def __exit__(self, *exception: object) -> None:
        self._profiler.call_method("stop", "inspect")

    def step(self) -> None:
        """Move the schedule on by one step."""
        self._profiler.call_method("step", "inspect")


@contextlib.contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """Label the workers' ops of this block in their traces."""
    label = OpaqueObject(torch.profiler.record_function, name, args)
    label.call_method("__enter__", "inspect")
    try:
        yield
    finally:
        label.call_method("__exit__", "inspect", None, None, None)


@remote(propagate="inspect")
def record_memory_history(*args: Any, **kwargs: Any) -> None:
    """Start recording CUDA allocations, with `torch.cuda.memory._record_memory_history`."""
    if torch.cuda.is_available():
        torch.cuda.memory._record_memory_history(*args, **kwargs)
    else:
        warnings.warn("This worker has no GPU, so its memory snapshot will be empty.", stacklevel=1)


@remote(propagate="inspect")
def dump_memory_snapshot(*, dir_snapshots: str | os.PathLike[str]) -> None:
    """Make each worker write `snapshot_<rank>.pickle`, for PyTorch's memory viewer."""
    empty: dict[str, Any] = {"segments": [], "device_traces": []}
    snapshot = torch.cuda.memory._snapshot() if torch.cuda.is_available() else empty
    _own_file(dir_snapshots, "snapshot", ".pickle").write_bytes(pickle.dumps(snapshot))
