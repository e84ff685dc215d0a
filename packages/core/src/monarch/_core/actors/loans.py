"""Follow a response port that was sent to other actors, so that its call cannot wait for ever.

Each sending is a loan. When the lender lets go of its own copy, it calls the borrowers. That call
queues behind the message which carried the port, and ends as any call does if they die.

Threading: any thread. `recall` is safe in a finaliser.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from monarch._core.actors.casting import cast
from monarch._core.actors.context import current_instance
from monarch._core.actors.payload import pack_value, unpack_value
from monarch._core.futures.callbacks import run_later
from monarch._core.futures.future import Promise
from monarch._core.futures.waiting import after_all
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Loss
from monarch._core.runtime.links import LAST_REPLIES_PATIENCE
from monarch.transport import Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.actors.ports import Port
    from monarch._core.meshes.actor_mesh import ActorMesh

Fate: TypeAlias = str | None
"""Why no answer will come from a port, or None if one was sent."""


class Loan:
    """One sending of a port, and the sink for what its borrowers report."""

    token = 0
    wants_each_at_once = True

    def __init__(self, mesh: ActorMesh[object]) -> None:
        self.id = os.urandom(8).hex()
        self.fate: Promise[Fate] = Promise()
        self._mesh = mesh
        self._reasons: dict[int, str] = {}

    def ask(self) -> None:
        mesh = self._mesh
        view = (tuple(mesh._shape.labels), tuple(mesh._shape.ndslice.sizes))
        route = marshal.dumps((mesh._group.uid, "", True, *view))
        cast(mesh._destinations, wire.CALL, route, pack_value(((self.id,), None)), self)

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        if frame[1] & (wire.DEAD | wire.STOPPED):
            self.lose(rank, Loss(marshal.loads(frame[6]), bool(frame[1] & wire.STOPPED)))
        else:
            self._hear(rank, unpack_value(frame[1], frame[6], None))

    def lose(self, rank: int, loss: Loss) -> None:
        reason = f"which has {'stopped' if loss.expected else 'failed'}: {loss.cause}"
        # An answer sent just before the end takes another way to the caller, and must come first.
        slot.runtime().poller.call_later(LAST_REPLIES_PATIENCE, partial(self._hear, rank, reason))

    def _hear(self, rank: int, fate: Fate) -> None:
        if fate is None:
            self.fate.set_result(None)
            return
        self._reasons[rank] = fate
        if len(self._reasons) == len(self._mesh._shape):
            reason = max(self._reasons.values(), key=len)  # A death says more than a drop.
            self.fate.set_result(f"handed it to {self._mesh._group.name}, {reason}")


def recall(loans: Sequence[Loan], settle: Callable[[Fate], None]) -> None:
    """Call `settle` once the borrowers have answered or no longer can."""

    def conclude() -> None:
        fates = [loan.fate.future.get() for loan in loans]
        settle(None if None in fates else fates[0])

    def ask() -> None:
        for loan in loans:
            loan.ask()
        after_all([loan.fate.future for loan in loans], "")._when_done(partial(run_later, conclude))

    if slot.current is not None and not slot.ending:
        slot.current.poller.call_soon(partial(run_later, ask))


def borrow(loan: str) -> Promise[Fate]:
    """Record that the current actor holds a lent port, and return where its fate goes."""
    return current_instance()._borrowed.setdefault(loan, Promise())


def answer_lender(port: Port[Fate], loan: str) -> None:
    """The built-in endpoint that `Loan.ask` calls."""
    fate = current_instance()._borrowed.pop(loan, None)
    if fate is None:
        port.send("which never got it")
    else:
        fate.future._when_done(lambda: port.send(fate.future.get()))
