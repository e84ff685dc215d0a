"""Send one message to many ranks. It is pickled and copied once.

Threading: any thread may cast. Each sender's messages leave in the order of its calls.
"""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from monarch._core import settings
from monarch._core.actors.payload import Payload
from monarch._core.casts.messages import MERGED_ANSWERS, NO_ANSWER, PROMPT_ANSWERS
from monarch._core.meshes.placement import Destination, Spread
from monarch._core.runtime import wire
from monarch._core.runtime.slot import runtime as current_runtime
from monarch.transport import Parcel

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

_SMALL = 32 << 10


def cast(
    destinations: Sequence[Destination],
    kind: int,
    route: bytes,
    payload: Payload,
    sink: Any = None,
    sender: tuple[int, str] = (0, ""),
) -> None:
    """Send to each destination. Replies go to `sink`, whose `token` becomes the first one's.

    Without a sink the message is one-way, and `sender` says whom to tell if it finds nobody.
    """
    runtime = current_runtime()
    flags, body, buffers = payload
    size = wire.MESSAGE_OVERHEAD + len(body) + (sum(map(len, buffers)) if buffers else 0)
    if sink is None:
        payload = (flags | wire.ONE_WAY, body, buffers)
        token, step = sender[0], 0
    else:
        # One C call takes a run of tokens, so that another thread's cannot fall inside it.
        count = len(destinations)
        token = sink.token = deque(islice(runtime.tokens, count), 1)[0] - count + 1
        step = 1
    if type(destinations) is Spread:
        spread = destinations
        if (stream := runtime.casts.stream_for(spread, kind, size)) is not None:
            uid, view = marshal.loads(route)[0] if route else "", spread.shape.ndslice
            if kind == wire.CALL:
                stream.wait_for_room(uid, view)
            for rank in stream.send(uid, view, kind, token, route, payload, _wants(sink), sink):
                fallen = (spread.placement.destination(spread.shape, rank),)
                _send(
                    runtime, fallen, kind, token + step * rank, route, payload, size, sink, sender
                )
            return
        destinations = spread.listed
    _send(runtime, destinations, kind, token, route, payload, size, sink, sender)


def _wants(sink: Any) -> int:
    if sink is None:
        return NO_ANSWER
    return PROMPT_ANSWERS if getattr(sink, "wants_each_at_once", False) else MERGED_ANSWERS


def _send(
    runtime: Runtime,
    destinations: Sequence[Destination],
    kind: int,
    token: int,
    route: bytes,
    payload: Payload,
    size: int,
    sink: Any,
    sender: tuple[int, str],
) -> None:
    """Send one frame over the link to each destination."""
    flags, body, buffers = payload
    known = runtime.links.open
    links = [known.get(address) or runtime.links.to(address) for address, _, _ in destinations]
    is_call = kind == wire.CALL
    for link in links:
        if link.sent > link.sent_limit:
            if is_call:
                link.wait_for_room(settings.get("max_pending_bytes"))
            runtime.casts.admit(link)
        if is_call:
            link.sent += size
    parcel = None
    if buffers or len(body) > _SMALL:
        connections = [link.connection for link in links if link.connection is not None]
        parcel = Parcel(body, buffers, connections) if connections else None
    step = sink is not None
    for link, (_, rank, root_rank) in zip(links, destinations, strict=True):
        if sink is None:
            link.last_one_way = sender
        else:
            link.pending[token] = (sink, rank)
            if link.loss is not None:
                link.end(link.loss)
        if parcel is None or link.connection is None:
            link.send(kind, flags, token, rank, root_rank, route, body, buffers)
        else:
            link.connection.send_parcel(kind, flags, token, rank, root_rank, route, parcel)
        if link.sent_limit < 0:
            runtime.casts.admit(link)  # Another thread's cast has marked the link meanwhile.
        token += step
