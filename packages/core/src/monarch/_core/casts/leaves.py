"""Hand one stream's casts to this host's procs, once each, and keep their answers for a repair.

Like a direct link, a stream reaches one incarnation of each proc: the one it found here first.

Threading: the agent's loop.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from monarch._core.runtime.wire import DEAD, ONE_WAY, STOPPED
from monarch._core.shape import Slice

from .messages import GONE, Answer, Cast, Plan, View

if TYPE_CHECKING:
    from monarch._core.host.member import Member
    from monarch._core.host.session import Session


@lru_cache(1024)
def _ranks_within(view: View, roots: range) -> list[tuple[int, int]]:
    """Return the root rank and the rank in `view` of each of `roots` that it has."""
    ndslice = Slice(*view)
    return [(root, rank) for root in roots if (rank := ndslice.find(root)) is not None]


class _Record:
    def __init__(self) -> None:
        self.waiting: dict[int, int] = {}
        """The root rank of each rank that has yet to answer."""
        self.answers: list[Answer] = []


class Leaves:
    def __init__(
        self, session: Session, plan: Plan, report: Callable[[int, list[Answer], bool], None]
    ) -> None:
        self._session = session
        self._stream = plan.stream
        self._sender = plan.sender
        self._report = report
        first = plan.seats[0][0] * plan.per_host
        self._roots = range(first, first + plan.per_host)
        self._unfound = set(self._roots)
        self._procs: dict[int, Member] = {}
        self._deaths: dict[int, tuple[str, bool]] = {}
        self._seen = 0
        self._early: list[Cast] = []
        self._records: dict[int, _Record] = {}
        for root in self._roots:
            address = (session.host, f"{plan.uid}/{root}")
            session.broker.find(address, partial(self._found, root), partial(self._gone, root))

    def deliver(self, cast: Cast) -> None:
        if cast.number > self._seen:
            self._seen = cast.number
            if self._unfound:
                self._early.append(cast)
            else:
                self._hand_out(cast)
        elif record := self._records.get(cast.number):
            self._report(cast.number, record.answers, not record.waiting)

    def answered(self, number: int, answer: Answer) -> None:
        if record := self._records.get(number):
            record.waiting.pop(answer[0], None)
            record.answers.append(answer)
            self._report(number, [answer], not record.waiting)

    def member_died(self, member: Member) -> None:
        for root in [root for root, proc in self._procs.items() if proc is member]:
            assert member.death is not None
            del self._procs[root]
            self._gone(root, *member.death)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._records.pop(number, None)

    def keep_only(self, numbers: frozenset[int]) -> None:
        self.forget(self._records.keys() - numbers)

    def end(self) -> None:
        for proc in self._procs.values():
            proc.send(("cast_end", self._stream))

    def _found(self, root: int, proc: Member) -> None:
        if self._sender in proc.restarted_by:
            # Its casts since then skip this rank, so any other was for the process before.
            self._gone(root, "The process ended, and has been restarted since the call.", False)
        else:
            self._procs[root] = proc
            self._settle(root)

    def _gone(self, root: int, cause: str, expected: bool) -> None:
        self._deaths[root] = (cause, expected)
        news = ("cast_gone", self._stream, (root,), cause, expected, False)
        self._session.tell(self._sender[0], news)
        for number, record in list(self._records.items()):
            for rank in [rank for rank, waiting in record.waiting.items() if waiting == root]:
                self.answered(number, self._absence(root, rank))
        self._settle(root)

    def _settle(self, root: int) -> None:
        self._unfound.discard(root)
        if not self._unfound:
            early, self._early = self._early, []
            for cast in early:
                self._hand_out(cast)

    def _absence(self, root: int, rank: int) -> Answer:
        cause, expected = self._deaths[root]
        return rank, 1, GONE | (STOPPED if expected else DEAD), marshal.dumps(cause), ()

    def _hand_out(self, cast: Cast) -> None:
        record = _Record()
        head = ("cast", self._stream, self._sender[0], cast.number, cast.wants)
        one_way = cast.flags & ONE_WAY
        for root, rank in _ranks_within(cast.view, self._roots):
            if root in cast.skipped:
                continue
            if proc := self._procs.get(root):
                token = cast.token if one_way else cast.token + rank
                frame = (cast.kind, cast.flags, token, rank, root, cast.route, cast.body)
                proc.send((*head, root in cast.marked, frame, cast.buffers))
                record.waiting[rank] = root
            else:
                record.answers.append(self._absence(root, rank))
                cause, expected = self._deaths[root]
                if one_way and expected and cast.token:
                    news = ("cast_returned", cast.token, cast.route, cause)
                    self._session.tell(self._sender[0], news)
        if cast.wants:
            self._records[cast.number] = record
            self._report(cast.number, record.answers, not record.waiting)
