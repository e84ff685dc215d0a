"""Let the user's other processes, such as `monarch ps`, into a client's session.

The door is an abstract Unix socket, which leaves no file, named after the user and the client.
A guest has a control link like any proc's, so it is served while the client holds its GIL.

Threading: the agent's loop.
"""

from __future__ import annotations

import itertools
import os
import socket
from typing import TYPE_CHECKING

from .launch import door_prefix, is_same_user
from .member import Member

if TYPE_CHECKING:
    from .session import Session


class Guest(Member):
    def link_closed(self) -> None:
        self.death = (f"A visiting process on host {self.session.host_label} has left.", True)
        del self.session.members[self.address[1]]
        self.session.broker.member_died(self)


class Door:
    def __init__(self, session: Session, client_pid: int) -> None:
        self._session = session
        self._numbers = itertools.count()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{door_prefix()}{client_pid}-{os.urandom(8).hex()}")
        self._listener.listen()
        self._listener.setblocking(False)
        self._open()

    def _open(self) -> None:
        self._session.poller.watch(self._listener.fileno(), self._admit)

    def _admit(self) -> None:
        session = self._session
        try:
            sock, _ = self._listener.accept()
        except OSError:
            session.poller.unwatch(self._listener.fileno())
            session.poller.call_later(0.1, self._open)
            return
        if not is_same_user(sock):
            sock.close()
            return
        guest = Guest(session, f"guest-{next(self._numbers)}")
        session.members[guest.address[1]] = guest
        guest.link.attach(sock)
        guest.send(("welcome", guest.address))
