"""Open links through the agent, and end them when their process dies.

A process's death shows twice, in either order: its socket closes, and its
agent says why. A link ends once both are known, so that replies sent just
before the death still arrive and errors carry the cause.

Threading: `to` and `replace` are for any thread; the rest runs under the reader role.
The lock is the supervisor's, so that news of a death cannot land after its restart.
"""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from functools import partial
from threading import RLock

from monarch._core.runtime import hooks
from monarch._core.runtime.control import Control
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import Buffers, Connection, Frame, Poller

_CAUSE_PATIENCE = 15.0
LAST_REPLIES_PATIENCE = 2.0
_NO_DESCRIPTOR = "this process ran out of file descriptors; raise the limit with `ulimit -n`"


class Links:
    """Every link of this process. All messages to one process take one link, in order."""

    def __init__(
        self,
        address: ProcAddress,
        poller: Poller,
        control: Control,
        lock: RLock,
        dispatch: Callable[[Link, Frame, Buffers], None],
        on_death: Callable[[ProcAddress, Loss], None],
        on_undelivered: Callable[[int, str, str], None],
    ) -> None:
        self.own = Link(address, dispatch)
        self.open: dict[ProcAddress, Link] = {address: self.own}
        self._every: dict[ProcAddress, list[Link]] = {}
        self._dialing: dict[int, Link] = {}
        self._lock = lock
        self._gone: Loss | None = None
        self._poller = poller
        self._control = control
        self._dispatch = dispatch
        self._on_death = on_death
        self._on_undelivered = on_undelivered
        control.on("connected", self._connected, with_fd=True)
        control.on("incoming", self._incoming, with_fd=True)
        control.on("refused", self._refused)
        control.on("died", self._died)

    def to(self, address: ProcAddress) -> Link:
        """Return the link to `address`, which queues messages until it is connected."""
        return self.open.get(address) or self._dial(address)

    def every(self) -> list[Link]:
        with self._lock:
            return [self.own, *(link for links in self._every.values() for link in links)]

    def replace(self, address: ProcAddress) -> Link | None:
        """Have a dead proc started again, and return the link that reaches the new one.

        Returns None if that was done already.
        """
        with self._lock:
            old = self.open.get(address)
            if old is not None:
                if old.replaces_dead:
                    return None
                old.superseded = True
                del self.open[address]
            self._control.send(("restart", address))
            link = self._dial(address)
            link.replaces_dead = True
            return link

    def end_all(self, loss: Loss) -> None:
        """End every link, now and from now on."""
        self._gone = loss
        for link in self.every():
            if link is not self.own:
                self._on_death(link.address, loss)
                self._end(link, loss)

    def _dial(self, address: ProcAddress) -> Link:
        if self._gone is None:
            self._control.open()
        with self._lock:
            if (link := self.open.get(address)) is not None:
                return link
            link = self._new(address, address[0] == self.own.address[0])
            if self._gone is not None:
                self._poller.call_soon(partial(self._end, link, self._gone))
                link.end(self._gone)
                return link
            request = next(self._control.ids)
            self._dialing[request] = link
            self._control.send(("connect", request, address))
            self.open[address] = link
            return link

    def _new(self, address: ProcAddress, same_machine: bool) -> Link:
        link = Link(address, self._dispatch)
        on_close = partial(self._closed, link)
        link.use(
            Connection(
                self._poller, on_frame=link.on_frame, on_close=on_close, same_machine=same_machine
            )
        )
        self._every.setdefault(address, []).append(link)
        return link

    def _attach(self, link: Link, incarnation: int, same_machine: bool, fd: int) -> None:
        assert link.connection is not None
        link.incarnation = incarnation
        if fd < 0:
            self._broken(link, _NO_DESCRIPTOR)
        else:
            link.connection.same_machine = same_machine
            link.connection.attach(socket.socket(fileno=fd))

    def _connected(self, request: int, incarnation: int, same_machine: bool, fd: int) -> None:
        self._attach(self._dialing.pop(request), incarnation, same_machine, fd)

    def _incoming(self, peer: ProcAddress, incarnation: int, same_machine: bool, fd: int) -> None:
        with self._lock:
            link = self._new(peer, same_machine)
            known = self.open.get(peer)
            if known is None or (known.incarnation is not None and known.incarnation < incarnation):
                self.open[peer] = link
        self._attach(link, incarnation, same_machine, fd)

    def _refused(self, request: int, cause: str, expected: bool) -> None:
        link = self._dialing.pop(request)
        loss = Loss(cause, expected)
        self._announce(link.address, loss, link)
        self._end(link, loss)
        if expected and link.last_one_way is not None:
            self._on_undelivered(*link.last_one_way, cause)

    def _died(self, address: ProcAddress, incarnation: int, cause: str, expected: bool) -> None:
        loss = Loss(cause, expected)
        with self._lock:
            links = list(self._every.get(address, ()))
        if not any((link.incarnation or 0) > incarnation for link in links):
            self._announce(address, loss)
        for link in links:
            if link.incarnation is None or link.incarnation > incarnation:
                continue
            assert link.connection is not None
            link.death = loss
            if link.connection.closed:
                self._end(link, loss)
            else:
                self._retire(link)
                self._poller.call_later(LAST_REPLIES_PATIENCE, partial(self._end, link, loss))

    def _announce(self, address: ProcAddress, loss: Loss, via: Link | None = None) -> None:
        with self._lock:
            if via is not None and via.superseded:
                return
            if (current := self.open.get(address)) is not None:
                current.replaces_dead = False
            self._on_death(address, loss)
        hooks.run_all(hooks.proc_lost, address, *loss)

    def _closed(self, link: Link, connection: Connection, reason: str) -> None:
        if link.loss is not None:
            return
        if link.death is not None:
            self._end(link, link.death)
        elif "descriptors" in reason or "could not be read" in reason:
            self._broken(link, reason)
        else:
            self._poller.call_later(_CAUSE_PATIENCE, partial(self._broken, link, reason))

    def _broken(self, link: Link, reason: str) -> None:
        if link.loss is None:
            host, name = link.address
            cause = f"The connection to proc {name} on {host} broke: {reason}."
            logging.getLogger("monarch").error("%s Messages on their way are lost.", cause)
            self._end(link, Loss(cause, False))

    def _retire(self, link: Link) -> None:
        with self._lock:
            if self.open.get(link.address) is link:
                del self.open[link.address]

    def _end(self, link: Link, loss: Loss) -> None:
        assert link.connection is not None
        self._retire(link)
        with self._lock:
            others = [other for other in self._every.pop(link.address, ()) if other is not link]
            if others:
                self._every[link.address] = others
        link.end(loss)
        link.connection.close_now(loss.cause)
