"""Keep one record for each set of ranks that have behaved alike so far.

A record splits, copying its state, only when a step tells its ranks apart. Work on arrays of
ranks is cached until the next split, so a repeated step costs the same on any size of cluster.
Threading: one thread at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._hardware.links import Span
from .steps import Origin, RankArray, Ranks, Storage

Party = tuple[Ranks, tuple[int, ...]]


class Task(NamedTuple):
    """A stretch of one stream: it waits from `start` to `ready`, then works until `end`.

    `kind` is "compute", "communication" or "wait". `ideal` is its time at the peak FLOP rate.
    `after` is the command on another stream that a wait is for.
    """

    start: float
    ready: float
    end: float
    stream: str
    kind: str
    name: str
    key: str
    ideal: float
    origin: Origin
    after: int | None = None


class MemoryEvent(NamedTuple):
    """`change` is +1 or -1. `origin` is the command that made the storage."""

    time: float
    change: int
    storage: Storage
    stream: str
    origin: Origin


@dataclass(eq=False)
class Record:
    ranks: RankArray
    clocks: dict[str, float] = field(default_factory=dict)
    latest: dict[str, int] = field(default_factory=dict)
    marks: dict[int, tuple[float, str, int | None]] = field(default_factory=dict)
    live: dict[int, MemoryEvent] = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)
    memory: list[MemoryEvent] = field(default_factory=list)

    def copy_for(self, ranks: RankArray) -> Record:
        return Record(
            ranks,
            dict(self.clocks),
            dict(self.latest),
            dict(self.marks),
            dict(self.live),
            list(self.tasks),
            list(self.memory),
        )


class Meeting(NamedTuple):
    """Groups of one transfer that look alike: their place on the cluster, and who is in them."""

    span: Span
    parties: tuple[list[Record], ...]


class Records:
    """A partition of the cluster's ranks."""

    def __init__(self, world: int, per_host: int, grouped: bool) -> None:
        everyone = np.arange(world, dtype=np.int64)
        self._per_host = per_host
        self._records = [Record(everyone)] if grouped else [Record(r) for r in everyone[:, None]]
        self._owner = np.zeros(world, dtype=np.int64) if grouped else everyone.copy()
        self._covers: dict[Ranks, list[Record]] = {}
        self._meetings: dict[tuple[Party, ...], list[Meeting]] = {}

    def all(self) -> list[Record]:
        return sorted(self._records, key=lambda record: int(record.ranks[0]))

    def listed(self, each_rank: bool) -> list[tuple[list[int], Record]]:
        """Each record with its ranks, or each rank with its record."""
        if each_rank:
            return [([rank], self._records[index]) for rank, index in enumerate(self._owner)]
        return [(record.ranks.tolist(), record) for record in self.all()]

    def covering(self, ranks: Ranks) -> list[Record]:
        """Records that together hold exactly `ranks`."""
        found = self._covers.get(ranks)
        if found is None:
            members = ranks.array().ravel()
            self._split(members, np.zeros_like(members))
            found = self._covers[ranks] = self._holding(members)
        return found

    def meetings(self, *parties: Party) -> list[Meeting]:
        """Sort the groups of a transfer into kinds. Row i of every party is in the same group.

        Within a party, each record is in one meeting only, so all its ranks end together.
        """
        found = self._meetings.get(parties)
        if found is not None:
            return found
        tables = [ranks.groups(axes) for ranks, axes in parties]
        spans = _spans(np.hstack(tables), self._per_host)
        traits = np.hstack([spans, *(_as_sets(self._owner[table]) for table in tables)])
        kinds: dict[bytes, int] = {}
        kind_of = np.array([kinds.setdefault(row.tobytes(), len(kinds)) for row in traits])
        before = len(self._records)
        for table in tables:
            self._split(table.ravel(), np.repeat(kind_of, table.shape[1]))
        found = [
            Meeting(Span(*spans[rows[0]].tolist()), tuple(self._holding(t[rows]) for t in tables))
            for rows in _indices_by_value(kind_of)
        ]
        # Parts of a record that split just now are equal only until this transfer ends.
        if len(self._records) == before:
            self._meetings[parties] = found
        return found

    def _holding(self, members: RankArray) -> list[Record]:
        return [self._records[index] for index in np.unique(self._owner[members])]

    def _split(self, members: RankArray, colours: RankArray) -> None:
        """Part ranks of different colours from each other, and from ranks not in `members`."""
        colour_of = np.full(len(self._owner), -1)
        colour_of[members] = colours
        for record in self._holding(members):
            ranks = record.ranks
            first, *others = _indices_by_value(colour_of[ranks])
            record.ranks = ranks[first]
            for part in others:
                self._owner[ranks[part]] = len(self._records)
                self._records.append(record.copy_for(ranks[part]))
            if others:
                self._covers.clear()
                self._meetings.clear()


def _indices_by_value(values: RankArray) -> list[NDArray[Any]]:
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)


def _firsts(rows: RankArray) -> NDArray[np.bool_]:
    """Where each run of equal values starts, in rows that are sorted and not negative."""
    firsts: NDArray[np.bool_] = np.diff(rows, axis=1, prepend=-1) != 0
    return firsts


def _as_sets(rows: RankArray) -> RankArray:
    """Rewrite rows so that two are equal when they hold the same set of values."""
    rows = np.sort(rows, axis=1)
    return np.sort(np.where(_firsts(rows), rows, -1), axis=1)


def _spans(groups: RankArray, per_host: int) -> RankArray:
    groups = np.sort(groups, axis=1)
    firsts = _firsts(groups // per_host)
    hosts = firsts.sum(axis=1)
    members = np.diff(np.flatnonzero(firsts), append=firsts.size)
    fewest = np.minimum.reduceat(members, np.cumsum(hosts) - hosts)
    return np.stack([_firsts(groups).sum(axis=1), hosts, fewest], axis=1)
