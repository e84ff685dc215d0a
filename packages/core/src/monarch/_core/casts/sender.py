"""This process's streams: which casts take a tree, and what its agent says about them.

Threading: as in `outbound`.
"""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from monarch._core import settings
from monarch._core.meshes.placement import Placement, Spread, locate
from monarch._core.runtime import wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ProcAddress
from monarch.transport import Buffers, Frame

from .messages import Answer
from .outbound import Outbound

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

_FANOUTS_SENT_DIRECTLY = 4
"""Up to this many times `cast_fanout` ranks, the agents' hops cost more than they save."""

LARGEST_CAST = 256 << 10
"""Agents copy what they relay, and their heartbeats queue behind it."""

_ITSELF = Loss("A process reaches itself directly.", True)


class Sender:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = runtime.supervisor.lock
        self._by_mesh: dict[str, Outbound] = {}
        self._by_id: dict[str, Outbound] = {}
        self._fallen: dict[str, dict[int, Loss]] = {}
        self._has_agent = True
        runtime.control.on("cast_answers", self._on_answers)
        runtime.control.on("cast_gone", self._on_gone)
        runtime.control.on("cast_returned", self._on_returned)

    def has_stream(self, placement: Placement) -> bool:
        return placement.uid in self._by_mesh

    def stream_for(self, spread: Spread, kind: int, size: int) -> Outbound | None:
        """Return the stream that should carry this cast, or None to send it directly."""
        placement, count = spread.placement, len(spread)
        if (
            count <= _FANOUTS_SENT_DIRECTLY * settings.get("cast_fanout")
            or size > LARGEST_CAST
            or not self._has_agent
            or 2 * len(self._fallen.get(placement.uid, ()))
            > len(placement.hosts) * placement.per_host
            # Only the procs' owner and they hear of each other's deaths without a link.
            or (kind == wire.SPAWN and placement.uid not in self._runtime.supervisor.owned)
        ):
            return None
        stream = self._by_mesh.get(placement.uid) or self._open(placement)
        if stream is not None and stream.is_sending:
            with self._lock:
                if stream.is_sending:
                    return None  # A finaliser or a signal handler has interrupted a cast.
        return stream

    def admit(self, link: Link) -> None:
        """Let messages take `link`, in order with casts, until its `sent_limit` says otherwise."""
        uid, root_rank = locate(link.address)
        with self._lock:
            stream = self._by_mesh.get(uid)
            if stream is not None and link.sent_limit < 0:
                stream.admit(link, root_rank)
            if stream is None or not stream.is_sending:
                link.allow(settings.get("max_pending_bytes"))

    def cancel(self, placement: Placement, token: int, uid: str) -> None:
        if stream := self._by_mesh.get(placement.uid):
            # Not at once: a finaliser may have interrupted a cast to get here.
            self._runtime.poller.call_soon(partial(stream.cancel, token, uid))

    def on_direct_reply(self, frame: Frame, buffers: Buffers) -> bool:
        return any(each.on_direct_reply(frame, buffers) for each in list(self._by_id.values()))

    def on_death(self, address: ProcAddress, loss: Loss) -> None:
        uid, root_rank = locate(address)
        with self._lock:
            stream = self._by_mesh.get(uid)
            # A stopped proc is never restarted, so a later stream can find out for itself.
            if not uid or (stream is None and loss.expected):
                return
            fallen = self._fallen.setdefault(uid, {})
            if root_rank not in fallen:
                fallen[root_rank] = loss
                if stream is not None:
                    stream.fall(root_rank)
                    self.close_if_over(stream)

    def end_all(self, loss: Loss) -> None:
        """The agent is gone."""
        self._has_agent = False
        for stream in list(self._by_id.values()):
            count = len(stream.placement.hosts) * stream.placement.per_host
            self._on_gone(stream.id, range(count), *loss, True)

    def forget(self, uid: str) -> None:
        """No rank of this proc mesh will be restarted."""
        self._fallen.pop(uid, None)

    def close_if_over(self, stream: Outbound) -> None:
        if stream.is_over and stream.id in self._by_id:
            del self._by_id[stream.id]
            uid = stream.placement.uid
            del self._by_mesh[uid]
            if all(loss.expected for loss in stream.fallen.values()):
                self.forget(uid)
            self._runtime.control.send(("cast_close", stream.id))

    def _open(self, placement: Placement) -> Outbound | None:
        if len(set(placement.hosts)) < len(placement.hosts):
            return None
        runtime, uid = self._runtime, placement.uid
        runtime.control.open()
        with self._lock:
            if uid not in self._by_mesh:
                stream = Outbound(runtime, placement, self._fallen.setdefault(uid, {}))
                for address, link in list(runtime.links.open.items()):
                    mesh, root_rank = locate(address)
                    if mesh == uid and link is runtime.links.own:
                        stream.fallen[root_rank] = _ITSELF
                    elif mesh == uid:
                        stream.admit(link, root_rank)
                self._by_id[stream.id] = self._by_mesh[uid] = stream
            return self._by_mesh[uid]

    def _on_answers(self, stream_id: str, number: int, answers: list[Answer]) -> None:
        if stream := self._by_id.get(stream_id):
            stream.on_answers(number, answers)

    def _on_gone(
        self, stream_id: str, root_ranks: Sequence[int], cause: str, expected: bool, at_once: bool
    ) -> None:
        if stream := self._by_id.get(stream_id):
            for root_rank in root_ranks:
                self.on_death(stream.placement.address(root_rank), Loss(cause, expected))
            if at_once:
                stream.give_up(root_ranks)

    def _on_returned(self, sender: int, route: bytes, cause: str) -> None:
        uid, method, *_ = marshal.loads(route)
        self._runtime.undelivered(sender, f"{uid}.{method}", cause)
