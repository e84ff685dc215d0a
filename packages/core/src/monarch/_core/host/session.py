"""One client's presence on one host: its processes, and the routing of their requests.

A session spans the client's own host, its *home*, and each host it attached. The agents talk in
tuples whose first item picks a handler:

- `member_handlers[kind](member, *args)` for a process of this host;
- `host_handlers[kind](sender_host, *args)` for an agent, this one included;
- `answerers[kind](reply, *args)` for a question that `ask` put to several hosts.

Threading: the agent's loop.
"""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from monarch._core.casts.switchboard import Switchboard
from monarch._core.logs.capture import Output

from .broker import Broker
from .member import CLIENT, Address, Member, Message
from .procs import Procs

if TYPE_CHECKING:
    from .agent import Agent
    from .links import Links

Reply: TypeAlias = Callable[[Any], None]
Gathered: TypeAlias = Callable[[dict[str, Any], dict[str, str]], object]
"""Takes the answer of each host that gave one, and why each other host was lost."""


class _Question:
    def __init__(self, hosts: Iterable[str], then: Gathered) -> None:
        self.waiting = set(hosts)
        self.answers: dict[str, Any] = {}
        self.losses: dict[str, str] = {}
        self.then = then


class Session:
    def __init__(self, agent: Agent, host: str, home: str, settings: dict[str, Any]) -> None:
        self.agent = agent
        self.poller = agent.poller
        self.host = host
        self.home = home
        self.is_home = host == home
        self.settings = settings
        self.ended = False
        self.members: dict[str, Member] = {}
        self.stdout: int | None = os.dup(1) if self.is_home else None
        """Where new procs print. None sends their stdout through the agent."""
        hostname = socket.gethostname()
        self.host_label = hostname if self.is_home else f"{hostname} ({host.rpartition('#')[0]})"
        self._questions: dict[int, _Question] = {}
        self._numbers = itertools.count()
        self.member_handlers: dict[str, Callable[..., object]] = {
            "tell": lambda member, address, message: self.tell(address, message),
            "to_host": lambda member, host, message: self.send(host, message, if_linked=True),
            "to_home": lambda member, message: self.send(self.home, message),
            "ask": self._ask_for_member,
        }
        self.host_handlers: dict[str, Callable[..., object]] = {
            "tell": self._deliver,
            "ask": self._answer,
            "answer": self._on_answer,
            "expect": lambda sender, *args: self.links.expect(*args),
        }
        self.answerers: dict[str, Callable[..., object]] = {
            "everywhere": self._ask_everywhere,
            "attach": lambda *args: self.links.attach(*args),
        }
        self.broker = Broker(self)
        self.procs = Procs(self)
        self.casts = Switchboard(self)
        self.output = Output(self)

    @cached_property
    def links(self) -> Links:
        """The links to other hosts. A program on one machine never loads the network code."""
        from .links import Links

        return Links(self)

    @property
    def has_links(self) -> bool:
        return "links" in vars(self)

    def setting(self, key: str, default: float) -> float:
        return float(self.settings.get(key, default))

    def send(self, host: str, message: Message, *, if_linked: bool = False) -> None:
        """Give `message` to an agent, in order. If that fails, `host_lost` follows."""
        if self.ended:
            return
        if host == self.host:
            self.from_host(host, message)
        elif not if_linked or (self.has_links and self.links.knows(host)):
            self.links.send(host, message)

    def tell(self, address: Address, message: Message) -> None:
        """Give `message` to a process, unless it is gone."""
        self.send(address[0], ("tell", address[1], message))

    def tell_client(self, message: Message) -> None:
        self.tell((self.home, CLIENT), message)

    def ask(self, hosts: Iterable[str], question: Message, then: Gathered) -> None:
        """Put `question` to each host, and call `then` when all have answered or are lost."""
        number = next(self._numbers)
        asked = self._questions[number] = _Question(hosts, then)
        for host in list(asked.waiting):
            self.send(host, ("ask", number, question))
        self._settle(number)

    def from_member(self, member: Member, message: Message, fd: int | None) -> None:
        if message[0] == "stdout":
            self._set_stdout(fd)
        else:
            if message[0] == "spawn" and member.address[1] == CLIENT:
                self.settings.update(message[1]["settings"])
            self.agent.guard(self.member_handlers[message[0]], member, *message[1:])

    def from_host(self, sender: str, message: Message) -> None:
        self.agent.guard(self.host_handlers[message[0]], sender, *message[1:])

    def host_lost(self, host: str, cause: str, expected: bool) -> None:
        """Fail all that depends on `host`. Repeating this is harmless."""
        if self.ended:
            return
        if host == self.home:
            self.end(cause)
            return
        self.broker.host_lost(host, cause, expected)
        self.casts.host_lost(host, cause, expected)
        self.procs.owner_gone(lambda owner: owner[0][0] == host, "its owner's host was lost")
        for number, asked in list(self._questions.items()):
            if host in asked.waiting:
                asked.waiting.remove(host)
                asked.losses[host] = cause
                self._settle(number)

    def end(self, why: str, expected: bool = False) -> None:
        """Kill this session's procs on this host and leave the other hosts."""
        if self.ended:
            return
        self.ended = True
        self.procs.close()
        self.broker.close()
        if self.has_links:
            self.links.close(why, expected)
        self._set_stdout(None)
        self.agent.session_ended(self)

    def _set_stdout(self, fd: int | None) -> None:
        if self.stdout is not None:
            os.close(self.stdout)
        self.stdout = None
        if fd is not None and fd >= 0:
            try:
                self.stdout = os.dup(fd)
            except OSError:
                pass  # Out of descriptors, which the spawn that follows will report.

    def _deliver(self, sender: str, name: str, message: Message) -> None:
        if member := self.members.get(name):
            member.send(message)

    def _ask_for_member(
        self, member: Member, request: int, hosts: list[str] | None, question: Message
    ) -> None:
        """Answer with (answers, losses). With no hosts named, the question is for the home."""
        self.ask(
            [self.home] if hosts is None else hosts,
            question,
            lambda *gathered: member.send(("done", request, None, gathered)),
        )

    def _ask_everywhere(self, reply: Reply, question: Message) -> None:
        hosts = [self.host, *(self.links.attached() if self.has_links else ())]
        self.ask(hosts, question, lambda *gathered: reply(gathered))

    def _answer(self, sender: str, number: int, question: Message) -> None:
        def reply(answer: Any) -> None:
            self.send(sender, ("answer", number, answer), if_linked=True)

        self.answerers[question[0]](reply, *question[1:])

    def _on_answer(self, sender: str, number: int, answer: Any) -> None:
        asked = self._questions.get(number)
        if asked is not None and sender in asked.waiting:
            asked.waiting.remove(sender)
            asked.answers[sender] = answer
            self._settle(number)

    def _settle(self, number: int) -> None:
        asked = self._questions.get(number)
        if asked is not None and not asked.waiting:
            del self._questions[number]
            asked.then(asked.answers, asked.losses)
