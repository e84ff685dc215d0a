"""Decide which failures are news, and for whom. No I/O: events go in and reports come out.

A rank is reported at most once until it is restarted. A proc's death is
reported through the user's actor meshes that lived on it, or through its proc
mesh if there were none. A mesh that is being stopped reports nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from monarch._core.meshes.placement import Placement
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape

Kind: TypeAlias = Literal["procs", "actors", "service"]

SEEN_WINDOW = 2.0
"""An error that the program received covers the failures of the next seconds in its view."""


@dataclass(eq=False)
class Fault:
    """One thing that went wrong. A death is one fault, however many meshes it hits."""

    cause: str
    proc_died: bool
    seen: bool = False


class Spawned(NamedTuple):
    uid: str
    kind: Kind
    placement: Placement
    shape: Shape


class ActorFailed(NamedTuple):
    uid: str
    rank: int
    cause: str
    now: float


class ProcDied(NamedTuple):
    address: ProcAddress
    cause: str
    expected: bool
    now: float


class Stopped(NamedTuple):
    """`ranks` were stopped on purpose, or the whole mesh if it is None."""

    uid: str
    ranks: frozenset[int] | None = None


class Restarted(NamedTuple):
    uid: str
    rank: int


class Seen(NamedTuple):
    """The program received the error of a call to this view."""

    uid: str
    procs_uid: str
    shape: Shape
    now: float


Event: TypeAlias = Spawned | ActorFailed | ProcDied | Stopped | Restarted | Seen


class Report(NamedTuple):
    uid: str
    rank: int
    fault: Fault


@dataclass
class Entry:
    kind: Kind
    placement: Placement
    shape: Shape
    failed: dict[int, Fault] = field(default_factory=dict)
    stopped: set[int] = field(default_factory=set)


class Ledger:
    """The meshes that one process owns, and which of their ranks have failed."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._recent: dict[tuple[str, Shape], Seen] = {}

    def step(self, event: Event) -> list[Report]:
        match event:
            case Spawned(uid, kind, placement, shape):
                self.entries[uid] = Entry(kind, placement, shape)
            case ActorFailed():
                return self._actor_failed(event)
            case ProcDied():
                return self._proc_died(event)
            case Stopped(uid, None):
                self.entries.pop(uid, None)
            case Stopped(uid, ranks) if uid in self.entries and ranks is not None:
                self.entries[uid].stopped |= ranks
                for rank in ranks:
                    self.entries[uid].failed.pop(rank, None)
            case Restarted(uid, rank) if uid in self.entries:
                self._restarted(self.entries[uid], rank)
            case Seen():
                self._seen(event)
        return []

    def _actor_failed(self, event: ActorFailed) -> list[Report]:
        entry = self.entries.get(event.uid)
        if entry is None or event.rank in entry.failed or event.rank in entry.stopped:
            return []
        fault = entry.failed[event.rank] = Fault(event.cause, False)
        self._cover(event.uid, event.rank, fault, event.now)
        return [] if entry.kind == "service" else [Report(event.uid, event.rank, fault)]

    def _proc_died(self, event: ProcDied) -> list[Report]:
        fault = Fault(event.cause, True)
        hit: dict[Kind, list[Report]] = {"procs": [], "actors": [], "service": []}
        known = False
        for uid, entry in self.entries.items():
            for rank in entry.placement.ranks_at(event.address, entry.shape):
                if event.expected:
                    entry.stopped.add(rank)
                    entry.failed.pop(rank, None)
                elif rank in entry.failed:
                    # It must now be restarted in a new process.
                    entry.failed[rank].proc_died = True
                    known = known or entry.kind == "procs"
                elif rank not in entry.stopped:
                    entry.failed[rank] = fault
                    self._cover(uid, rank, fault, event.now)
                    hit[entry.kind].append(Report(uid, rank, fault))
        return hit["actors"] or ([] if known else hit["procs"])

    def _restarted(self, entry: Entry, rank: int) -> None:
        fault = entry.failed.pop(rank, None)
        if fault is None:
            return
        fault.seen = True
        self._recent.clear()
        procs = self.entries.get(entry.placement.uid)
        if fault.proc_died and procs is not None and (death := procs.failed.pop(rank, None)):
            death.seen = True

    def _seen(self, seen: Seen) -> None:
        self._recent = {k: s for k, s in self._recent.items() if seen.now - s.now < SEEN_WINDOW}
        self._recent[seen.uid, seen.shape] = seen
        for uid, entry in self.entries.items():
            for rank, fault in entry.failed.items():
                self._cover(uid, rank, fault, seen.now)

    def _cover(self, uid: str, rank: int, fault: Fault, now: float) -> None:
        procs_uid = self.entries[uid].placement.uid
        fault.seen = fault.seen or any(
            now - seen.now < SEEN_WINDOW
            and (seen.uid == uid or (fault.proc_died and seen.procs_uid == procs_uid))
            and seen.shape.index_of(rank) is not None
            for seen in self._recent.values()
        )
