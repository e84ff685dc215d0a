"""The classic monitor: a proc mesh's crashes and its stop, as an async iterator."""

from __future__ import annotations

from typing import Any, ClassVar

from monarch._core.actors.ports import Channel


class ProcEvent(tuple[Any, ...]):
    """`ProcEvent.Crashed(rank, text)`, or `ProcEvent.Stopped(rank, reason)` as the last one."""

    Crashed: ClassVar[type[ProcEvent]]
    Stopped: ClassVar[type[ProcEvent]]

    def __new__(cls, rank: int, text: str) -> ProcEvent:
        return super().__new__(cls, (rank, text))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"ProcEvent.{type(self).__name__}({self[0]}, {self[1]!r})"


class Crashed(ProcEvent):
    """A process died, or an actor on it failed."""


class Stopped(ProcEvent):
    """The mesh was stopped."""


ProcEvent.Crashed, ProcEvent.Stopped = Crashed, Stopped


class Monitor:
    def __init__(self) -> None:
        self._port, self._events = Channel[tuple[bool, int, str]].open()
        self._port.return_undeliverable = False
        self._over = False

    def crashed(self, rank: int, text: str) -> None:
        self._port.send((True, rank, text))

    def stopped(self, reason: str) -> None:
        self._port.send((False, 0, str(reason)))

    def __aiter__(self) -> Monitor:
        return self

    async def __anext__(self) -> ProcEvent:
        if self._over:
            raise StopAsyncIteration
        crashed, rank, text = await self._events.recv()
        self._over = not crashed
        return (Crashed if crashed else Stopped)(rank, text)
