"""Time blocks of code with CUDA events or the CPU clock, in one process or across a mesh."""

from monarch.timer._functions import (
    execution_timer_start,
    execution_timer_stop,
    get_execution_timer_average_ms,
    get_latest_timer_measurement,
)
from monarch.timer._mesh import MeshTiming, mesh_summary
from monarch.timer._timer import ExecutionTimer

__all__ = [
    "ExecutionTimer",
    "MeshTiming",
    "execution_timer_start",
    "execution_timer_stop",
    "get_execution_timer_average_ms",
    "get_latest_timer_measurement",
    "mesh_summary",
]
