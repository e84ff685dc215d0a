"""Lend a stream's tensors to an actor of the same process, for the length of one message.

The stream and the actor meet at a `Meeting`, in either order. The actor's message is held until
the stream offers the shards, and the stream then waits until the endpoint ends.

Threading: `offer` and `abandon` run on the stream; the rest on the actor's thread or task.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from monarch.actor import ActorError, Future, context, extension
from monarch.tensor_engine._worker.groups import current

_POLL_SECONDS = 0.25


class Terms(NamedTuple):
    token: bytes
    actor: str
    kind: str  # "call"; "rref", whose result the stream takes; or "spawn", which gets copies


class Meeting:
    def __init__(self) -> None:
        self.offered: extension.Promise[None] = extension.Promise("distributed tensors", quiet=True)
        self.shards: tuple[Any, ...] = ()
        self.claimed = False
        self.finished = threading.Event()
        self.result: Any = None
        self.error: BaseException | None = None
        self.left_at: float | None = None
        self.parties: set[str] = set()


_lock = threading.Lock()
_meetings: dict[tuple[bytes, int], Meeting] = {}
_spawned: set[tuple[bytes, int]] = set()
#: Set once this process has had a tensor worker.
served = threading.Event()
_attending: ContextVar[tuple[Terms, Meeting] | None] = ContextVar("meeting", default=None)


def _meet(token: bytes, rank: int, party: str | None) -> Meeting:
    """The table forgets a meeting once it has served both parties."""
    with _lock:
        meeting = _meetings.setdefault((token, rank), Meeting())
        if party is not None:
            meeting.parties.add(party)
        if len(meeting.parties) == 2:
            del _meetings[token, rank]
        return meeting


def _queued(actor: str) -> int | None:
    """Return how many messages wait for this process's actors of that name; None without any."""
    lengths = [queued for name, _, queued, _ in extension.local_actors() if name == actor]
    return sum(lengths) if lengths else None


def _copies(shards: tuple[Any, ...]) -> tuple[Any, ...]:
    copies: tuple[Any, ...] = tree_map_only(torch.Tensor, torch.Tensor.clone, shards)
    return copies


def _wait(terms: Terms, meeting: Meeting) -> bool:
    """Return False if the message is not coming: the actor has ended, or was not chosen."""
    expected = time.monotonic()
    while not meeting.finished.wait(_POLL_SECONDS):
        queued = _queued(terms.actor)
        if queued is None:
            return meeting.finished.is_set()
        if queued or meeting.claimed:
            expected = time.monotonic()
        elif time.monotonic() - expected > extension.setting("deadlock_timeout"):
            return meeting.finished.is_set()
    return True


def _expire() -> None:
    horizon = time.monotonic() - 10 * extension.setting("message_delivery_timeout")
    for meeting in list(_meetings.values()):
        if meeting.left_at is not None and meeting.left_at < horizon:
            meeting.shards = ()


def offer(terms: Terms, rank: int, *shards: Any) -> Any:
    """Give the actor these shards, wait for its endpoint, and return the result of an rref."""
    meeting = _meet(terms.token, rank, None)
    meeting.shards = _copies(shards) if terms.kind == "spawn" else shards
    cuda = torch.cuda.is_initialized()
    if cuda:  # actors use the default stream
        torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())
    meeting.offered.set_result(None)
    if terms.kind == "spawn":
        return None
    if not _wait(terms, meeting):
        if terms.kind == "rref":
            meeting.shards = ()
            raise RuntimeError(f"The actor {terms.actor!r} stopped or failed before it answered.")
        # Should the message come after all, it sees the values that it was sent.
        _expire()
        meeting.shards, meeting.left_at = _copies(shards), time.monotonic()
        return None
    if cuda:
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
    if meeting.error is not None:
        raise meeting.error
    result, meeting.result, meeting.shards = meeting.result, None, ()
    return result


def abandon(token: bytes, rank: int) -> None:
    """Follows every `offer`, and fails the message if poison kept the offer from running."""
    _meet(token, rank, "stream").offered.set_exception(
        RuntimeError(
            "A distributed tensor in this message was never computed, because a remote function "
            f"has failed asynchronously: {current.last_failure}. Fetch it for the traceback."
        )
    )


def _own_rank() -> int:
    return extension.shape_of(context().actor_instance.proc).rank_at(0)


def _refuse_a_restart(terms: Terms) -> None:
    """A restart sends the spawn message again, but no stream offers its tensors again."""
    key = (terms.token, _own_rank())
    if key in _spawned or not served.wait(extension.setting("host_spawn_ready_timeout")):
        raise RuntimeError(
            f"{terms.actor!r} was constructed with distributed tensors, so it cannot be "
            "restarted. Spawn it again, or pass the tensors to an endpoint."
        )
    _spawned.add(key)


def _claim(terms: Terms) -> Meeting:
    meeting = _meet(terms.token, _own_rank(), "actor")
    meeting.claimed = True
    return meeting


@contextlib.contextmanager
def _release_afterwards(call: object) -> Iterator[None]:
    attending = _attending.get()
    _attending.set(None)
    try:
        yield
    finally:
        if attending is not None and attending[0].kind == "call":
            attending[1].finished.set()


def arrive(terms: Terms) -> Future[None]:
    """The gate of a message that holds distributed tensors."""
    attending = _attending.get()
    if attending is None or attending[0] != terms:
        if terms.kind == "spawn":
            _refuse_a_restart(terms)
        attending = (terms, _claim(terms))
        _attending.set(attending)
    with _lock:
        if _release_afterwards not in extension.interceptors:
            extension.interceptors.append(_release_afterwards)
        if _release_unread not in extension.endpoint_failed:
            extension.endpoint_failed.append(_release_unread)
    return attending[1].offered.future


def _release_unread(error: BaseException) -> None:
    """The endpoint's body is never entered if its other arguments cannot be unpickled."""
    with _release_afterwards(None):
        pass


def shard(index: int) -> Any:
    """Stand in for a distributed tensor while a message is unpickled."""
    attending = _attending.get()
    if attending is None or not attending[1].shards:
        raise RuntimeError("This message's distributed tensors are no longer waiting for it.")
    return attending[1].shards[index]


class Answering:
    """The port of an rref. It is made on the receiver, and gives the result to the stream."""

    def __init__(self, terms: Terms) -> None:
        self._meeting = _claim(terms)
        _attending.set((terms, self._meeting))

    def send(self, value: Any) -> None:
        self._meeting.result = value
        self._meeting.finished.set()

    def exception(self, error: BaseException) -> None:
        self._meeting.error = error.exception if isinstance(error, ActorError) else error
        self._meeting.finished.set()


class AnswerTo(NamedTuple):
    """Becomes an `Answering` when it is unpickled."""

    terms: Terms

    def __reduce__(self) -> Any:
        return Answering, (self.terms,)
