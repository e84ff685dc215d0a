"""Time each op of the calibration workloads, in the process that will run such ops.

Threading: call from one thread; torch's own threads are left as they are.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._hardware.costs import Kernel
from .._hardware.spec import OpSample
from .._stream.watching import Watcher
from .workloads import TrainingStep, workloads

Clock = Callable[[], float]


class DeviceTimings(NamedTuple):
    flops: dict[str, float]
    memory_bandwidth: float
    steps: dict[tuple[str, int], list[OpSample]]  # the ops of each workload, by dtype and number


def measure_device(
    device: str,
    dtypes: Sequence[str],
    quick: bool,
    clock: Clock = time.perf_counter,
) -> DeviceTimings:
    """Measure peak rates, then every workload whose step should take a fraction of a second."""
    scale = 8 if device == "cuda" else 1
    side = (256 if quick else 1024) * scale
    longest, repeats = (0.002, 1) if quick else (0.8, 3)
    generator = torch.Generator(device).manual_seed(0)

    def make(dtype: str, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=device, generator=generator)

    def best(op: Callable[..., object], *operands: torch.Tensor) -> float:
        return min(_timed(device, clock, op, operands, {})[1] for _ in range(4))

    flops = {
        dtype: 2 * side**3 / best(torch.mm, make(dtype, side, side), make(dtype, side, side))
        for dtype in {"float32", *dtypes}
    }
    source = make("float32", 16 * side, side)
    bandwidth = 2 * source.nbytes / best(torch.Tensor.copy_, torch.empty_like(source), source)
    del source

    steps = {}
    for dtype in dtypes:
        for index, workload in enumerate(workloads(scale)):
            if index and workload.flops / flops[dtype] + workload.nbytes / bandwidth > longest:
                continue
            step = workload.build(functools.partial(make, dtype))
            steps[dtype, index] = [
                OpSample(k.op, k.dtype, k.layout, k.flops, k.nbytes, seconds)
                for k, seconds in _time_ops(step, repeats, device, clock)
                if k.nbytes
            ]
    return DeviceTimings(flops, bandwidth, steps)


def _time_ops(
    step: TrainingStep, repeats: int, device: str, clock: Clock
) -> list[tuple[Kernel, float]]:
    """Describe the ops on a first run, which also warms up; then time them in the median run."""
    with torch.enable_grad():
        with Watcher() as described:
            step()
        runs = []
        for _ in range(repeats):
            with _Time(device, clock) as timed:
                step()
            runs.append(timed.seconds)
    # A median for each op would drop the stalls, of which every real step has some.
    typical = sorted(runs, key=sum)[len(runs) // 2]
    return list(zip(described.kernels, typical, strict=True))


def _timed(device: str, clock: Clock, op: Any, args: Any, kwargs: Any) -> tuple[Any, float]:
    if device == "cpu":
        start = clock()
        result = op(*args, **kwargs)
        return result, max(clock() - start, 1e-9)
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The device is kept busy while the op is queued, so that the host's time is not counted.
    torch.cuda._sleep(200_000)
    begin.record()
    result = op(*args, **kwargs)
    end.record()
    end.synchronize()
    return result, max(begin.elapsed_time(end) / 1e3, 1e-9)


class _Time(TorchDispatchMode):
    def __init__(self, device: str, clock: Clock) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._clock = device, clock
        self.seconds: list[float] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, seconds = _timed(self._device, self._clock, op, args, kwargs or {})
        self.seconds.append(seconds)
        return result
