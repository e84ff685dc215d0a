"""A worker's agent: admit connections, and hold a session for each client that attaches.

Threading: the agent's loop. Handshakes run as errands.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from monarch.transport import Credentials, Refused, admit, same_machine

from . import greeting
from .session import Reply, Session

if TYPE_CHECKING:
    from monarch.transport import Timer

    from .agent import Agent

_HANDSHAKES = 256


class Service:
    def __init__(self, agent: Agent, control: socket.socket, listener: socket.socket) -> None:
        with control.makefile("rb") as file:
            options = pickle.load(file)
        self._agent = agent
        self._credentials: Credentials = options["credentials"]
        self._exclusive: bool = options["exclusive"]
        self._idle_timeout: float | None = options["idle_timeout"]
        self._patience: float = options["handshake_timeout"]
        self._control = control
        self._listener = listener
        self._sessions: dict[tuple[str, str], Session] = {}
        self._errands = greeting.Errands(agent.poller, _HANDSHAKES)
        self._idle_timer: Timer | None = None
        agent.command = options["command"]
        listener.setblocking(False)
        agent.poller.watch(control.fileno(), agent.poller.stop)
        self._listen()
        self._start_idling()

    def session_ended(self, session: Session) -> None:
        del self._sessions[session.links.id, session.host]
        if not self._sessions:
            self._start_idling()

    def stop_listening(self) -> None:
        if self._listener.fileno() < 0:
            return
        name = self._listener.getsockname()
        self._agent.poller.unwatch(self._listener.fileno())
        self._listener.close()
        if isinstance(name, str) and name:
            try:
                os.unlink(name)
            except OSError:
                pass

    def _start_idling(self) -> None:
        if self._idle_timeout is not None:
            self._idle_timer = self._agent.poller.call_later(self._idle_timeout, self._agent.finish)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._agent.poller.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            if not self._errands.is_full:
                self._errands.run(partial(self._admit, self._listener.accept()[0]), self._admitted)
                return
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            pass  # Out of descriptors. The caller waits in the backlog meanwhile.
        self._agent.poller.unwatch(self._listener.fileno())
        self._agent.poller.call_later(0.05, self._listen)

    def _admit(self, sock: socket.socket) -> tuple[socket.socket, dict[str, Any]]:
        keys = tuple(session.links.key for session in list(self._sessions.values()))
        try:
            sock = admit(sock, replace(self._credentials, other_secrets=keys), self._patience)
            sock.settimeout(3 * self._patience)
            return sock, greeting.read(sock)
        except Exception as error:
            sock.close()
            # A peer that hangs up or says nothing is usually a health check.
            if isinstance(error, Refused) or not isinstance(error, ConnectionError | TimeoutError):
                print(f"monarch worker: refused a connection: {error}", file=sys.stderr, flush=True)
            raise

    def _admitted(self, outcome: tuple[socket.socket, dict[str, Any]] | Exception) -> None:
        if isinstance(outcome, Exception):
            return
        sock, hello = outcome
        try:
            self._serve(sock, hello)
        except (OSError, KeyError, TypeError, ValueError):
            sock.close()  # The peer left, or its greeting makes no sense.

    def _serve(self, sock: socket.socket, hello: dict[str, Any]) -> None:
        kind, sender = hello["kind"], str(hello["from"])
        session = self._sessions.get((hello["session"], hello["to"]))
        if self._listener.fileno() < 0:
            greeting.write(sock, {"error": "this worker is shutting down"})
            sock.close()
        elif kind == "attach":
            if session is not None:
                session.end("its client attached again")
            self._attach(sock, hello)
        elif session is None:
            if kind != "data":
                greeting.write(sock, {"error": "this worker no longer serves that client"})
            sock.close()
        elif kind == "data":
            session.broker.arrived(hello["token"], sock, same_machine(sock))
        elif kind == "link":
            greeting.write(sock, {})
            session.links.accept(sender, sock)
        else:
            session.links.probed_by(sender)
            greeting.write(sock, {})
            sock.close()

    def _attach(self, sock: socket.socket, hello: dict[str, Any]) -> None:
        identity, host, home, attachment = (
            str(hello[key]) for key in ("session", "to", "from", "attachment")
        )
        settings: dict[str, Any] = {
            key: float(hello[key]) for key in ("host_timeout", "host_spawn_ready_timeout")
        }
        key = bytes.fromhex(hello["key"])
        if hello["veiled"]:
            key = greeting.veil(key, self._credentials.secret or b"", identity)
        if len(key) != 32 or host == home:
            raise ValueError("not a greeting of ours")
        greeting.write(sock, {})
        for other in list(self._sessions.values()) if self._exclusive else ():
            if other.settings["attachment"] != attachment:
                other.end("a new allocation took its place")
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        session = Session(self._agent, host, home, {**settings, "attachment": attachment})
        links = session.links
        links.id, links.key, links.own_credentials = identity, key, self._credentials
        self._sessions[identity, host] = session
        session.answerers["leave"] = partial(self._leave, session)
        links.accept(home, sock)

    def _leave(self, session: Session, reply: Reply, shut_down: bool) -> None:
        if shut_down:
            self.stop_listening()
        reply(None)
        session.end(f"its host mesh was {'shut down' if shut_down else 'stopped'}", True)
        if shut_down:
            for other in list(self._sessions.values()):
                other.end("another client shut its worker down")
            self._agent.finish()
