"""Run every rank on threads of the controller's own process, without the actor runtime.

Threading: as `Hub`. Events are handled on the stream that emits them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.hub import Hub
from monarch.tensor_engine._worker.messages import Answer, Event, Notice, Packed
from monarch.tensor_engine._worker.worker import Worker

if TYPE_CHECKING:
    from monarch.actor.extension import Shape


class InProcessBackend(Hub):
    """Real workers that share this process, and so its random generator and environment."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        count = len(shape)
        self._workers = [
            Worker(Placement(rank, count, rank, count), self._emit) for rank in range(count)
        ]

    def _emit(self, event: Event) -> None:
        if isinstance(event, Answer) and event.value is not None:
            event = event._replace(value=event.value.copy())
        self.on_event(event)

    def _send(self, batch: Packed, start: int | None) -> None:
        for rank, worker in enumerate(self._workers):
            if rank not in self._lost:
                worker.submit(batch.copy(), start)

    def _notify(self, ranks: tuple[int, ...], notice: Notice) -> None:
        for rank in ranks:
            self._workers[rank].notice(notice)

    def _release(self) -> None:
        for worker in self._workers:
            worker.close()
