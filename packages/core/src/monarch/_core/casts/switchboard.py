"""Give each message about a stream to that stream's root or relay in this agent.

Threading: the agent's loop.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from .messages import Answer, Cast, Plan
from .relay import Relay
from .root import Root

if TYPE_CHECKING:
    from monarch._core.host.member import Member
    from monarch._core.host.session import Session

_REMEMBERED_ENDS = 4096
_TIMEOUTS_TO_OUTLIVE_SENDER = 4


class Switchboard:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._roots: dict[str, Root] = {}
        self._relays: dict[str, Relay] = {}
        self._ended: dict[str, None] = {}
        session.member_handlers.update(
            cast_open=self._open,
            cast=lambda member, cast: self._roots[cast.stream].cast(cast),
            cast_finish=lambda member, stream, numbers: self._roots[stream].finish(numbers),
            cast_close=lambda member, stream: self._close(stream),
            cast_answer=self._answer,
        )
        session.host_handlers.update(
            cast_plan=self._plan,
            cast=self._cast,
            cast_answers=self._answers,
            cast_unreachable=self._unreachable,
            cast_forget=self._forget,
            cast_end=self._end,
        )

    def member_died(self, member: Member) -> None:
        for relay in list(self._relays.values()):
            relay.leaves.member_died(member)
        for stream, root in self._roots.items():
            if root.sender is member:
                # Its last broadcasts may still need a repair.
                delay = _TIMEOUTS_TO_OUTLIVE_SENDER * self._session.setting("host_timeout", 10)
                self._session.poller.call_later(delay, partial(self._close, stream))

    def host_lost(self, host: str, cause: str, expected: bool) -> None:
        for root in list(self._roots.values()):
            root.host_lost(host, cause, expected)
        for relay in list(self._relays.values()):
            relay.host_lost(host)

    def _open(
        self, sender: Member, stream: str, uid: str, hosts: list[str], per_host: int, fanout: int
    ) -> None:
        plan = Plan(stream, sender.life, uid, per_host, fanout, list(enumerate(hosts)))
        self._roots[stream] = Root(self._session, sender, plan)

    def _close(self, stream: str) -> None:
        if root := self._roots.pop(stream, None):
            root.end()

    def _answer(self, member: Member, stream: str, number: int, answer: Answer) -> None:
        if relay := self._relays.get(stream):
            relay.leaves.answered(number, answer)

    def _plan(self, parent: str, plan: Plan) -> None:
        if relay := self._relays.get(plan.stream):
            relay.replan(parent, plan)
        elif plan.stream not in self._ended:
            self._relays[plan.stream] = Relay(self._session, parent, plan)

    def _cast(self, parent: str, epoch: int, cast: Cast) -> None:
        if relay := self._relays.get(cast.stream):
            relay.cast(epoch, cast)

    def _answers(
        self, child: str, stream: str, to_root: bool, number: int, answers: list[Answer], last: bool
    ) -> None:
        if not to_root:
            if relay := self._relays.get(stream):
                relay.answered(child, number, answers, last)
        elif answers and (root := self._roots.get(stream)):
            root.sender.send(("cast_answers", stream, number, answers))

    def _unreachable(self, child: str, stream: str, to_root: bool, host: str) -> None:
        if node := (self._roots if to_root else self._relays).get(stream):
            node.unreachable(host)

    def _forget(self, parent: str, stream: str, numbers: list[int]) -> None:
        if relay := self._relays.get(stream):
            relay.forget(numbers)

    def _end(self, parent: str, stream: str) -> None:
        self._ended[stream] = None
        if len(self._ended) > _REMEMBERED_ENDS:
            del self._ended[next(iter(self._ended))]
        if relay := self._relays.pop(stream, None):
            relay.end()
