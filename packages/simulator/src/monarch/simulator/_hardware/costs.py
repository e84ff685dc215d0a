"""Price work on given hardware: a stated time, else nearby measurements, else the roofline.

Threading: one thread at a time; prices are cached.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .links import Span, transfer_seconds
from .spec import Hardware, OpSample

_NEIGHBOURS = 4
# An op that calibration never ran is taken to move memory as this one does.
_STAND_IN = "aten.mul"


class Kernel(NamedTuple):
    """What one op asks of a device, whatever the hardware.

    `kind` is "view" (no work), "compute", "attention", "host_copy" (between host and device),
    "opaque" (its work is unknown) or "function" (it runs `parts`). `dtype` is the type the
    arithmetic is done in.
    """

    op: str
    shapes: str
    dtype: str
    layout: str
    kind: str
    flops: float
    nbytes: float
    parts: tuple[Kernel, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.op}:{self.shapes}:{self.dtype}"


class Costs:
    """Seconds for kernels and transfers, on hosts that each run `per_host` ranks."""

    def __init__(self, hardware: Hardware, per_host: int) -> None:
        self.hardware = hardware
        self._measured = hardware.measurement_for(per_host)
        self.launch = (self._measured or hardware.device).launch_seconds
        self._samples: dict[tuple[str, str], list[OpSample]] = defaultdict(list)
        for sample in self._measured.ops if self._measured else ():
            self._samples[sample.op, sample.dtype].append(sample)
        self._cache: dict[Kernel, float] = {}

    def stated(self, kernel: Kernel) -> float | None:
        times = self.hardware.op_seconds
        return times.get(kernel.key, times.get(kernel.op))

    def kernel(self, kernel: Kernel) -> float:
        seconds = self._cache.get(kernel)
        if seconds is None:
            seconds = self._cache[kernel] = self._price(kernel)
        return seconds

    def ideal(self, kernel: Kernel) -> float:
        """The time that its FLOPs would take at the device's peak."""
        own = kernel.flops / self.hardware.device.peak_flops(kernel.dtype)
        return own + sum(map(self.ideal, kernel.parts))

    def guessed(self, kernel: Kernel) -> set[str]:
        """The ops in `kernel` whose work is unknown, and whose time was not stated or measured."""
        if kernel.kind not in ("opaque", "function") or self.stated(kernel) is not None:
            return set()
        if kernel.kind == "opaque" and (kernel.op, kernel.dtype) not in self._samples:
            return {kernel.op}
        return {op for part in kernel.parts for op in self.guessed(part)}

    def transfer(self, kind: str, nbytes: float, span: Span) -> float:
        if span.ranks == 1:
            return self.kernel(Kernel("aten.copy_", "", "float32", "", "compute", 0, 2 * nbytes))
        links = self.hardware.within_host, self.hardware.between_hosts
        modelled = transfer_seconds(kind, nbytes, span, *links)
        curve = self._transfer_curve(kind) if span.hosts == 1 and nbytes else None
        if curve is None:
            return self.launch + modelled
        sizes, times, ranks = curve
        nearest = min(max(nbytes, sizes[0]), sizes[-1])
        measured = math.exp(np.interp(math.log(nearest), np.log(sizes), np.log(times)))
        # The link model carries the measurement over to another size or number of ranks.
        return measured * modelled / transfer_seconds(kind, nearest, Span(ranks, 1, ranks), *links)

    def _transfer_curve(self, kind: str) -> tuple[list[float], list[float], int] | None:
        if self._measured is None or self._measured.procs < 2:
            return None
        points = sorted((s.nbytes, s.seconds) for s in self._measured.transfers if s.kind == kind)
        if not points:
            return None
        ranks = 2 if kind == "send" else self._measured.procs
        return [p[0] for p in points], [p[1] for p in points], ranks

    def _price(self, kernel: Kernel) -> float:
        stated = self.stated(kernel)
        if stated is not None:
            return stated
        if kernel.kind == "function":
            return sum(map(self.kernel, kernel.parts)) or self.launch
        device = self.hardware.device
        if kernel.kind == "view":
            # A real worker still has to dispatch it, which calibration times.
            return self.launch if self._measured else 0.0
        if kernel.kind == "host_copy" and device.host_bandwidth:
            return self.launch + kernel.nbytes / 2 / device.host_bandwidth
        samples = self._samples.get((kernel.op, kernel.dtype))
        if not samples and not kernel.flops:
            samples = self._samples.get((_STAND_IN, kernel.dtype))
        if samples and kernel.nbytes:
            return self.launch + self._interpolate(kernel, samples)
        return self.launch + max(self._bounds(kernel, kernel.flops, kernel.nbytes))

    def _bounds(self, kernel: Kernel, flops: float, nbytes: float) -> tuple[float, float]:
        """The times that arithmetic alone and memory traffic alone would take."""
        device = self.hardware.device
        share = device.compute_efficiency
        if kernel.kind == "attention" and device.attention_efficiency:
            share = device.attention_efficiency
        return (
            flops / (device.peak_flops(kernel.dtype) * share),
            nbytes / (device.memory_bandwidth * device.memory_efficiency),
        )

    def _interpolate(self, kernel: Kernel, samples: list[OpSample]) -> float:
        """Scale the times of the samples nearest in size by their ratio of work to `kernel`."""
        samples = [s for s in samples if s.layout == kernel.layout] or samples

        def distance(sample: OpSample) -> float:
            return math.hypot(
                math.log((sample.flops + 1) / (kernel.flops + 1)),
                math.log(sample.nbytes / kernel.nbytes),
            )

        def work(flops: float, nbytes: float) -> float:
            # The constant keeps a tiny op from being scaled by its size, which does not matter.
            return sum(self._bounds(kernel, flops, nbytes)) + 2e-6

        nearest = sorted(samples, key=distance)[:_NEIGHBOURS]
        if distance(nearest[0]) == 0:
            return nearest[0].seconds
        weights = [1 / (distance(s) + 0.3) ** 2 for s in nearest]
        slowness = [s.seconds / work(s.flops, s.nbytes) for s in nearest]
        return work(kernel.flops, kernel.nbytes) * float(np.average(slowness, weights=weights))
