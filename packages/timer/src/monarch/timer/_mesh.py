"""Combine the timers of every process in a mesh.

Threading: `mesh_summary` blocks its caller. The processes answer from a thread
of their own, so an actor that is busy does not delay it.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from monarch.timer._samples import Samples
from monarch.timer._timer import all_samples


@dataclass(frozen=True)
class MeshTiming:
    """One timer across a mesh. The slowest rank is the one with the highest mean."""

    count: int
    mean_ms: float
    min_ms: float
    max_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    slowest_rank: int
    slowest_coords: dict[str, int]
    mean_ms_by_rank: dict[int, float]

    def __str__(self) -> str:
        coords = ", ".join(f"{dim}={index}" for dim, index in self.slowest_coords.items())
        return (
            f"{self.count} samples, mean {self.mean_ms:.3g} ms, p99 {self.p99_ms:.3g} ms; "
            f"slowest is rank {self.slowest_rank}{f' ({coords})' if coords else ''} at "
            f"{self.mean_ms_by_rank[self.slowest_rank]:.3g} ms against a median of "
            f"{statistics.median(self.mean_ms_by_rank.values()):.3g} ms"
        )


def combine(replies: Iterable[tuple[Any, dict[str, Samples]]]) -> dict[str, MeshTiming]:
    """Merge `(point, samples by name)` pairs. A rank that never used a timer is left out."""
    by_name: dict[str, list[tuple[Any, Samples]]] = {}
    for point, timers in replies:
        for name, samples in timers.items():
            by_name.setdefault(name, []).append((point, samples))
    return {name: _timing(ranks) for name, ranks in by_name.items()}


def _timing(ranks: list[tuple[Any, Samples]]) -> MeshTiming:
    whole = Samples()
    for _, samples in ranks:
        whole.merge(samples)
    slowest, _ = max(ranks, key=lambda pair: pair[1].mean)
    return MeshTiming(
        count=whole.count,
        mean_ms=whole.mean,
        min_ms=whole.least,
        max_ms=whole.most,
        p50_ms=whole.percentile(50),
        p90_ms=whole.percentile(90),
        p99_ms=whole.percentile(99),
        slowest_rank=slowest.rank,
        slowest_coords=dict(slowest),
        mean_ms_by_rank={point.rank: samples.mean for point, samples in ranks},
    )


def mesh_summary(mesh: Any, *, timeout: float | None = 60.0) -> dict[str, MeshTiming]:
    """Summarise each timer over the processes of a proc, actor or device mesh.

    Tensor commands issued so far are run first. Ranks count within `mesh`.
    """
    import monarch
    from monarch.actor import Actor, ProcMesh, endpoint, extension
    from monarch.tracing import settle_hooks

    class TimerReader(Actor):
        @endpoint
        def read(self) -> dict[str, Samples]:
            return all_samples()

    if isinstance(mesh, extension.ActorMesh):
        mesh = extension.procs_of(mesh)
    if not hasattr(type(mesh), "activate") and not isinstance(mesh, ProcMesh):
        raise TypeError(
            f"mesh_summary() takes a proc, actor or device mesh, not {type(mesh).__name__}."
        )
    for settle in settle_hooks:
        settle()
    if not isinstance(mesh, ProcMesh):
        with mesh.activate():
            return combine(monarch.remote(all_samples).call().get(timeout))
    readers = extension.spawn_service(mesh, "timer", TimerReader)
    try:
        return combine(readers.read.call().get(timeout))
    finally:
        readers.stop()
