"""The top of one stream's tree, in the agent of the sender's host.

It keeps each cast until the sender says that every rank has had it. There is one way to repair
the tree: plan a new one, and send those casts again. Hosts drop what they have already seen.

Threading: the agent's loop.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .branches import Branches, split
from .messages import Cast, Plan

if TYPE_CHECKING:
    from monarch._core.host.member import Member
    from monarch._core.host.session import Session

_REPLAN_AFTER = 0.01
"""Hosts tend to go together."""

_FORGET_AFTER = 0.25


class Root:
    def __init__(self, session: Session, sender: Member, plan: Plan) -> None:
        self.sender = sender
        self._session = session
        self._plan = plan
        self._living = {host: index for index, host in plan.seats}
        self._adopted: set[str] = set()
        """Hosts that their relay could not reach. They hang from the root."""
        self._branches: Branches | None = None
        self._unfinished: dict[int, Cast] = {}
        self._finished: list[int] = []

    def cast(self, cast: Cast) -> None:
        branches = self._planned()
        self._unfinished[cast.number] = cast
        self._forward(branches, cast)

    def finish(self, numbers: list[int]) -> None:
        """Drop these casts, and soon have the hosts drop their answers to them."""
        for number in numbers:
            cast = self._unfinished.pop(number, None)
            if cast is not None and cast.wants:
                if not self._finished:
                    self._session.poller.call_later(_FORGET_AFTER, self._forget)
                self._finished.append(number)

    def unreachable(self, host: str) -> None:
        if host in self._living and host not in self._adopted:
            self._adopted.add(host)
            self._replan()

    def host_lost(self, host: str, cause: str, expected: bool) -> None:
        index = self._living.pop(host, None)
        if index is not None:
            self._adopted.discard(host)
            plan = self._plan
            ranks = range(index * plan.per_host, (index + 1) * plan.per_host)
            self.sender.send(("cast_gone", plan.stream, ranks, cause, expected, not expected))
            self._replan()

    def end(self) -> None:
        self._unfinished.clear()
        self._planned().tell_all(("cast_end", self._plan.stream))
        self._branches = None

    def _replan(self) -> None:
        if self._branches is not None:
            self._branches = None
            self._session.poller.call_later(_REPLAN_AFTER, self._resume)

    def _resume(self) -> None:
        if self._unfinished:
            self._planned()

    def _planned(self) -> Branches:
        if self._branches is None:
            plan = self._plan = self._plan._replace(
                epoch=self._plan.epoch + 1, unfinished=frozenset(self._unfinished)
            )
            seats = [(index, host) for host, index in self._living.items()]
            # Where many relays fail, workers probably cannot reach each other at all.
            alone = self._living if len(self._adopted) > plan.fanout else self._adopted
            parts = split([seat for seat in seats if seat[1] not in alone], plan.fanout)
            parts += [[seat] for seat in seats if seat[1] in alone]
            self._branches = Branches(self._session.send, plan, parts)
            for cast in list(self._unfinished.values()):
                self._forward(self._branches, cast)
        return self._branches

    def _forward(self, branches: Branches, cast: Cast) -> None:
        for host in branches.toward(cast.view):
            self._session.send(host, ("cast", self._plan.epoch, cast))

    def _forget(self) -> None:
        numbers, self._finished = self._finished, []
        if self._branches is not None:
            self._branches.tell_all(("cast_forget", self._plan.stream, numbers))
