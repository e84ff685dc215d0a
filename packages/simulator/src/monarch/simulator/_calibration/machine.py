"""Make a hardware profile of this machine by running ops and collectives on real workers.

Threading: call from the controller's thread. It blocks until its workers have stopped.
"""

from __future__ import annotations

import functools
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch.tensor_engine import DeviceMesh, local_mesh, remote

from .._hardware.spec import Device, Hardware, Link, Measurement, OpSample, TransferSample
from .ops import DeviceTimings, measure_device

DTYPES = ("float32", "float64", "bfloat16", "float16")
# One host cannot measure its network. This is 100 Gb/s Ethernet, to be edited in the profile.
_BETWEEN_HOSTS = Link(bandwidth=12.5e9, latency=20e-6)


def calibrate(
    device: str | None = None,
    *,
    procs: Sequence[int] | None = None,
    dtypes: Sequence[str] | None = None,
    quick: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Hardware:
    """Measure `device` ("cpu" or "cuda") with each number of `procs` sharing the machine.

    `quick` takes a few small samples, which is enough only to try the tools out.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}.")
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise ValueError("This machine has no CUDA device to measure. Calibrate 'cpu' instead.")
    counts = sorted(set(procs or ([gpus] if device == "cuda" else [1, 2])))
    if counts[0] < 1 or (device == "cuda" and counts[-1] > gpus):
        raise ValueError(f"procs must be at least 1, and at most one for each GPU, not {counts}.")
    dtypes = list(dtypes or (["bfloat16", "float32"] if device == "cuda" else ["float32"]))
    if unknown := set(dtypes) - set(DTYPES):
        raise ValueError(f"Cannot calibrate {sorted(unknown)}. Choose from {', '.join(DTYPES)}.")

    peaks: list[DeviceTimings] = []
    measurements = []
    for count in counts:
        if progress:
            progress(f"Measuring {device} on {count} proc{'s' * (count > 1)}")
        with local_mesh(hosts=1, gpus_per_host=count) as mesh, mesh.activate():
            measure = remote(measure_device, propagate="inspect")
            timings = list(measure.call(device, dtypes, quick).get().values())
            launch = _launch_seconds(device, quick)
            transfers = _transfers(mesh, device, quick) if count > 1 else ()
        peaks.append(timings[0])
        measurements.append(Measurement(count, launch, _pooled(timings), transfers))
    name, memory, capability = _identity(device)
    return Hardware(
        name=name,
        device=Device(
            memory_bytes=memory,
            memory_bandwidth=peaks[0].memory_bandwidth,
            flops=peaks[0].flops,
            launch_seconds=measurements[0].launch_seconds,
            compute_capability=capability,
        ),
        within_host=_link(measurements[-1], peaks[0].memory_bandwidth),
        between_hosts=_BETWEEN_HOSTS,
        measurements=tuple(measurements),
    )


def _identity(device: str) -> tuple[str, int, float]:
    if device == "cuda":
        properties = torch.cuda.get_device_properties(0)
        return properties.name, properties.total_memory, properties.major + properties.minor / 10
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return f"{platform.machine()} CPU", memory, Device.compute_capability


def _pooled(timings: Sequence[DeviceTimings]) -> tuple[OpSample, ...]:
    """Take each workload from the rank that ran it slowest, which a real step would wait for."""
    times: dict[tuple[Any, ...], list[float]] = {}
    for name in sorted({name for timing in timings for name in timing.steps}):
        runs = [timing.steps[name] for timing in timings if name in timing.steps]
        for sample in max(runs, key=lambda run: sum(each.seconds for each in run)):
            times.setdefault(sample[:-1], []).append(sample.seconds)
    return tuple(OpSample._make((*key, _rounded(statistics.fmean(t)))) for key, t in times.items())


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _each(issue: Callable[[], object], count: int, rounds: int) -> float:
    """The median time for one `issue`, when `count` run back to back on every rank."""
    wait = remote(_drain, propagate="inspect")
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(count):
            issue()
        wait.call().get()
        times.append((time.perf_counter() - start) / count)
    return _rounded(statistics.median(times[1:]))


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _launch_seconds(device: str, quick: bool) -> float:
    tiny = torch.zeros(1, device=device)
    return _each(lambda: tiny + tiny, 20 if quick else 2000, 3)


def _transfers(mesh: DeviceMesh, device: str, quick: bool) -> tuple[TransferSample, ...]:
    count = mesh.size("gpu")
    second = mesh.slice(gpu=1)
    operations: dict[str, Callable[[Any], object]] = {
        "all_reduce": lambda t: t.reduce_("gpu"),
        "reduce_scatter": lambda t: t.reduce("gpu", scatter=True),
        "all_gather": lambda t: t[0].reduce("gpu", "stack"),
        "all_to_all": lambda t: t.reduce("gpu", "stack", scatter=True),
        "send": lambda t: t.slice_mesh(gpu=0).to_mesh(second),
    }
    powers = (8, 16) if quick else (8, 14, 18, 20, 22) if device == "cpu" else (8, 16, 20, 23, 26)
    samples = []
    for power in powers:
        tensor = torch.zeros(count, max(2**power // count, 1), device=device)
        repeats = 1 if quick else 20 if power < 20 else 4
        for kind, operation in operations.items():
            seconds = _each(functools.partial(operation, tensor), repeats, 1 if quick else 3)
            samples.append(TransferSample(kind, 4 * tensor.numel(), seconds))
    return tuple(samples)


def _link(measurement: Measurement, memory_bandwidth: float) -> Link:
    """The link on which a ring would give the measured smallest and largest all-reduce."""
    samples = sorted(s for s in measurement.transfers if s.kind == "all_reduce")
    if not samples:
        return Link(memory_bandwidth / 2, measurement.launch_seconds)
    hops = 2 * (measurement.procs - 1)
    small, large = samples[0], samples[-1]
    return Link(hops / measurement.procs * large.nbytes / large.seconds, small.seconds / hops)
