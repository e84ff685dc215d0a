"""The timer as plain functions, to be wrapped with `monarch.remote`. Thread-safe."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from monarch.timer._timer import ExecutionTimer

if TYPE_CHECKING:
    import torch


def _scalar(value: float) -> torch.Tensor:
    import torch

    return torch.tensor(value, dtype=torch.float64)


def execution_timer_start(name: str | None = None, use_cpu: bool = False) -> None:
    """Call `ExecutionTimer.start`."""
    ExecutionTimer.start(name, use_cpu)


def execution_timer_stop(name: str | None = None, use_cpu: bool = False) -> None:
    """Call `ExecutionTimer.stop`."""
    ExecutionTimer.stop(name, use_cpu)


def get_execution_timer_average_ms(name: str = "default") -> torch.Tensor:
    """Return the mean as a 0-d float64 tensor; 0.0 if nothing was measured."""
    return _scalar(ExecutionTimer.summary().get(name, {}).get("mean_ms", 0.0))


def get_latest_timer_measurement(name: str | None = None) -> torch.Tensor:
    """Return the last span's milliseconds as a 0-d float64 tensor."""
    return _scalar(ExecutionTimer.get_latest_measurement(name))


def get_execution_timer_summary() -> dict[str, dict[str, float]]:
    """Call `ExecutionTimer.summary`."""
    return ExecutionTimer.summary()


def get_time_perfcounter() -> torch.Tensor:
    """Return `time.perf_counter()` as a 0-d float64 tensor."""
    return _scalar(time.perf_counter())
