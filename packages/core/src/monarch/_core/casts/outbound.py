"""The sending end of one stream: its order with direct messages, back-pressure and answers.

Order needs no counter per rank, only a note of the links that were used since the last cast:

- Before a cast, each such link gets a MARK, and its rank holds the cast until it has read that.
- Before a link's next message it gets a FENCE, which names the last cast for its rank. The rank
  holds the link until it has had that cast.

A rank that has died *falls* out of the tree for good and is reached directly, so restarts and
refusals are the direct path's business.

Threading: any thread may send. The rest runs under the reader role. The lock is the supervisor's,
so a rank has fallen before it can be restarted. Sinks are called outside it.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from monarch._core import settings
from monarch._core.runtime import wire
from monarch._core.runtime.link import CREDIT_STEP, Link, Loss, Sink, Window
from monarch._core.runtime.links import LAST_REPLIES_PATIENCE
from monarch._core.shape import Slice
from monarch.transport import REPLY, Buffers, Frame

from .messages import ASIDE, GONE, MERGED_ANSWERS, NO_ANSWER, Answer, Cast

if TYPE_CHECKING:
    from monarch._core.actors.payload import Payload
    from monarch._core.meshes.placement import Placement
    from monarch._core.runtime.runtime import Runtime

_MOST_QUIET_LANES = 64


class Lane(Window):
    """The unfinished casts to one view of one actor mesh.

    Actors take these in order, so the answers to one cast confirm the broadcasts before it.
    """

    def __init__(self, uid: str, view: Slice) -> None:
        super().__init__(f"The mesh {uid}")
        self.key = (uid, view)
        self.view = view
        self.last = 0
        self.calls = 0
        self.unconfirmed: list[int] = []
        self.unconfirmed_size = 0
        self.checked_at = -1
        """The count of admitted links when none of this view's was left to mark."""
        self.skipped: dict[int, int] = {}
        """The rank in the view of each root rank that has fallen."""
        self.fallen_count = 0


class Call:
    """A cast that waits for answers, and the earlier broadcasts that they will confirm."""

    def __init__(self, lane: Lane, token: int, sink: Sink | None) -> None:
        self.lane = lane
        self.token = token
        self.sink = sink
        self.numbers, self.size = lane.unconfirmed, lane.unconfirmed_size
        self.waiting = bytearray(b"\1") * len(lane.view)
        for rank in lane.skipped.values():
            self.waiting[rank] = 0
        self.left = len(lane.view) - len(lane.skipped)


class Outbound:
    def __init__(self, runtime: Runtime, placement: Placement, fallen: dict[int, Loss]) -> None:
        self.id = os.urandom(8).hex()
        self.placement = placement
        self.fallen = fallen
        self.is_sending = False
        self._runtime = runtime
        self._route = self.id.encode()
        self._number = 0
        self._lanes: dict[tuple[str, Slice], Lane] = {}
        self._calls: dict[int, Call] = {}
        self._used: dict[int, Link] = {}
        self._admitted = 0
        self._absent: dict[int, list[tuple[Call, int]]] = {}
        """Ranks that the tree found dead before this process had heard so."""
        hosts, fanout = list(placement.hosts), settings.get("cast_fanout")
        runtime.control.send(
            ("cast_open", self.id, placement.uid, hosts, placement.per_host, fanout)
        )

    @property
    def is_over(self) -> bool:
        placement = self.placement
        return not self._calls and len(self.fallen) == len(placement.hosts) * placement.per_host

    def wait_for_room(self, uid: str, view: Slice) -> None:
        lane = self._lanes.get((uid, view))
        if lane is not None and lane.sent > lane.sent_limit:
            bound = settings.get("max_pending_bytes")
            lane.wait_for_room(bound)
            lane.allow(bound)

    def send(
        self,
        uid: str,
        view: Slice,
        kind: int,
        token: int,
        route: bytes,
        payload: Payload,
        wants: int = NO_ANSWER,
        sink: Sink | None = None,
    ) -> list[int]:
        """Cast to `view`, and return the ranks in it that the caller must reach directly."""
        flags, body, buffers = payload
        copies = tuple(map(bytes, buffers or ()))
        size = wire.MESSAGE_OVERHEAD + len(body) + sum(map(len, copies))
        with self._runtime.supervisor.lock:
            marked: dict[int, Link] = {}
            try:
                self.is_sending = True
                lane = self._lane(uid, view)
                if len(lane.skipped) == len(view):
                    self._drop_if_idle(lane)
                    return list(range(len(view)))
                number = self._number = self._number + 1
                if lane.checked_at != self._admitted:
                    self._mark(lane, number, marked)
                lane.sent += size
                lane.unconfirmed.append(number)
                lane.unconfirmed_size += size
                if kind == wire.CALL and not wants and self._needs_confirming(lane):
                    wants = MERGED_ANSWERS
                if wants:
                    call = Call(lane, token, sink)
                    lane.calls, lane.unconfirmed, lane.unconfirmed_size = lane.calls + 1, [], 0
                    self._calls[number] = call
                where = (view.offset, tuple(view.sizes), tuple(view.strides))
                head = (self.id, number, where, frozenset(lane.skipped), frozenset(marked), wants)
                cast = Cast(*head, kind, flags, token, route, body, copies)
                self._runtime.control.send(("cast", cast))
                lane.last, lane.checked_at = number, self._admitted
                return list(lane.skipped.values())
            except BaseException:
                self._used.update(marked)  # Ctrl-C must not cost the next cast its order.
                raise
            finally:
                self.is_sending = False

    def cancel(self, token: int, uid: str) -> None:
        for call in list(self._calls.values()):
            if call.sink is not None and call.token == token:
                route = marshal.dumps(uid)
                self.send(uid, call.lane.view, wire.CANCEL, token, route, (0, b"", None))

    def admit(self, link: Link, root_rank: int) -> None:
        """Put the next messages on `link` after the casts so far. The caller holds the lock."""
        if root_rank not in self.fallen:
            lanes = self._lanes.values()
            last = max((lane.last for lane in lanes if root_rank in lane.view), default=0)
            link.send(wire.FENCE, 0, last, 0, 0, self._route)
            self._used[root_rank] = link
            self._admitted += 1

    def fall(self, root_rank: int) -> None:
        """Act on a new entry of `fallen`. The caller holds the lock."""
        runtime = self._runtime
        self._used.pop(root_rank, None)
        if link := runtime.links.open.get(self.placement.address(root_rank)):
            link.send(wire.LIFT, 0, 0, 0, 0, self._route)
        if self._calls:
            # What it answered just before its end may still be on its way.
            runtime.poller.call_later(LAST_REPLIES_PATIENCE, partial(self.give_up, (root_rank,)))
        for call, rank in self._absent.pop(root_rank, ()):
            runtime.poller.call_soon(partial(self._lose, call, rank, self.fallen[root_rank]))

    def give_up(self, root_ranks: Iterable[int]) -> None:
        """Fail what still waits for these fallen ranks."""
        for root_rank in root_ranks:
            for call in list(self._calls.values()):
                if (rank := call.lane.view.find(root_rank)) is not None:
                    self._lose(call, rank, self.fallen[root_rank])

    def on_answers(self, number: int, answers: list[Answer]) -> None:
        if (call := self._calls.get(number)) is None:
            return
        for first, count, flags, body, parts in answers:
            if flags & GONE:
                for rank in range(first, first + count):
                    self._on_absent(
                        call, rank, Loss(marshal.loads(body), bool(flags & wire.STOPPED))
                    )
            elif call.sink is None:
                self._tick_off(call, first, count)
            elif not flags & ASIDE:
                frame = (REPLY, flags, call.token, 0, 0, b"", body)
                for rank in range(first, first + count):
                    if call.waiting[rank]:
                        buffers = [memoryview(bytearray(part)) for part in parts] if parts else None
                        call.sink.deliver(rank, frame, buffers)
                self._tick_off(call, first, count)

    def on_direct_reply(self, frame: Frame, buffers: Buffers) -> bool:
        """Take a reply that came over some link, and say whether it was to one of these casts."""
        for call in list(self._calls.values()):
            rank = frame[2] - call.token
            if call.sink is not None and 0 <= rank < len(call.waiting) and call.waiting[rank]:
                call.sink.deliver(rank, frame, buffers)
                self._tick_off(call, rank, 1)
                return True
        return False

    def _lane(self, uid: str, view: Slice) -> Lane:
        lane = self._lanes.get((uid, view))
        if lane is None:
            lane = self._lanes[uid, view] = Lane(uid, view)
        if lane.fallen_count != len(self.fallen):
            found = ((root, view.find(root)) for root in self.fallen)
            lane.skipped = {root: rank for root, rank in found if rank is not None}
            lane.fallen_count = len(self.fallen)
        return lane

    def _needs_confirming(self, lane: Lane) -> bool:
        return lane.unconfirmed_size > CREDIT_STEP or len(self._lanes) > _MOST_QUIET_LANES

    def _mark(self, lane: Lane, number: int, marked: dict[int, Link]) -> None:
        for root_rank, link in list(self._used.items()):
            if root_rank in lane.view:
                marked[root_rank] = link
                # Before the mark, so a thread that is sending just now admits the link again.
                link.sent_limit = -1
                del self._used[root_rank]
                link.send(wire.MARK, 0, number, 0, 0, self._route)

    def _on_absent(self, call: Call, rank: int, loss: Loss) -> None:
        root_rank = call.lane.view.get(rank)
        if root_rank in self.fallen:
            self._lose(call, rank, loss)
            return
        # The owner must know of a death before a call fails with it, or restart() would miss it.
        self._absent.setdefault(root_rank, []).append((call, rank))
        fall = partial(self._runtime.casts.on_death, self.placement.address(root_rank), loss)
        self._runtime.poller.call_later(LAST_REPLIES_PATIENCE, fall)

    def _lose(self, call: Call, rank: int, loss: Loss) -> None:
        if call.waiting[rank]:
            if call.sink is not None:
                call.sink.lose(rank, loss)
            self._tick_off(call, rank, 1)

    def _tick_off(self, call: Call, first: int, count: int) -> None:
        news = call.waiting.count(1, first, first + count)
        call.waiting[first : first + count] = bytes(count)
        call.left -= news
        if news and not call.left:
            with self._runtime.supervisor.lock:
                del self._calls[call.numbers[-1]]
                call.lane.calls -= 1
                self._drop_if_idle(call.lane)
                self._runtime.control.send(("cast_finish", self.id, call.numbers))
                self._runtime.casts.close_if_over(self)
            call.lane.credit(call.lane.credited + call.size)

    def _drop_if_idle(self, lane: Lane) -> None:
        if not lane.calls and not lane.unconfirmed:
            del self._lanes[lane.key]
