"""Track paused ranks, in the controller's process, for any number of consoles.

A console holds nothing here between calls and every wait is bounded, so one that
vanishes leaves all ranks as they were.

Threading: any thread. `_changed` guards the sessions; ports are answered under it,
which is safe because `Port.send` never waits.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

State = Literal["paused", "busy", "running", "ended"]
"""A busy rank is carrying out a command. A running one has been continued."""


@dataclass
class DebugSessionInfo:
    """Where one rank is paused."""

    actor_name: str
    rank: int
    coords: dict[str, int]
    hostname: str
    function: str
    lineno: int

    def __lt__(self, other: DebugSessionInfo) -> bool:
        return (self.actor_name, self.rank) < (other.actor_name, other.rank)


class Screen(NamedTuple):
    """What a rank has printed since its last command. A paused rank's text ends in a prompt."""

    state: State
    text: str


class Sessions(Protocol):
    """What a console needs of a hub, near or far."""

    def paused(self) -> dict[str, DebugSessionInfo]: ...
    def send(self, ids: list[str], line: str | None) -> list[str]: ...
    def screens(self, ids: list[str], wait_in: list[State], timeout: float) -> list[Screen]: ...


@dataclass
class _Session:
    info: DebugSessionInfo
    address: Any
    port: Any = None
    state: State = "busy"
    text: str = ""


class Hub:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sessions: dict[str, _Session] = {}
        self._ended: deque[str] = deque()  # kept a while, for consoles that are yet to look
        self._waiting: list[Any] = []

    def pause(self, id: str, info: DebugSessionInfo, address: Any, text: str, port: Any) -> bool:
        """Hold a rank at its prompt. Return whether it had been running freely."""
        with self._changed:
            fresh = id not in self._sessions or self._sessions[id].state == "running"
            session = self._sessions.setdefault(id, _Session(info, address))
            if session.state == "ended":
                return False  # News of its death overtook its last message.
            session.info, session.port, session.state = info, port, "paused"
            session.text += text
            while self._waiting:
                self._waiting.pop().send(None)
            self._changed.notify_all()
            return fresh

    def update(self, id: str, state: State, text: str) -> None:
        with self._changed:
            session = self._sessions.get(id)
            if session is None or session.state == "ended":
                return
            session.state, session.port = state, None
            session.text += text
            if state == "ended":
                self._ended.append(id)
                if len(self._ended) > 10_000:
                    del self._sessions[self._ended.popleft()]
            self._changed.notify_all()

    def proc_lost(self, address: Any, cause: str, expected: bool) -> None:
        with self._changed:
            for id, session in list(self._sessions.items()):
                if session.address == address and session.state != "ended":
                    session.text = ""
                    self.update(id, "ended", f"The rank's process has ended: {cause}\n")

    def answer_once_paused(self, port: Any) -> None:
        with self._changed:
            if self.paused():
                port.send(None)
            else:
                self._waiting.append(port)

    def paused(self) -> dict[str, DebugSessionInfo]:
        with self._changed:
            found = [(id, s.info) for id, s in self._sessions.items() if s.state == "paused"]
        return dict(sorted(found, key=lambda pair: pair[1]))

    def send(self, ids: list[str], line: str | None) -> list[str]:
        """Give a line to those of `ids` that are paused, and return them.

        None clears a rank's breakpoints and continues it.
        """
        with self._changed:
            sent = [id for id in ids if (s := self._sessions.get(id)) and s.state == "paused"]
            for id in sent:
                session = self._sessions[id]
                session.state, session.text = "busy", ""
                session.port.return_undeliverable = False
                session.port.send(line)
            return sent

    def release_all(self) -> None:
        self.send(list(self.paused()), None)

    def screens(self, ids: list[str], wait_in: list[State], timeout: float) -> list[Screen]:
        """Return each session's screen, once none is in a state of `wait_in` or time is up."""

        def look() -> list[Screen]:
            found = map(self._sessions.get, ids)
            return [Screen(s.state, s.text) if s else Screen("ended", "") for s in found]

        with self._changed:
            self._changed.wait_for(lambda: all(s.state not in wait_in for s in look()), timeout)
            return look()


hub = Hub()


def ask(method: str, *args: Any) -> Any:
    """Call this process's hub. `monarch debug` runs this inside the controller."""
    return getattr(hub, method)(*args)
