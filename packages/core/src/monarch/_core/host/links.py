"""A session's links to its other hosts: attaching them, finding them and dialling them.

The home agent dials every worker and keeps their addresses. A worker links to another when it
first has something to say, asking the home where that host is. Only the attach uses a worker's
own secret; it hands over the session's key, which opens every later connection.

Threading: the agent's loop. Handshakes run as errands.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from monarch.transport import Address, Credentials, Refused, same_machine

from . import greeting, system
from .link import Link
from .member import Message

if TYPE_CHECKING:
    from .session import Reply, Session

Dialled: TypeAlias = Callable[[socket.socket | Exception], object]

_DIALLERS = 64


def shown(host: str) -> str:
    """Return a host's name without the part that tells attachments of one worker apart."""
    return host.rpartition("#")[0] or host


class Links:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.id = os.urandom(16).hex()
        self.key = os.urandom(32)
        self.own_credentials = Credentials()
        self._links: dict[str, Link] = {}
        self._lost: dict[str, tuple[str, bool]] = {}
        self._advertised: dict[str, Address] = {}
        self._errands = greeting.Errands(session.poller, _DIALLERS)
        session.answerers["locate"] = self._locate

    def knows(self, host: str) -> bool:
        return host in self._links

    def attached(self) -> list[str]:
        return [host for host, link in self._links.items() if link.is_up]

    def send(self, host: str, message: Message) -> None:
        link = self._links.get(host)
        if link is None and self.session.is_home:
            self.session.poller.call_soon(partial(self.session.host_lost, host, *self._fate(host)))
            return
        if link is None:
            link = self._add(host, self.session.setting("host_timeout", 10))
            self.session.ask([self.session.home], ("locate", host), partial(self._located, link))
        link.send(message)

    def accept(self, host: str, sock: socket.socket) -> None:
        """Take a link that `host` dialled."""
        if link := self._links.get(host):
            link.also_listen_to(sock)
        else:
            self._add(host, self.session.setting("host_timeout", 10)).connect(sock, dialled=False)

    def probed_by(self, host: str) -> None:
        if link := self._links.get(host):
            link.saw_life()

    def lose(self, link: Link, why: str, expected: bool = False) -> None:
        if self._links.get(link.host) is link:
            del self._links[link.host]
            name = self._advertised.pop(link.host, None) or shown(link.host)
            here = "" if self.session.is_home else f" to host {self.session.host_label}"
            verb = "was lost" if link.is_up else "could not be reached"
            fate = (f"Host {name} {'left' if expected else verb + here}: {why}.", expected)
            if self.session.is_home:
                self._lost[link.host] = fate
            link.close()
            self.session.host_lost(link.host, *fate)
        else:
            link.close()

    def close(self, why: str, expected: bool) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.leave(why, expected)

    def expect(self, hosts: list[str], timeout: float) -> None:
        """Queue messages for hosts whose addresses are still to come."""
        for host in hosts:
            self._add(host, timeout)

    def attach(
        self, reply: Reply, host: str, plan: dict[str, Any] | str, credentials: Credentials
    ) -> None:
        """Link to an expected host, or give it up if `plan` is why it has no address."""
        link = self._links[host]
        link.when_settled.append(lambda: reply(self._fate(host)[0] if link.is_over else None))
        if isinstance(plan, str):
            self.lose(link, plan)
            return
        address = Address.parse(plan["address"])
        self._advertised[host] = Address(address.scheme, address.location)
        link.route = Address(address.scheme, address.bind or address.location), credentials
        secret = None if credentials.trust_all or address.host is None else credentials.secret
        hello = {
            "kind": "attach",
            "key": (greeting.veil(self.key, secret, self.id) if secret else self.key).hex(),
            "veiled": bool(secret),
            "attachment": plan["attachment"],
            "host_timeout": link.timeout,
            "host_spawn_ready_timeout": plan["patience"],
        }
        advice = (
            f" (tried for {plan['patience']:g} s, the setting host_spawn_ready_timeout). "
            "Check that a worker listens there"
        )
        self._insist(link, hello, plan["patience"], partial(self._linked, link, advice))

    def dial_data(self, host: str, token: str) -> None:
        """Dial the socket of a connection between two procs."""
        broker = self.session.broker

        def dialled(outcome: socket.socket | Exception) -> None:
            if isinstance(outcome, Exception):
                here = self.session.host_label
                broker.fail(token, f"Host {here} could not reach {shown(host)}: {_text(outcome)}.")
            else:
                broker.arrived(token, outcome, same_machine(outcome))

        def dial(answers: dict[str, Any] | None = None, losses: object = None) -> None:
            if answers is not None and (problem := self._learn_route(link, answers)):
                broker.fail(token, problem)
            else:
                self._insist(link, {"kind": "data", "token": token}, 2 * link.timeout, dialled)

        link = self._links[host]
        if link.route is None:
            self.session.ask([self.session.home], ("locate", host), dial)
        else:
            dial()

    def call(self, link: Link, hello: dict[str, Any], timeout: float, then: Dialled) -> None:
        assert link.route is not None
        address, credentials = link.route
        if hello["kind"] != "attach":
            credentials = replace(credentials, secret=self.key, trust_all=False)
        hello = {**hello, "session": self.id, "from": self.session.host, "to": link.host}
        self._errands.run(
            partial(greeting.call, address, credentials, hello, timeout),
            partial(self.session.agent.guard, then),
        )

    def _add(self, host: str, timeout: float) -> Link:
        link = self._links[host] = Link(self, host, timeout)
        return link

    def _fate(self, host: str) -> tuple[str, bool]:
        return self._lost.get(host, (f"Host {shown(host)} is not attached to this client.", False))

    def _insist(self, link: Link, hello: dict[str, Any], patience: float, then: Dialled) -> None:
        """Dial until it works, is refused for good, or `patience` runs out."""
        deadline = monotonic() + patience
        # Only an attach waits for a worker to start. Later, a closed port means that it died.
        final: tuple[type[Exception], ...] = (Refused, ValueError, PermissionError)
        if hello["kind"] == "link":
            final += (ConnectionRefusedError, FileNotFoundError)

        def attempt(pause: float) -> None:
            self.call(link, hello, max(deadline - monotonic(), 1), partial(judge, pause))

        def judge(pause: float, outcome: socket.socket | Exception) -> None:
            if link.is_over:
                if not isinstance(outcome, Exception):
                    outcome.close()
            elif (
                isinstance(outcome, OSError)
                and not isinstance(outcome, final)
                and monotonic() < deadline
            ):
                self.session.poller.call_later(pause, partial(attempt, min(pause * 1.5, 0.5)))
            else:
                then(outcome)

        attempt(0.02)

    def _linked(self, link: Link, advice: str, outcome: socket.socket | Exception) -> None:
        if isinstance(outcome, Exception):
            self.lose(link, _text(outcome) + ("" if isinstance(outcome, Refused) else advice))
        else:
            link.connect(outcome, dialled=True)

    def _locate(self, reply: Reply, host: str) -> None:
        """Answer with a host's address once it is attached, or with why it is not."""
        link = self._links.get(host)
        if link is None:
            reply(self._fate(host)[0])
        elif link.is_up:
            reply(tuple(self._advertised[host]))
        else:
            link.when_settled.append(partial(self._locate, reply, host))

    def _learn_route(self, link: Link, answers: dict[str, Any]) -> str | None:
        answer = answers.get(self.session.home, "The client has gone.")
        if isinstance(answer, str):
            return answer
        link.route = Address(*answer), self.own_credentials
        return None

    def _located(self, link: Link, answers: dict[str, Any], losses: object) -> None:
        if problem := self._learn_route(link, answers):
            self.lose(link, f"the client says: {problem.rstrip('.')}")
        else:
            self._insist(link, {"kind": "link"}, link.timeout, partial(self._linked, link, ""))


def _text(error: Exception) -> str:
    text = system.explain(error) if isinstance(error, OSError) else str(error)
    return text.rstrip(".") or type(error).__name__
