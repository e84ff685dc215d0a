"""Be the controller's end of real workers: send batches, gather answers, know what was lost.

Subclasses supply only the delivery. Events come in through `on_event` and `on_loss`.

Threading: the controller calls the `Backend` methods one at a time. Events arrive on other
threads. `_changed` guards the tables, and is not held while sending or completing a future.
"""

from __future__ import annotations

import abc
import itertools
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from monarch.tensor_engine._commands import Command, Fetch
from monarch.tensor_engine._errors import DeviceException, Failure, RemoteException
from monarch.tensor_engine._worker import layout
from monarch.tensor_engine._worker.messages import (
    Answer,
    Ask,
    Crashed,
    Event,
    Failed,
    Lost,
    Milestone,
    Notice,
    Packed,
    Reached,
    Ready,
    Relay,
)
from monarch.tensor_engine._worker.poison import CLEAN, failure_key, is_loss, loss_key, rank_of

if TYPE_CHECKING:
    from monarch.actor.extension import Shape

# The controller may be this many milestones ahead of the slowest rank.
LEAD = 8
_MILESTONE_COMMANDS = 4096
_MILESTONE_BYTES = 32 << 20
# A stream may be waiting for a command that is not issued yet, so a stall lets one batch pass.
_STALL_SECONDS = 5.0


@dataclass
class _Question:
    future: Future[list[Any]]
    ranks: list[int]  # those that give a value, in order
    waiting: set[int]
    values: dict[int, Packed] = field(default_factory=dict)
    key: int = CLEAN


class Hub(abc.ABC):
    """A `Backend` over workers. Ranks that survive a loss go on serving their own meshes."""

    computes = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._changed = threading.Condition()
        self._ids = itertools.count()
        self._starting = set(range(len(shape)))
        self._cuda = True
        self._questions: dict[int, _Question] = {}
        self._failures: dict[int, Failure] = {}
        self._reported: set[int] = set()  # positions
        self._lost: dict[int, str] = {}
        self._unreported_losses: set[int] = set()
        self._milestones: dict[int, set[int]] = {}
        self._lead: deque[int] = deque()
        self._commands = self._bytes = 0
        # Commands stay here until their send returns, so that a KeyboardInterrupt loses none.
        self._unsent: list[Command] = []
        self._sent = 0
        self._closed = False

    @abc.abstractmethod
    def _send(self, batch: Packed, start: int | None) -> None:
        """Deliver these arguments of `Worker.submit` to every rank that is not lost."""

    @abc.abstractmethod
    def _notify(self, ranks: tuple[int, ...], notice: Notice) -> None:
        """Deliver a notice to these ranks."""

    @abc.abstractmethod
    def _release(self) -> None:
        """End the workers, which have nothing left to run."""

    @property
    def cuda(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._starting)
            self._require_a_rank()
            return self._cuda

    def submit(self, batch: list[Command]) -> None:
        self._unsent += batch
        self._require_a_rank()
        self._commands += len(batch)
        if self._commands >= _MILESTONE_COMMANDS or self._bytes >= _MILESTONE_BYTES:
            self._commands = self._bytes = 0
            milestone = self._new_milestone()
            self._unsent.append(milestone)
            self._lead.append(milestone.id)
        self._post()
        while len(self._lead) > LEAD:
            if not self._await(self._lead[0], _STALL_SECONDS):
                break
            self._lead.popleft()

    def fetch(self, batch: list[Command], fetch: Fetch) -> Future[list[Any]]:
        self._unsent += batch
        self._require_a_rank()
        members = list(fetch.op.mesh.ranks())
        question = _Question(
            Future(), members if fetch.rank is None else [fetch.rank], set(members)
        )
        question.future.set_running_or_notify_cancel()
        number = next(self._ids)
        with self._changed:
            self._questions[number] = question
            dead = [rank for rank in self._lost if layout.contains(fetch.op.mesh, rank)]
            if dead:
                question.key = loss_key(dead[0])
        self._unsent.append(Ask(number, fetch))
        self._post()
        if dead:
            self._settle(number)
        return question.future

    def drain(self) -> None:
        """Wait until every rank has run what was submitted, or is lost. From any thread."""
        if not self._closed and len(self._lost) < len(self.shape):
            milestone = self._new_milestone()
            self._send(Packed.of([milestone]), None)
            self._await(milestone.id, None)

    def close(self) -> None:
        if self._closed:
            return
        try:
            if self._unsent and len(self._lost) < len(self.shape):
                self._post()
            self.drain()
        finally:
            self._closed = True
            self._release()
            for rank in range(len(self.shape)):
                self.on_loss(rank, "The mesh has exited.", expected=True)
        if self._unreported_losses:
            raise self._error(loss_key(min(self._unreported_losses)))
        unseen = [
            key for key, each in self._failures.items() if each.position not in self._reported
        ]
        if unseen:
            raise self._error(min(unseen))

    def _post(self) -> None:
        try:
            packed = Packed.of(self._unsent)
        except Exception as error:
            # Later commands refer to these, so no rank could follow the stream any more.
            for rank in range(len(self.shape)):
                self.on_loss(rank, f"A batch of commands could not be serialised: {error!r}")
            raise self._error(loss_key(0)) from error
        self._bytes += packed.nbytes
        self._send(packed, self._sent)
        self._sent, self._unsent = self._sent + len(self._unsent), []

    def _new_milestone(self) -> Milestone:
        number = next(self._ids)
        with self._changed:
            if behind := set(range(len(self.shape))).difference(self._lost):
                self._milestones[number] = behind
        return Milestone(number)

    def _await(self, milestone: int, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: milestone not in self._milestones, timeout)

    def _require_a_rank(self) -> None:
        if len(self._lost) == len(self.shape):
            raise self._error(loss_key(next(iter(self._lost))))

    def _error(self, key: int) -> Exception:
        """Return the exception for a key, which counts as reporting it."""
        if key in self._failures:
            self._reported.add(self._failures[key].position)
            return RemoteException.of(self._failures[key])
        rank = rank_of(key)
        self._unreported_losses.clear()
        return DeviceException(
            self._lost[rank], source_actor_id=rank, message=f"Rank {rank} of the mesh was lost."
        )

    def on_event(self, event: Event) -> None:
        if isinstance(event, Relay):
            self._notify(tuple(r for r in event.ranks if r not in self._lost), event.notice)
            return
        if isinstance(event, Crashed):
            self.on_loss(event.rank, f"Its tensor worker failed:\n{event.cause}")
            return
        affected: list[int] = []
        with self._changed:
            if isinstance(event, Answer):
                if (question := self._questions.get(event.id)) is not None:
                    question.waiting.discard(event.rank)
                    question.key = min(question.key, event.key)
                    if event.value is not None:
                        question.values[event.rank] = event.value
                    affected = [event.id]
            elif isinstance(event, Failed):
                failure = event.failure
                self._failures.setdefault(failure_key(failure.position, failure.rank), failure)
                affected = list(self._questions)
            elif isinstance(event, Reached):
                self._reach(event.id, event.rank)
            elif isinstance(event, Ready):
                self._cuda = self._cuda and event.cuda
                self._starting.discard(event.rank)
                self._changed.notify_all()
        for number in affected:
            self._settle(number)

    def _reach(self, milestone: int, rank: int) -> None:
        behind = self._milestones.get(milestone, set())
        behind.discard(rank)
        if not behind:
            self._milestones.pop(milestone, None)
            self._changed.notify_all()

    def on_loss(self, rank: int, cause: str, *, expected: bool = False) -> None:
        with self._changed:
            if rank in self._lost:
                return
            self._lost[rank] = cause
            if not expected:
                self._unreported_losses.add(rank)
            self._starting.discard(rank)
            for milestone in list(self._milestones):
                self._reach(milestone, rank)
            for question in self._questions.values():
                if rank in question.waiting:
                    question.key = min(question.key, loss_key(rank))
            affected = list(self._questions)
            survivors = tuple(r for r in range(len(self.shape)) if r not in self._lost)
            self._changed.notify_all()
        for number in affected:
            self._settle(number)
        if survivors and not self._closed:
            self._notify(survivors, Lost(rank))

    def _settle(self, number: int) -> None:
        with self._changed:
            question = self._questions.get(number)
            if question is None or (question.waiting and not is_loss(question.key)):
                return
            key = question.key
            # A peer's poison can get here before the report of the rank that failed.
            if key != CLEAN and key not in self._failures and rank_of(key) not in self._lost:
                return
            del self._questions[number]
            error = None if key == CLEAN else self._error(key)
        if error is None:
            try:
                values = [question.values[rank].unpack() for rank in question.ranks]
            except Exception as unreadable:
                unreadable.add_note("The fetched value could not be unpickled on the controller.")
                error = unreadable
            else:
                question.future.set_result(values)
                return
        question.future.set_exception(error)
