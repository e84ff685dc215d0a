"""The agent's process: its loop, its signals, its children and its end.

It runs no user code, so it always answers. It is a subreaper, and kills whatever comes to it
from a template that has ended.

Threading: everything runs on the main thread's loop. Only handshakes use other threads.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch.transport import Poller

from . import system
from .guests import Door
from .member import CLIENT, Member
from .session import Session

if TYPE_CHECKING:
    from .service import Service


class Agent:
    def __init__(self, parent: int, spare_template: tuple[int, socket.socket] | None) -> None:
        self.poller = Poller()
        self.env = dict(os.environ)
        self.command: tuple[str, list[str], dict[str, str | None]] | None = None
        """What to run for each proc whose order names no command."""
        self.helpers: dict[int, Callable[[int], None]] = {}
        """Who takes the exit code of each child that we started."""
        self.service: Service | None = None
        self.lingering: set[object] = set()
        """Links whose last words are still on their way."""
        self._finishing = False
        self._parent = parent
        self._spare = spare_template
        if spare_template is not None:
            self.helpers[spare_template[0]] = lambda code: self._drop_spare()
        system.raise_open_files_limit()
        self._signals, _ = system.signal_pipe(
            signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP
        )
        self.poller.watch(self._signals, self._on_signals)
        self.poller.call_soon(self._reap)
        self.poller.call_soon(self._watch_parent)

    def serve_own_client(self, host: str, control: socket.socket) -> None:
        session = Session(self, host, host, {})
        client = session.members[CLIENT] = Member(session, CLIENT)
        client.link.attach(control)
        Door(session, self._parent)

    def serve_clients(self, control: socket.socket, listener: socket.socket) -> None:
        from .service import Service

        self.service = Service(self, control, listener)

    def run(self) -> None:
        self.poller.run()
        if self.service is not None:
            self.service.stop_listening()

    def finish(self) -> None:
        """Exit once no link lingers."""
        self._finishing = True
        if not self.lingering:
            self.poller.stop()

    def stop_lingering(self, link: object) -> None:
        self.lingering.discard(link)
        if self._finishing:
            self.finish()

    def take_spare_template(self) -> tuple[int, socket.socket] | None:
        spare, self._spare = self._spare, None
        return spare

    def session_ended(self, session: Session) -> None:
        if self.service is None:
            self.poller.stop()
        else:
            self.service.session_ended(session)

    def guard(self, handler: Callable[..., object], *args: Any) -> None:
        """Run a handler. If it has a bug, end loudly: a dropped request would be a hang."""
        try:
            handler(*args)
        except Exception:
            print("The monarch host agent failed:", file=sys.stderr)
            sys.excepthook(*sys.exc_info())
            system.end_descendants()
            os._exit(1)

    def _drop_spare(self) -> None:
        if spare := self.take_spare_template():
            spare[1].close()

    def _watch_parent(self) -> None:
        # The control socket is not enough: a fork of the parent may hold it open.
        try:
            self.poller.watch(os.pidfd_open(self._parent), self.poller.stop)
        except (OSError, AttributeError):
            self.poller.call_later(1, self._watch_parent)
        if os.getppid() != self._parent:
            self.poller.stop()

    def _on_signals(self) -> None:
        numbers = os.read(self._signals, 4096)
        if signal.SIGTERM in numbers:
            self.poller.stop()
        elif signal.SIGCHLD in numbers:
            self._reap()

    def _reap(self) -> None:
        for pid, code in system.reap():
            if on_exit := self.helpers.pop(pid, None):
                self.guard(on_exit, code)
        for pid in system.children():
            if pid not in self.helpers:
                system.kill(pid)
