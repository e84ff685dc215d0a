"""One host's place in one stream's tree: pass casts down, and merge answers on the way up.

Merging only saves frames. The sender counts the answers itself and ignores repeats, so a relay
may flush early, or lose what it holds to a new plan.

Threading: the agent's loop.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from monarch._core.runtime.wire import ANY_ERROR

from .branches import Branches, split
from .leaves import Leaves
from .messages import PROMPT_ANSWERS, Answer, Cast, Plan, merged

if TYPE_CHECKING:
    from monarch._core.host.session import Session

LINGER = 0.05
"""How long answers wait for slower ranks. After it, a timeout can name just the slow ones."""

_HERE = ""


class _Gather:
    def __init__(self, sources: set[str], prompt: bool) -> None:
        self.sources = sources
        self.prompt = prompt
        self.answers: list[Answer] = []


class Relay:
    def __init__(self, session: Session, parent: str, plan: Plan) -> None:
        self._session = session
        self._lingering: set[int] = set()
        self.leaves = Leaves(session, plan, self._answered_here)
        self._adopt(parent, plan)

    def replan(self, parent: str, plan: Plan) -> None:
        if plan.epoch > self._plan.epoch:
            self.leaves.keep_only(plan.unfinished)
            self._adopt(parent, plan)

    def cast(self, epoch: int, cast: Cast) -> None:
        if epoch != self._plan.epoch:
            return  # It comes again under the new plan.
        children = self._branches.toward(cast.view)
        if cast.wants:
            self._gathers[cast.number] = _Gather({_HERE, *children}, cast.wants == PROMPT_ANSWERS)
        for host in children:
            self._session.send(host, ("cast", epoch, cast))
        self.leaves.deliver(cast)

    def answered(self, source: str, number: int, answers: list[Answer], last: bool) -> None:
        gather = self._gathers.get(number)
        if gather is None:
            self._up("cast_answers", number, answers, False)
            return
        gather.answers += answers
        if last:
            gather.sources.discard(source)
        if not gather.sources or gather.prompt or any(a[2] & ANY_ERROR for a in answers):
            self._flush(number)
        elif answers:
            if not self._lingering:
                self._session.poller.call_later(LINGER, self._flush_lingering)
            self._lingering.add(number)

    def forget(self, numbers: list[int]) -> None:
        self._branches.tell_all(("cast_forget", self._plan.stream, numbers))
        self.leaves.forget(numbers)
        for number in numbers:
            self._gathers.pop(number, None)

    def host_lost(self, host: str) -> None:
        if self._branches.cut(host):
            self.unreachable(host)

    def unreachable(self, host: str) -> None:
        self._up("cast_unreachable", host)

    def end(self) -> None:
        self._branches.tell_all(("cast_end", self._plan.stream))
        self.leaves.end()

    def _adopt(self, parent: str, plan: Plan) -> None:
        self._parent = parent
        self._plan = plan
        self._gathers: dict[int, _Gather] = {}
        parts = split(plan.seats[1:], plan.fanout)
        self._branches = Branches(self._session.send, plan._replace(under_root=False), parts)

    def _answered_here(self, number: int, answers: list[Answer], last: bool) -> None:
        self.answered(_HERE, number, answers, last)

    def _flush_lingering(self) -> None:
        while self._lingering:
            self._flush(self._lingering.pop())

    def _flush(self, number: int) -> None:
        gather = self._gathers.get(number)
        if gather is None or (gather.sources and not gather.answers):
            return
        answers, gather.answers = merged(gather.answers), []
        if not gather.sources:
            del self._gathers[number]
        self._up("cast_answers", number, answers, not gather.sources)

    def _up(self, kind: str, *args: Any) -> None:
        # A parent that has lost its link to us reports that, and all is sent again.
        message = (kind, self._plan.stream, self._plan.under_root, *args)
        self._session.send(self._parent, message, if_linked=True)
