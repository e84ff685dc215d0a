"""A process with a control link to this agent: a proc, or the client.

Threading: the agent's loop.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeAlias

from monarch.transport import Connection

if TYPE_CHECKING:
    from .session import Session

Address: TypeAlias = tuple[str, str]
"""A host's name, and a process's name on it."""

Life: TypeAlias = tuple[Address, int]
"""One incarnation of a process."""

Message: TypeAlias = tuple[Any, ...]

CLIENT = "client"


class Member:
    def __init__(self, session: Session, name: str, incarnation: int = 0) -> None:
        self.session = session
        self.address: Address = (session.host, name)
        self.incarnation = incarnation
        self.life: Life = (self.address, incarnation)
        self.death: tuple[str, bool] | None = None
        self.watching: set[Life] = set()
        self.known_on: set[str] = set()
        """The other hosts that must hear of this process's death."""
        self.restarted_by: frozenset[Life] = frozenset()
        """Who asked for this incarnation or an earlier one."""
        self.link = Connection(session.poller, on_close=self._on_close, on_control=self._on_control)

    def send(self, message: Message, fd: int | None = None) -> None:
        self.link.send_control(message, fd)

    def link_closed(self) -> None:
        self.session.end("its client has gone")

    def _on_close(self, link: Connection, reason: str) -> None:
        self.link_closed()

    def _on_control(self, link: Connection, message: Message, fd: int | None) -> None:
        try:
            self.session.from_member(self, message, fd)
        finally:
            if fd is not None and fd >= 0:
                os.close(fd)
