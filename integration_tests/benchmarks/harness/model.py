"""What a benchmark is: rows, the cases that measure them, and targets.

Every environment imports this and the groups, so both import only the standard library at the
top. A case is a generator: it sets up and warms up, then yields one sample each time it is asked.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

MIB = 1 << 20
PATIENCE = 120


@dataclass(frozen=True)
class Effort:
    """How much of each stated count to run."""

    scale: float

    def __call__(self, count: int, least: int = 2) -> int:
        return min(count, max(least, round(count * self.scale)))


@dataclass(frozen=True)
class Case:
    system: str
    samples: Callable[[Effort], Iterator[float]]
    needs_network: bool = False
    spins: bool = False
    """It burns CPU while idle, so it is suspended while the others are timed."""


@dataclass(frozen=True)
class Target:
    """Ours must be `advantage` times as good as the case `against`; with none, below `limit`."""

    text: str
    against: str | None = None
    advantage: float = 1.0
    limit: float = float("inf")


def beats(against: str, times: float = 1) -> Target:
    text = f"no worse than {against}" if times == 1 else f"{times:g}× better than {against}"
    return Target(text, against, times)


def within(against: str, times: float) -> Target:
    return Target(f"at most {times:g}× {against}", against, 1 / times)


def reaches(against: str, fraction: float) -> Target:
    return Target(f"{fraction:.0%} of {against}", against, fraction)


def under(limit: float, unit: str) -> Target:
    return Target(f"under {limit:g} {unit}", limit=limit)


ROWS: dict[str, "Row"] = {}


@dataclass
class Row:
    name: str
    title: str
    unit: str
    targets: list[Target]
    rounds: int = 21
    cases: dict[str, Case] = field(default_factory=dict)

    def __post_init__(self):
        ROWS[self.name] = self

    @property
    def higher_is_better(self) -> bool:
        return self.unit in ("GB/s", "calls/s")

    def add(self, label, samples, system=None, **options):
        """Measure `label` with `samples`, in the environment of `system` or else of `label`."""
        self.cases[label] = Case(system or label, samples, **options)

    def case(self, *labels, **options):
        def register(samples):
            for label in labels:
                self.add(label, samples, **options)
            return samples

        return register


def check(got, expected):
    if got != expected:
        raise AssertionError(f"a timed call gave {got!r}, not {expected!r}")


def timings(work, count, clock=time.perf_counter):
    """Yield for ever the mean seconds of `work(i)` over `count` calls, after a warm-up round."""
    numbers = itertools.count(1)

    def once():
        batch = list(itertools.islice(numbers, count))
        start = clock()
        for i in batch:
            work(i)
        return (clock() - start) / count

    once()
    while True:
        yield once()


def micros(work, count, per=1, **options):
    return (seconds * 1e6 / per for seconds in timings(work, count, **options))


def millis(work, count):
    return (seconds * 1e3 for seconds in timings(work, count))


def bandwidth(work, count, nbytes):
    return (nbytes / seconds / 1e9 for seconds in timings(work, count))


def memory_mib(pid, kind):
    """`kind` is "Pss" or "Rss"."""
    with open(f"/proc/{pid}/smaps_rollup") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024
