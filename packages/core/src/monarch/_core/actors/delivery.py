"""One call on the receiving side, and the ways to answer it."""

from __future__ import annotations

import marshal
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from monarch._core.actors.errors import pack_error
from monarch._core.actors.payload import Payload
from monarch._core.actors.ports import Port
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import MESSAGE_OVERHEAD, ONE_WAY, ProcAddress
from monarch._core.shape import Extent
from monarch.transport import REPLY, Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.actors.cell import Cell

T = TypeVar("T")


class Route(NamedTuple):
    """A decoded call route. An empty `method` only asks whether the actor has started."""

    uid: str
    method: str
    explicit_port: bool
    extent: Extent


class IncomingCall(NamedTuple):
    """What an interceptor is told about the call that it surrounds."""

    actor_name: str
    method: str
    rank: int
    annotations: dict[str, Any]


class Delivery:
    """A call that waits for its actor or runs on it."""

    __slots__ = ("body", "buffers", "extras", "flags", "link", "rank", "route", "size", "token")

    def __init__(self, link: Link, frame: Frame, buffers: Buffers, route: Route) -> None:
        self.link = link
        _, self.flags, self.token, self.rank, _, _, self.body = frame
        self.buffers = buffers
        self.route = route
        self.extras: dict[str, Any] | None = None
        self.size = MESSAGE_OVERHEAD + len(self.body) + (sum(map(len, buffers)) if buffers else 0)

    def drop(self) -> None:
        """Take the message off the queue unread."""
        self.body, self.buffers = b"", None
        self.link.processed(self.size)
        self.size = 0

    def refuse(self, loss: Loss, destination: str | None = None) -> None:
        """Tell the caller that the actor is gone.

        A one-way message is returned only if it came after a stop: the owner hears of failures.
        """
        self.drop()
        if not self.flags & ONE_WAY:
            flags = wire.STOPPED if loss.expected else wire.DEAD
            self.link.send(REPLY, flags, self.token, 0, 0, b"", marshal.dumps(loss.cause))
        elif destination is not None and loss.expected and self.token:
            why = f"the actor has status: stopped ({loss.cause})"
            self.link.send(wire.BOUNCE, 0, self.token, 0, 0, marshal.dumps((destination, why)))


class ReplyPort(Port[T]):
    """The port of an endpoint that answers by itself. It can be handed to another actor."""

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

    def _post(self, payload: Payload) -> None:
        flags, body, buffers = payload
        if self._token is None:
            return  # The caller broadcast, and wants no answer.
        if self._delivery is not None:
            self._delivery.link.send(REPLY, flags, self._token, 0, 0, b"", body, buffers)
        else:
            link = slot.runtime().links.to(self._address)
            link.send(wire.FORWARDED_REPLY, flags, self._token, 0, 0, b"", body, buffers)
        self._let_go()

    def _let_go(self) -> None:
        cell, self._cell = self._cell, None
        if cell is not None:
            cell.unanswered.discard(self._delivery)

    def __reduce__(self) -> tuple[Any, ...]:
        self._let_go()
        return ReplyPort, (self._address, self._token)

    def __del__(self) -> None:
        cell, delivery = self._cell, self._delivery
        if cell is not None and cell.end is None and delivery in cell.unanswered:
            error = RuntimeError(
                "The endpoint dropped its response port without an answer. "
                "Call port.send(value) or port.exception(error)."
            )
            self._post((wire.RAISED, pack_error(error), None))
