"""Find the actor that a frame is for, or say why there is none.

A call can overtake the spawn of its actor when they come from different
processes, so a call for an unknown actor is held for a while.

Threading: every method is for any thread.
"""

from __future__ import annotations

import marshal
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING

from monarch._core import settings
from monarch._core.actors.async_cell import AsyncCell
from monarch._core.actors.cell import FAILURE_PATIENCE, Cell, SpawnOrder
from monarch._core.actors.delivery import Delivery, Route
from monarch._core.actors.sync_cell import SyncCell
from monarch._core.futures.future import Future
from monarch._core.futures.waiting import after_all
from monarch._core.runtime import wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Extent
from monarch.transport import REPLY, Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

_MOST_ROUTES = 4096
_MOST_GRAVES = 4096

Key = tuple[str, int]


class Directory:
    """This process's actors, by mesh and root rank."""

    def __init__(self, runtime: Runtime) -> None:
        self.lock = RLock()
        self.cells: dict[Key, Cell] = {}
        self._runtime = runtime
        self._routes: dict[bytes, Route] = {}
        self._graves: dict[Key, Loss] = {}
        self._early: dict[Key, list[Delivery]] = {}

    def call(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        route = self._routes.get(frame[5]) or self._decode(frame[5])
        delivery = Delivery(link, frame, buffers, route)
        key = (route[0], frame[4])
        cell = self.cells.get(key)
        if cell is not None:
            cell.post(delivery)
            return
        with self.lock:
            if (cell := self.cells.get(key)) is not None:
                cell.post(delivery)
            elif (loss := self._graves.get(key)) is not None:
                delivery.refuse(loss, f"{route.uid}.{route.method}")
            else:
                if key not in self._early:
                    self._early[key] = []
                    timeout = settings.get("message_delivery_timeout")
                    self._runtime.poller.call_later(timeout, partial(self._never_came, key))
                self._early[key].append(delivery)

    def spawn(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        order = SpawnOrder(*marshal.loads(frame[5]))
        cell = (AsyncCell if order.is_async else SyncCell)(
            self._runtime, order, link, frame, buffers
        )
        key = (order.uid, frame[4])
        with self.lock:
            self._graves.pop(key, None)
            cell.inbox.extend(self._early.pop(key, ()))
            self.cells[key] = cell
        cell.start()

    def stop(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        uid, reason, patience = marshal.loads(frame[5])
        done = partial(link.send, REPLY, 0, frame[2])
        with self.lock:
            cell = self.cells.get((uid, frame[4]))
            if cell is None:
                self._dig((uid, frame[4]), Loss(reason, True))
        if cell is None:
            done()
        else:
            cell.stop_within(reason, patience, bool(frame[1] & wire.DRAIN))
            cell.finished.future._when_done(done)

    def bury(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        uid, cause = marshal.loads(frame[5])
        with self.lock:
            if (uid, frame[4]) not in self.cells:
                self._dig((uid, frame[4]), Loss(cause, False))

    def cancel(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        cell = self.cells.get((marshal.loads(frame[5]), frame[4]))
        if cell is not None:
            cell.cancel(link, frame[2])

    def retire(self, cell: Cell) -> None:
        """Forget a finished actor, and remember why it ended."""
        key = (cell.order.uid, cell.slot)
        assert cell.end is not None
        with self.lock:
            if self.cells.get(key) is cell:
                self._dig(key, cell.end)
                del self.cells[key]

    def stop_orphans(self, owner: ProcAddress) -> None:
        """Stop the actors that a dead process owned."""
        for cell in list(self.cells.values()):
            if cell.owner.address == owner:
                cell.stop_within("its owner's process is gone", FAILURE_PATIENCE)

    def stop_all(self, reason: str, patience: float, *, services: bool) -> Future[None]:
        """Stop users' actors, or else services, which first finish their messages."""
        cells = [cell for cell in list(self.cells.values()) if cell.order.is_service == services]
        for cell in cells:
            cell.stop_within(reason, patience, drain=services)
        return after_all([cell.finished.future for cell in cells], "the proc's actors to stop")

    def _decode(self, encoded: bytes) -> Route:
        uid, method, explicit_port, labels, sizes = marshal.loads(encoded)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        route = self._routes[encoded] = Route(uid, method, explicit_port, Extent(labels, sizes))
        return route

    def _dig(self, key: Key, loss: Loss) -> None:
        self._graves[key] = loss
        if len(self._graves) > _MOST_GRAVES:
            del self._graves[next(iter(self._graves))]
        for delivery in self._early.pop(key, ()):
            delivery.refuse(loss)

    def _never_came(self, key: Key) -> None:
        with self.lock:
            if key in self._early:
                cause = (
                    "This proc has no such actor: it ended long ago, or its spawn did not arrive "
                    "within message_delivery_timeout."
                )
                self._dig(key, Loss(cause, False))
