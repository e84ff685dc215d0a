"""Describe a machine: one device, the links between devices, and anything measured on it.

Units are bytes, seconds, bytes a second and FLOP a second. Threading: all values are immutable.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Link:
    """What one device can send over one kind of link, each way."""

    bandwidth: float
    latency: float = 0.0
    efficiency: float = 1.0

    @property
    def rate(self) -> float:
        return self.bandwidth * self.efficiency


@dataclass(frozen=True)
class Device:
    """Peak rates of one device, and the share of each that real kernels reach."""

    memory_bytes: float
    memory_bandwidth: float
    flops: Mapping[str, float]
    memory_efficiency: float = 1.0
    compute_efficiency: float = 1.0
    attention_efficiency: float | None = None
    launch_seconds: float = 0.0
    host_bandwidth: float | None = None
    compute_capability: float = 8.0

    def peak_flops(self, dtype: str) -> float:
        """The peak for `dtype`, or for the nearest wider type that the device lists."""
        if dtype.startswith("float8"):
            return self.flops.get("float8") or self.peak_flops("bfloat16")
        if dtype == "int8":
            return self.flops.get(dtype) or self.peak_flops("float8")
        if dtype == "float64":
            return self.flops.get(dtype) or self.flops["float32"] / 2
        return self.flops.get(dtype) or self.flops["float32"]


class OpSample(NamedTuple):
    """One timed kernel. `layout` tells apart operands that are stored differently."""

    op: str
    dtype: str
    layout: str
    flops: float
    nbytes: float
    seconds: float


class TransferSample(NamedTuple):
    """One timed collective or send among all the procs of a measurement."""

    kind: str
    nbytes: float
    seconds: float


@dataclass(frozen=True)
class Measurement:
    """Timings taken with `procs` workers running at once on one host."""

    procs: int
    launch_seconds: float
    ops: tuple[OpSample, ...] = ()
    transfers: tuple[TransferSample, ...] = ()


@dataclass(frozen=True)
class Hardware:
    """A cluster of equal devices. Build one with `load_hardware`."""

    name: str
    device: Device
    within_host: Link
    between_hosts: Link
    op_seconds: Mapping[str, float] = field(default_factory=dict)
    measurements: tuple[Measurement, ...] = ()

    def measurement_for(self, procs: int) -> Measurement | None:
        """The measurement whose host was shared by the nearest number of procs."""
        return min(self.measurements, key=lambda m: abs(math.log(m.procs / procs)), default=None)
