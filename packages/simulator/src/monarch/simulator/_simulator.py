"""The user's handle on a simulated cluster: its mesh, its options and its files.

Threading: any thread. Simulators share no state.
"""

from __future__ import annotations

import cProfile
import enum
import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch

from monarch.actor.extension import Shape
from monarch.tensor_engine import DeviceMesh, connect

from ._hardware.files import HardwareLike, load_hardware
from ._model.history import History, replay_history, save_history
from ._model.steps import Step
from ._model.timeline import Timeline
from ._model.timing import RuntimeEstimator
from ._prediction import PathLike, Prediction, writable
from ._stream.backend import SimulatedBackend
from ._views.ir import make_ir
from ._views.report import make_report
from ._views.snapshot import write_memory_snapshot
from ._views.trace import write_trace

_Mode = TypeVar("_Mode", bound=enum.Enum)
_MOST_RANKS = 2**24


class SimulatorBackendMode(enum.Enum):
    """Whether to simulate, record a history or both. `SIMULATE_WITH_REPORT_ONLY` writes no file."""

    SIMULATE = enum.auto()
    SIMULATE_WITH_REPORT_ONLY = enum.auto()
    COMMAND_HISTORY = enum.auto()
    EVERYTHING = enum.auto()


class SimulatorTraceMode(enum.Enum):
    """`STREAM_ONLY` issues every command at time 0. The others follow the controller's clock."""

    CONTROLLER_TRACE_ONLY = enum.auto()
    STREAM_ONLY = enum.auto()
    EVERYTHING = enum.auto()


class Simulator(Prediction):
    """A mesh of `hosts` x `gpus` ranks that computes nothing, and predicts time and memory.

    Run a tensor program under `simulator.mesh.activate()`, then call `report()`. `hardware` is
    "a100", "h100", a TOML file, or a profile written by `monarch calibrate`.
    """

    def __init__(
        self,
        hosts: int,
        gpus: int,
        *,
        hardware: HardwareLike = "h100",
        simulate_mode: SimulatorBackendMode | str = "simulate",
        trace_mode: SimulatorTraceMode | str = "stream_only",
        upload_trace: bool = False,
        trace_path: PathLike = "trace.json",
        command_history_path: PathLike = "command_history.pkl",
        group_workers: bool | None = None,
        build_ir: bool = False,
    ) -> None:
        hosts, gpus = _count("hosts", hosts), _count("gpus", gpus)
        if hosts * gpus > _MOST_RANKS:
            raise ValueError(f"hosts x gpus is {hosts * gpus}; the most is {_MOST_RANKS}.")
        if upload_trace:
            raise ValueError("upload_trace needs a service inside Meta. Use display() instead.")
        self._mode = _mode("simulate_mode", SimulatorBackendMode, simulate_mode)
        trace = _mode("trace_mode", SimulatorTraceMode, trace_mode)
        grouped = group_workers is None or group_workers
        super().__init__(Timeline(hosts, gpus, load_hardware(hardware), grouped))
        if group_workers is not None:
            self._each_rank = not group_workers
        self._trace_path = Path(trace_path).absolute()
        self._history_path = Path(command_history_path).absolute()
        self._build_ir = build_ir
        self._numbers = itertools.count()
        records = self._mode.name in ("COMMAND_HISTORY", "EVERYTHING")
        self._history: list[Step] | None = [] if records else None
        self._backend = SimulatedBackend(
            Shape.of({"host": hosts, "gpu": gpus}),
            self._timeline.hardware,
            None if self._mode is SimulatorBackendMode.COMMAND_HISTORY else self._timeline,
            self._history,
            real_clock=trace is not SimulatorTraceMode.STREAM_ONLY,
            on_close=self._write_final_files,
        )
        self._controller = self._backend.issued
        self._trace_devices = trace is not SimulatorTraceMode.CONTROLLER_TRACE_ONLY
        self.mesh: DeviceMesh = connect(self._backend)
        self.runtime: RuntimeEstimator = self._backend.runtime
        # Where programs written for Meta's simulator look for these two.
        self._ctrl = SimpleNamespace(step=self.step, simulator=self)

    @classmethod
    def replay(
        cls, file: PathLike, profile: bool = False, *, hardware: HardwareLike = "h100"
    ) -> Prediction:
        """Simulate a recorded history on `hardware`. `profile` profiles the replay itself."""
        if not profile:
            return Prediction(replay_history(file, hardware))
        profiler = cProfile.Profile()
        timeline = profiler.runcall(replay_history, file, hardware)
        profiler.print_stats("cumulative")
        return Prediction(timeline)

    def step(self) -> tuple[float, float]:
        """Write the next numbered files. Give seconds and peak MB (10^6 bytes) since the start."""
        with self._settled() as timeline:
            self._write_numbered_files()
            report = make_report(timeline)
        return report.seconds, report.peak_memory_bytes / 1e6

    def export_ir(self, path: PathLike) -> None:
        """Write the `IRGraph`: as JSON if `path` ends in `.json`, else with `torch.save`."""
        if not self._build_ir:
            raise AssertionError("Simulator IR does not exist. Pass build_ir=True to Simulator.")
        with self._settled() as timeline:
            graph = make_ir(timeline, self._each_rank)
        if Path(path).suffix == ".json":
            graph.export_dag_json(writable(path))
        else:
            torch.save(graph, writable(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.mesh.exit()

    @contextmanager
    def _settled(self) -> Iterator[Timeline]:
        if not self._backend.closed:
            self.mesh.flush()
        with self._backend.lock:
            self._backend.check()
            yield self._timeline

    def _write_numbered_files(self) -> None:
        if self._mode.name not in ("SIMULATE", "EVERYTHING"):
            return
        number, path = next(self._numbers), writable(self._trace_path)
        write_trace(
            self._timeline,
            path.with_stem(f"{path.stem}_{number}"),
            each_rank=self._each_rank,
            devices=self._trace_devices,
            controller=self._controller,
        )
        write_memory_snapshot(self._timeline, path.with_name(f"memory_view_{number}.pt"))

    def _write_final_files(self) -> None:
        self._write_numbered_files()
        if self._history is not None:
            history = History(self._timeline.hosts, self._timeline.gpus, self._history)
            save_history(history, writable(self._history_path))


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return operator.index(value)


def _mode(option: str, modes: type[_Mode], value: _Mode | str) -> _Mode:
    if isinstance(value, modes):
        return value
    if isinstance(value, str) and value.upper() in modes.__members__:
        return modes[value.upper()]
    choices = ", ".join(repr(name.lower()) for name in modes.__members__)
    raise ValueError(f"{option} must be one of {choices}, not {value!r}.")
