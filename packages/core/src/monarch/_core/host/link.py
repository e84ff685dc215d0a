"""One agent's link to another: ordered messages, and the judgement that the peer is lost.

Time is counted in this agent's own ticks, so an agent that was itself suspended or starved
blames nobody. TCP doubles its pauses between retransmissions, which would make a partition of
7 s last 13. So while pings go unanswered the dialling side also tries fresh connections, and
one that succeeds is a sign of life for both sides.

Threading: the agent's loop.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from monarch.transport import Address, Connection, Credentials

from .member import Message

if TYPE_CHECKING:
    from .links import Links

_TICKS = 10
"""Ticks in one `host_timeout`."""

_PROBE_AFTER = 2
_STALLED_AFTER = 4 * _TICKS
_LINGER = 2.0


class Link:
    """What is sent before there is a socket is queued."""

    def __init__(self, links: Links, host: str, timeout: float) -> None:
        self.host = host
        self.timeout = timeout
        self.route: tuple[Address, Credentials] | None = None
        """How to dial the peer, if this side knows."""
        self.is_up = False
        self.is_over = False
        self.when_settled: list[Callable[[], object]] = []
        self._links = links
        self._poller = links.session.poller
        self._silent = 0
        self._unread = 0
        self._unanswered = 0
        self._probing = False
        self._dialled = False
        # Two agents may dial each other at once. Each then sends on its own connection only.
        self._connections = [self._new_connection()]
        self.send = self._connections[0].send_control

    def connect(self, sock: socket.socket, *, dialled: bool) -> None:
        self._dialled = dialled
        self._connections[0].attach(sock)
        self.is_up = True
        self._poller.call_later(self.timeout / _TICKS, self._tick)
        self._settle()

    def also_listen_to(self, sock: socket.socket) -> None:
        self._connections.append(self._new_connection())
        self._connections[-1].attach(sock)

    def saw_life(self) -> None:
        self._silent = 0

    def close(self) -> None:
        self.is_over = True
        for connection in self._connections:
            connection.close_now("the link is over")
        self._settle()

    def leave(self, why: str, expected: bool) -> None:
        """Tell the peer why we go. It hangs up when it has read that and all before it."""
        self.is_over = True
        if self.is_up:
            self.send(("bye", why, expected))
            self._links.session.agent.lingering.add(self)
            self._poller.call_later(_LINGER, self.close)
        else:
            self.close()

    def _settle(self) -> None:
        while self.when_settled:
            self.when_settled.pop()()

    def _new_connection(self) -> Connection:
        return Connection(self._poller, on_close=self._on_close, on_control=self._on_message)

    def _on_close(self, connection: Connection, reason: str) -> None:
        if self.is_over:
            self._links.session.agent.stop_lingering(self)
        else:
            self._links.lose(self, f"its agent ended or the connection broke ({reason})")

    def _on_message(self, connection: Connection, message: Message, fd: int | None) -> None:
        self._silent = self._unread = 0
        if message[0] == "bye":
            self._links.lose(self, message[1], message[2])
        elif self.is_over:
            pass
        elif message[0] == "ping":
            connection.send_control(("pong",))
        elif message[0] == "pong":
            self._unanswered = 0
        else:
            self._links.session.from_host(self.host, message)

    def _tick(self) -> None:
        if self.is_over:
            return
        self._silent += 1
        self._unread += 1
        if self._silent >= _TICKS or self._unread >= _STALLED_AFTER:
            self._links.lose(
                self,
                f"no heartbeat for {self.timeout:g} s (the setting host_timeout); the machine or "
                "the network to it is down",
            )
            return
        self._poller.call_later(self.timeout / _TICKS, self._tick)
        if self._dialled:
            if self._unanswered >= _PROBE_AFTER and not self._probing:
                self._probing = True
                self._links.call(self, {"kind": "probe"}, 2.0, self._probed)
            self._unanswered += 1
            self.send(("ping",))

    def _probed(self, outcome: socket.socket | Exception) -> None:
        self._probing = False
        if not isinstance(outcome, Exception):
            outcome.close()
            self.saw_life()
