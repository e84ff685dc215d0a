"""Follow a response port that was sent to other actors, so that its call cannot wait for ever.

Each sending is a loan. When the lender lets go of its own copy, it asks the borrowers what became
of theirs. The question travels as a call, so it queues behind the message that carried the port.
The borrower's process answers it, even if the actor has ended.

Threading: any thread. `recall` is safe in a finaliser.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from monarch._core.actors.casting import cast
from monarch._core.futures.callbacks import run_later
from monarch._core.futures.future import Promise
from monarch._core.futures.waiting import after_all
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.links import LAST_REPLIES_PATIENCE
from monarch.transport import REPLY, Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.meshes.actor_mesh import ActorMesh

Fate: TypeAlias = str
"""Why no answer will come from a port, as in "dropped it". Empty if one was or may be sent."""

_NEVER_GOT_IT = "never got it"

_borrowed: dict[tuple[bytes, int], Promise[Fate]] = {}


class Loan:
    """One sending of a port, and the sink for what its borrowers report."""

    token = 0
    wants_each_at_once = True

    def __init__(self, mesh: ActorMesh[object]) -> None:
        self.id = os.urandom(12)
        self.fate: Promise[Fate] = Promise()
        self._mesh = mesh
        self._fates: dict[int, Fate] = {}

    def ask(self) -> None:
        mesh = self._mesh
        view = (tuple(mesh._shape.labels), tuple(mesh._shape.ndslice.sizes))
        route = marshal.dumps((mesh._group.uid, "", True, *view))
        cast(mesh._destinations, wire.CALL, route, (0, self.id, None), self)

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        self._hear(rank, marshal.loads(frame[6]))

    def lose(self, rank: int, loss: Loss) -> None:
        # An answer sent just before the end takes another way to the caller, and should come first.
        hear = partial(self._hear, rank, fate_of(loss))
        slot.runtime().poller.call_later(LAST_REPLIES_PATIENCE, hear)

    def _hear(self, rank: int, fate: Fate) -> None:
        self._fates[rank] = fate
        if not fate:
            self.fate.set_result("")
        elif len(self._fates) == len(self._mesh._shape):
            telling = max(self._fates.values(), key=lambda each: (each != _NEVER_GOT_IT, len(each)))
            self.fate.set_result(f"handed it to {self._mesh._group.name}, which {telling}")


def fate_of(loss: Loss) -> Fate:
    return f"has {'stopped' if loss.expected else 'failed'}: {loss.cause}"


def recall(loans: Sequence[Loan], settle: Callable[[Fate], None]) -> None:
    """Call `settle` once the borrowers have answered or no longer can."""

    def conclude() -> None:
        fates = [loan.fate.future.get() for loan in loans]
        settle(fates[0] if all(fates) else "")

    def ask() -> None:
        for loan in loans:
            loan.ask()
        after_all([loan.fate.future for loan in loans], "")._when_done(partial(run_later, conclude))

    if slot.current is not None and not slot.ending:
        slot.current.poller.call_soon(partial(run_later, ask))


def borrow(key: tuple[bytes, int]) -> Promise[Fate]:
    """Record that a rank holds the port of a loan, and return where its fate goes."""
    return _borrowed.setdefault(key, Promise())


def answer_lender(link: Link, token: int, key: tuple[bytes, int], loss: Loss | None) -> None:
    """Reply to `Loan.ask` once the fate is known. `loss` says why the actor is gone, if it is."""

    def reply(fate: Fate) -> None:
        link.send(REPLY, 0, token, 0, 0, b"", marshal.dumps(fate))

    if (held := _borrowed.pop(key, None)) is None:
        reply(_NEVER_GOT_IT if loss is None else fate_of(loss))
    else:
        held.future._when_done(lambda: reply(held.future.get()))
