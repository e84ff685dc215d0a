"""Summarise any number of durations in bounded memory.

Count, total, minimum and maximum are exact. Percentiles come from buckets that
widen geometrically, so they merge across ranks and are within 0.5% of a real
sample. A nanosecond to a year spans fewer than 4,000 buckets.

Threading: none; the caller holds a lock.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

_LOG_GROWTH = math.log(1.01)
_RESOLUTION_MS = 1e-6


@dataclass
class Samples:
    """Durations in milliseconds."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    buckets: Counter[int] = field(default_factory=Counter)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, ms: float) -> None:
        self.count += 1
        self.total += ms
        self.least = min(self.least, ms)
        self.most = max(self.most, ms)
        self.buckets[round(math.log(max(ms, _RESOLUTION_MS)) / _LOG_GROWTH)] += 1

    def merge(self, other: "Samples") -> None:
        self.count += other.count
        self.total += other.total
        self.least = min(self.least, other.least)
        self.most = max(self.most, other.most)
        self.buckets.update(other.buckets)

    def percentile(self, percent: float) -> float:
        """Return the smallest sample that `percent` of the samples do not exceed."""
        if not 0 <= percent <= 100:
            raise ValueError(f"A percentile lies between 0 and 100, but got {percent!r}.")
        wanted = math.ceil(percent * self.count / 100)
        if wanted <= 1:
            return self.least
        if wanted < self.count:
            for bucket in sorted(self.buckets):
                wanted -= self.buckets[bucket]
                if wanted <= 0:
                    return min(max(math.exp(bucket * _LOG_GROWTH), self.least), self.most)
        return self.most

    def summary(self) -> dict[str, float]:
        return {
            "count": self.count,
            "mean_ms": self.mean,
            "total_ms": self.total,
            "min_ms": self.least,
            "max_ms": self.most,
        }
