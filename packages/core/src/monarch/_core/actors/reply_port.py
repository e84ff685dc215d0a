"""The port of an endpoint that answers by itself."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from monarch._core.actors.context import current_message
from monarch._core.actors.errors import pack_error
from monarch._core.actors.loans import Fate, Loan, borrow, recall
from monarch._core.actors.payload import Payload, outgoing_call
from monarch._core.actors.ports import Port
from monarch._core.runtime import slot, wire
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import REPLY

if TYPE_CHECKING:
    from monarch._core.actors.cell import Cell
    from monarch._core.actors.delivery import Delivery
    from monarch._core.futures.future import Promise

T = TypeVar("T")


class ReplyPort(Port[T]):
    """Answers one call, from any actor. The call fails once no copy is left to answer it."""

    _fate: Promise[Fate] | None = None
    _loans: tuple[Loan, ...] = ()
    _escaped = False
    """Whether a copy went where it cannot be followed: into a reply, a port or a file."""

    def __init__(
        self,
        address: ProcAddress,
        token: int | None,
        cell: Cell | None = None,
        delivery: Delivery | None = None,
    ) -> None:
        super().__init__(address, b"", once=token is not None)
        self._token = token
        self._cell = cell
        self._delivery = delivery

    def _report(self, error: BaseException) -> None:
        if not self._used:
            self.exception(error)

    def _post(self, payload: Payload) -> None:
        if self._token is None:
            return  # The caller broadcast, and wants no answer.
        flags, body, buffers = payload
        if self._delivery is not None:
            self._delivery.link.send(REPLY, flags, self._token, 0, 0, b"", body, buffers)
        else:
            link = slot.runtime().links.to(self._address)
            link.send(wire.FORWARDED_REPLY, flags, self._token, 0, 0, b"", body, buffers)
        if self._fate is not None:
            self._fate.set_result("")
        self._let_go()

    def _let_go(self) -> None:
        cell, self._cell = self._cell, None
        if cell is not None:
            cell.unanswered.discard(self._delivery)

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._let_go()
        call = outgoing_call()
        if self._token is None or call is None or call.mesh is None:
            self._escaped = True
            return ReplyPort, (self._address, self._token)
        loan = Loan(call.mesh)
        self._loans += (loan,)
        return _borrowed, (self._address, self._token, loan.id)

    def __del__(self) -> None:
        self._give_up("dropped it")

    def _give_up(self, fate: Fate) -> None:
        """Say, once, that this copy will not answer from now on."""
        done = self._used or self._escaped
        settle = partial(_settle, self._delivery, self._fate)
        loans, lender, cell = self._loans, self._fate, self._cell
        self._loans, self._fate = (), None
        if loans:
            recall(loans, lambda theirs: settle("" if done else theirs))
        elif lender is not None:
            settle("" if done else fate)
        elif cell is not None and cell.end is None and self._delivery in cell.unanswered:
            self._let_go()
            settle(fate)


def _borrowed(address: ProcAddress, token: int, loan: bytes) -> ReplyPort[Any]:
    port: ReplyPort[Any] = ReplyPort(address, token)
    if (message := current_message.get()) is not None:
        port._fate = borrow((loan, message[1]))
        message[0]._borrowed.add(port)
    return port


def _settle(delivery: Delivery | None, lender: Promise[Fate] | None, fate: Fate) -> None:
    """Pass a port's fate back: to the actor that lent it, or else to the caller."""
    if lender is not None:
        lender.set_result(fate)
    elif delivery is not None and fate:
        error = RuntimeError(
            f"The response port is gone without an answer: the endpoint {fate.rstrip('.')}. "
            "Whoever holds it must call port.send(value) or port.exception(error)."
        )
        delivery.link.send(REPLY, wire.RAISED, delivery.token, 0, 0, b"", pack_error(error))
