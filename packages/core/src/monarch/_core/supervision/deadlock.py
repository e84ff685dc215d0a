"""Find actors that wait for themselves, directly or through others.

An actor that has waited a while sends a probe after each unanswered call. The
receiver finds the message that holds the call up, and passes the probe along
whatever that message waits for. A probe that comes back to the message that
sent it has gone round a cycle, and the wait is failed with the cycle's story.
The message `None` stands for what blocks an actor outside any: `__init__` or a hook.

Threading: probes run under the reader role and only look at other threads' state.
"""

from __future__ import annotations

import marshal
import os
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from monarch._core import settings
from monarch._core.actors.delivery import Delivery
from monarch._core.actors.replies import Reply
from monarch._core.futures.future import Future
from monarch._core.futures.waiting import Mapped
from monarch._core.runtime import wire
from monarch._core.runtime.link import Link
from monarch.transport import Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.actors.cell import Cell

Path: TypeAlias = tuple[str, ...]
"""The endpoints that a probe has passed."""


class DeadlockError(RuntimeError):
    """An actor waits for a call that cannot start until that wait is over."""

    __module__ = "monarch.actor"


class DeadlockWatch:
    """One actor's part in the search."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._armed = False
        self._sent: dict[bytes, tuple[Delivery | None, Reply[Any]]] = {}
        self._seen: deque[tuple[bytes, int]] = deque(maxlen=256)

    def arm(self) -> None:
        """The actor has begun to wait. Costs one timer per `deadlock_timeout`, not one a wait."""
        if not self._armed and (timeout := settings.get("deadlock_timeout")):
            self._armed = True
            self._cell._runtime.poller.call_later(timeout, self._check)

    def on_probe(self, link: Link, frame: Frame, probe: bytes, path: Path) -> None:
        cell = self._cell
        is_call = partial(_is_call, link, frame[2])
        is_spawn = link is cell.owner and frame[2] in cell._spawn_token
        if is_spawn or any(map(is_call, cell.inbox.copy())):
            holder = cell.running
        elif (holder := next(filter(is_call, cell.unanswered.copy()), None)) is None:
            return
        delivery, reply = self._sent.get(probe, (None, None))
        if holder is delivery and reply is not None:
            reply._fail(DeadlockError(_story(path)))
        elif (probe, id(holder)) not in self._seen:
            self._seen.append((probe, id(holder)))
            for reply in self._awaited_by(holder):
                self._send(reply, probe, (*path, self._label(holder)))

    def _check(self) -> None:
        self._armed = False
        self._sent = {}
        running = self._cell.running
        for reply in self._awaited_by(running):
            probe = os.urandom(8)
            self._sent[probe] = (running, reply)
            self._send(reply, probe, (self._label(running),))
            self.arm()

    def _awaited_by(self, delivery: Delivery | None) -> list[Reply[Any]]:
        futures = [f for future in self._cell.awaited_by(delivery) for f in _underlying(future)]
        return [f for f in futures if isinstance(f, Reply) and f.token and not f.done()]

    def _send(self, reply: Reply[Any], probe: bytes, path: Path) -> None:
        target = reply.target
        route = marshal.dumps((target.uid, probe, path))
        for rank in reply.waiting_for():
            address, _, root_rank = target.placement.destination(target.shape, rank)
            link = self._cell._runtime.links.to(address)
            link.send(wire.PROBE, 0, reply.token_of(rank), rank, root_rank, route)

    def _label(self, delivery: Delivery | None) -> str:
        cell = self._cell
        if delivery is not None:
            return f"{cell.name}.{delivery.route.method} (rank {cell.slot})"
        return f"{cell.name}{'.__init__' if cell.actor is None else ''} (rank {cell.slot})"


def on_probe(cells: dict[tuple[str, int], Cell], link: Link, frame: Frame, _: Buffers) -> None:
    uid, probe, path = marshal.loads(frame[5])
    if (cell := cells.get((uid, frame[4]))) is not None:
        cell.deadlocks.on_probe(link, frame, probe, path)


def _is_call(link: Link, token: int, delivery: Delivery) -> bool:
    return delivery.token == token and delivery.link is link and not delivery.flags & wire.ONE_WAY


def _underlying(future: Future[Any]) -> list[Future[Any]]:
    if isinstance(future, Mapped):
        return _underlying(future._source)
    parts = tuple(getattr(future, "_needs", ()))
    return [inner for part in parts for inner in _underlying(part)] or [future]


def _story(path: Path) -> str:
    return (
        f"Deadlock: {', which waits for '.join((*path, 'the first again'))}. An actor handles one "
        "message at a time, so the call can never start. Call a plain method on self instead, "
        "send with broadcast, or make the waiting endpoint an async @concurrent_endpoint."
    ).replace(", which waits", " waits", 1)
