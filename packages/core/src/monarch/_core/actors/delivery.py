"""One call on the receiving side."""

from __future__ import annotations

import marshal
from typing import Any, NamedTuple

from monarch._core.actors import loans
from monarch._core.runtime import wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import MESSAGE_OVERHEAD, ONE_WAY
from monarch._core.shape import Extent
from monarch.transport import REPLY, Buffers, Frame


class Route(NamedTuple):
    """A decoded call route.

    An empty `method` asks whether the actor has started or, with a port, about a loan.
    """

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

    def answer_lender(self, loss: Loss | None = None) -> None:
        loan = self.body
        self.drop()
        loans.answer_lender(self.link, self.token, (loan, self.rank), loss)

    def refuse(self, loss: Loss, destination: str | None = None) -> None:
        """Tell the caller that the actor is gone.

        A one-way message is returned only if it came after a stop: the owner hears of failures.
        """
        if self.route.explicit_port and not self.route.method:
            self.answer_lender(loss)
            return
        self.drop()
        if not self.flags & ONE_WAY:
            flags = wire.STOPPED if loss.expected else wire.DEAD
            self.link.send(REPLY, flags, self.token, 0, 0, b"", marshal.dumps(loss.cause))
        elif destination is not None and loss.expected and self.token:
            why = f"the actor has status: stopped ({loss.cause})"
            self.link.send(wire.BOUNCE, 0, self.token, 0, 0, marshal.dumps((destination, why)))
