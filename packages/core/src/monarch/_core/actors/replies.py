"""The futures that collect replies: from one rank, from all, or as they come.

Threading: `deliver` and `lose` run on whichever thread reads the reply, and
may run twice for one rank.
"""

from __future__ import annotations

import marshal
import pickle
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from monarch._core.actors.errors import SupervisionError, error_text, unpack_error
from monarch._core.actors.payload import unpack_outcome
from monarch._core.futures.future import ENCODED, ERROR, VALUE, Future, Outcome
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ANY_ERROR, PLAIN
from monarch._core.shape import Point, Shape
from monarch._core.value_mesh import ValueMesh
from monarch.transport import Buffers, Frame

T = TypeVar("T")

_MOST_RANKS_SHOWN = 16


class Target(NamedTuple):
    """What was called, for routing and for errors."""

    uid: str
    mesh_name: str
    method: str
    placement: Placement
    shape: Shape
    classic: bool = False

    @property
    def name(self) -> str:
        return f"{self.mesh_name}.{self.method}"

    def where(self, rank: int) -> str:
        root_rank = self.shape.rank_at(rank)
        return f"rank {root_rank} {Point(rank, self.shape.extent)}".removesuffix(" {}")

    def lost(self, rank: int, loss: Loss) -> SupervisionError:
        actor = f"The actor {self.mesh_name} at {self.where(rank)}"
        if loss.expected:
            text = f"{actor} has status: stopped ({loss.cause})"
        else:
            text = f"{actor} and all its descendants have failed.\n{loss.cause}"
        if self.classic:
            text = f"supervision error: the actor mesh is not in a healthy state. {text}"
        error = SupervisionError(f"Endpoint call {self.name}() failed. {text}")
        error._view = (self.uid, self.placement.uid, self.shape)
        return error


def _failed(target: Target, rank: int) -> str:
    return (
        f"Actor call {target.name} failed. A remote actor call has failed on {target.where(rank)}."
    )


def settle_with_error(future: Future[Any], target: Target, rank: int, frame: Frame) -> None:
    flags, body = frame[1], frame[6]
    if flags & (wire.DEAD | wire.STOPPED):
        future._fail(target.lost(rank, Loss(marshal.loads(body), bool(flags & wire.STOPPED))))
    else:
        text = f"{_failed(target, rank)}\n{error_text(body)}"
        future._settle((ENCODED, (rank, frame, None)), text)


def cancel_calls(target: Target, first_token: int, ranks: Sequence[int]) -> None:
    """Tell the receivers of a call to drop it, and expect no reply."""
    runtime = slot.runtime()
    for token, rank in enumerate(ranks, first_token):
        root_rank = target.shape.rank_at(rank)
        link = runtime.links.open.get(target.placement.address(root_rank))
        if link is not None and link.pending.pop(token, None) is not None:
            link.send(wire.CANCEL, 0, token, 0, root_rank, marshal.dumps(target.uid))


class Reply(Future[T]):
    """The reply of one rank."""

    token = 0

    def __init__(self, target: Target, rank: int) -> None:
        self.target = target
        self.rank = rank

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        if frame[1] & ANY_ERROR:
            settle_with_error(self, self.target, rank, frame)
        else:
            self._settle((ENCODED, (rank, frame, buffers)))

    def lose(self, rank: int, loss: Loss) -> None:
        self._fail(self.target.lost(rank, loss))

    def waiting_for(self) -> list[int]:
        """Return the ranks, in the view, that have yet to answer."""
        return [] if self.done() else [self.rank]

    def token_of(self, rank: int) -> int:
        return self.token

    def _decode(self, encoded: Any) -> Outcome:
        rank, (_, flags, _, _, _, _, body), buffers = encoded
        if flags == PLAIN:
            return VALUE, pickle.loads(body)
        if flags & wire.RAISED:
            return ERROR, unpack_error(body, _failed(self.target, rank))
        return unpack_outcome(flags, body, buffers)

    def _describe(self) -> str:
        return f"{self.target.name}()"

    def _awaited(self) -> str:
        ranks = [self.target.shape.rank_at(rank) for rank in self.waiting_for()]
        shown = ", ".join(map(str, ranks[:_MOST_RANKS_SHOWN]))
        more = len(ranks) - _MOST_RANKS_SHOWN
        shown += f" and {more} more" if more > 0 else ""
        return f"{self._describe()} on rank{'s' * (len(ranks) != 1)} {shown}"

    def _on_cancel(self) -> None:
        cancel_calls(self.target, self.token, (self.rank,))


class Replies(Reply[ValueMesh[T]]):
    """The replies of every rank. The first error ends the wait, since peers may be stuck."""

    def __init__(self, target: Target, count: int) -> None:
        self.target = target
        self.count = count
        self._arrived: dict[int, tuple[Frame, Buffers]] = {}

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        if frame[1] & ANY_ERROR:
            settle_with_error(self, self.target, rank, frame)
        elif self._outcome is None:
            self._arrived[rank] = (frame, buffers)
            if len(self._arrived) == self.count:
                self._settle((ENCODED, self._arrived))
        elif self._wakers:
            self._settle(self._outcome)  # A signal cut the first attempt short.

    def waiting_for(self) -> list[int]:
        return [rank for rank in range(self.count) if rank not in self._arrived]

    def token_of(self, rank: int) -> int:
        return self.token + rank

    def _decode(self, encoded: Any) -> Outcome:
        self._arrived = {}
        if isinstance(encoded, tuple):
            return super()._decode(encoded)
        values = []
        for rank in range(self.count):
            frame, buffers = encoded[rank]
            outcome = unpack_outcome(frame[1], frame[6], buffers)
            if outcome[0] != VALUE:
                return outcome
            values.append(outcome[1])
        return VALUE, ValueMesh(self.target.shape, values)

    def _on_cancel(self) -> None:
        slot.runtime().casts.cancel(self.target.placement, self.token, self.target.uid)
        cancel_calls(self.target, self.token, range(self.count))


class _NextReply(Reply[T]):
    def __init__(self, target: Target, arrived: dict[int, int]) -> None:
        self.target = target
        self._arrived = arrived

    def waiting_for(self) -> list[int]:
        return [rank for rank in range(len(self.target.shape)) if rank not in self._arrived]

    def _on_cancel(self) -> None:
        """No one rank stands behind this future, so there is no call to drop."""


class ReplyStream(Generic[T]):
    """One item per actor, in arrival order: futures under `for`, values under `async for`."""

    def __init__(self, futures: Sequence[Future[T]]) -> None:
        self._futures = iter(futures)

    def __iter__(self) -> Iterator[Future[T]]:
        return self

    def __next__(self) -> Future[T]:
        return next(self._futures)

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        future = next(self._futures, None)
        if future is None:
            raise StopAsyncIteration
        return await future


class Arrivals:
    """Hands each reply to the next of `futures`."""

    token = 0
    wants_each_at_once = True

    def __init__(self, target: Target) -> None:
        self._order: dict[int, int] = {}
        self._places = iter(range(len(target.shape)))
        self.futures: list[Reply[Any]] = [
            _NextReply(target, self._order) for _ in range(len(target.shape))
        ]

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        self._next(rank).deliver(rank, frame, buffers)

    def lose(self, rank: int, loss: Loss) -> None:
        self._next(rank).lose(rank, loss)

    def _next(self, rank: int) -> Reply[Any]:
        if rank not in self._order:
            self._order.update(zip((rank,), self._places, strict=False))
        return self.futures[self._order[rank]]


def request(link: Link, target: Target, kind: int, flags: int, *frame: Any) -> Reply[Any]:
    """Send one frame, given from its slot on, and return the future of its reply."""
    reply: Reply[Any] = Reply(target, 0)
    reply.token = token = next(slot.runtime().tokens)
    link.expect(token, reply, 0)
    link.send(kind, flags, token, 0, *frame)
    return reply
