"""Let a program replace the hardware's prices with its own.

Threading: set timings on the thread that issues commands.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any

Timing = float | Callable[..., float]


class TimingType(enum.Enum):
    """What a custom timing applies to."""

    SEND_TENSOR = "send_tensor"
    REDUCE = "reduce"
    CALL_FUNCTION = "call_function"
    KERNEL_LAUNCH = "kernel_launch"
    WAIT_EVENT = "wait_event"


class RuntimeEstimator:
    """Custom timings, in nanoseconds. What has none is priced by the hardware."""

    def __init__(self) -> None:
        self._timings: dict[TimingType, Timing] = {}

    def set_custom_timing(self, timings: Mapping[TimingType, Timing]) -> None:
        """Use these for later commands. A callable for one of the first three gets the command."""
        for kind, timing in timings.items():
            if not isinstance(kind, TimingType):
                raise TypeError(f"A custom timing's key must be a TimingType, not {kind!r}.")
            if not callable(timing):
                _seconds(kind, timing)
        self._timings.update(timings)

    def custom_seconds(self, kind: TimingType, *command: Any) -> float | None:
        timing = self._timings.get(kind)
        if timing is None:
            return None
        return _seconds(kind, timing(*command) if callable(timing) else timing)


def _seconds(kind: TimingType, nanoseconds: object) -> float:
    if not isinstance(nanoseconds, int | float) or not 0 <= nanoseconds < math.inf:
        raise ValueError(
            f"The timing for {kind.name} must be a number of nanoseconds, 0 or more, "
            f"not {nanoseconds!r}."
        )
    return nanoseconds / 1e9
