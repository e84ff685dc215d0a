"""Receive a program's commands in place of workers, and feed them to a timeline and a history.

Threading: the controller calls one method at a time. Readers of the results hold `lock`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch

from monarch.actor.extension import Shape
from monarch.tensor_engine import backend as engine

from .._hardware.spec import Hardware
from .._model.steps import Collective, Compute, Free, Mark, Origin, Send, Step, Wait
from .._model.timeline import Timeline
from .._model.timing import RuntimeEstimator, TimingType
from .translator import Translator
from .watching import Watcher

_TIMING_TYPES = {Collective: TimingType.REDUCE, Send: TimingType.SEND_TENSOR}


class SimulatedBackend:
    """A `monarch.tensor_engine.backend.Backend` that computes nothing."""

    cuda = True
    computes = False
    # Custom timings and the controller's clock apply from the moment a command is issued.
    batch_size = 1
    watch = Watcher

    def __init__(
        self,
        shape: Shape,
        hardware: Hardware,
        timeline: Timeline | None,
        history: list[Step] | None,
        real_clock: bool,
        on_close: Callable[[], object],
    ) -> None:
        self.shape = shape
        self.device_properties = _properties(hardware)
        self.lock = threading.RLock()
        self.runtime = RuntimeEstimator()
        self.issued: list[tuple[str, Origin]] = []
        self.closed = False
        self._timeline, self._history, self._on_close = timeline, history, on_close
        self._real_clock = real_clock
        self._controller_seconds = 0.0
        self._returned_at: float | None = None
        self._translator = Translator(lambda: self._controller_seconds)
        self._failure: Exception | None = None
        self._reported = False

    def submit(self, batch: list[Any]) -> None:
        with self.lock:
            # Only time between submissions counts: the simulator's own work is not the program's.
            if self._returned_at is not None:
                self._controller_seconds += perf_counter() - self._returned_at
            for command in batch:
                if type(command) is engine.Fetch:
                    self.check()
                elif self._failure is None:
                    try:
                        self._accept(command)
                    except Exception as error:
                        # This may be inside autograd or a finaliser, so the next reader is told.
                        self._failure = error
            if self._real_clock:
                self._returned_at = perf_counter()

    def fetch(self, batch: list[Any], fetch: engine.Fetch) -> Future[list[Any]]:
        raise TypeError("A simulated mesh holds no values. Pass a Fetch to submit() instead.")

    def value_of(self, ref: int) -> torch.Tensor | None:
        """What a program that reads this tensor should see. None stands for zeros."""
        with self.lock:
            return self._translator.values.read(ref)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed = True
            if self._failure is None:
                self._on_close()
            elif not self._reported:
                self.check()

    def check(self) -> None:
        """Raise if a command could not be simulated, since later figures would be wrong."""
        if self._failure is not None:
            self._reported = True
            message = f"Simulator has an internal error: {type(self._failure).__name__}"
            raise engine.DeviceException(self._failure, message=message) from self._failure

    def _accept(self, command: Any) -> None:
        for step, source in self._translator.steps(command):
            if self._history is not None:
                self._history.append(step)
            if self._timeline is not None:
                self._timeline.apply(step, self._custom_seconds(self._timeline, step, source))
            if self._real_clock and not isinstance(step, Free | Mark):
                name = step.kernel.op if isinstance(step, Compute) else type(source).__name__
                self.issued.append((name, step.origin))

    def _custom_seconds(self, timeline: Timeline, step: Step, command: Any) -> float | None:
        custom = self.runtime.custom_seconds
        if isinstance(step, Wait):
            return custom(TimingType.WAIT_EVENT)
        if isinstance(step, Collective | Send):
            return custom(_TIMING_TYPES[type(step)], command)
        if not isinstance(step, Compute) or step.kernel.kind == "view":
            return None
        seconds = custom(TimingType.CALL_FUNCTION, command)
        launch = custom(TimingType.KERNEL_LAUNCH)
        if launch is None:
            return seconds
        if seconds is None:
            seconds = max(timeline.costs.kernel(step.kernel) - timeline.costs.launch, 0.0)
        return launch + seconds


def _properties(hardware: Hardware) -> SimpleNamespace:
    """The answer to `torch.cuda.get_device_properties`, by which libraries choose kernels."""
    device, bus_bits = hardware.device, 5120
    major, minor = divmod(round(10 * device.compute_capability), 10)
    return SimpleNamespace(
        name=hardware.name,
        major=major,
        minor=minor,
        total_memory=int(device.memory_bytes),
        # In kHz, at double data rate: the two multiply out to the bandwidth.
        memory_clock_rate=round(device.memory_bandwidth * 8 / bus_bits / 2e3),
        memory_bus_width=bus_bits,
    )
