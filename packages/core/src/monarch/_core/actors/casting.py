"""Send one message to many ranks. It is pickled and copied once.

Threading: any thread may cast. Each sender's messages leave in the order of its calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from monarch._core import settings
from monarch._core.actors.payload import Payload
from monarch._core.meshes.placement import Destination
from monarch._core.runtime import wire
from monarch._core.runtime.slot import runtime as current_runtime
from monarch.transport import Parcel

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
    known = runtime.links.open
    links = [known.get(address) or runtime.links.to(address) for address, _, _ in destinations]
    if kind == wire.CALL:
        size = wire.MESSAGE_OVERHEAD + len(body) + (sum(map(len, buffers)) if buffers else 0)
        for link in links:
            if link.sent > link.sent_limit:
                link.wait_for_room(settings.get("max_pending_bytes"))
            link.sent += size
    parcel = None
    if buffers or len(body) > _SMALL:
        connections = [link.connection for link in links if link.connection is not None]
        parcel = Parcel(body, buffers, connections) if connections else None
    if sink is None:
        flags |= wire.ONE_WAY
        token = sender[0]
    else:
        # One C call takes a run of tokens, so that another thread's cannot fall inside it.
        token = deque(islice(runtime.tokens, len(links)), 1)[0] - len(links)
        sink.token = token + 1
    for link, (_, rank, root_rank) in zip(links, destinations, strict=True):
        if sink is None:
            link.last_one_way = sender
        else:
            token += 1
            link.pending[token] = (sink, rank)
            if link.loss is not None:
                link.end(link.loss)
        if parcel is None or link.connection is None:
            link.send(kind, flags, token, rank, root_rank, route, body, buffers)
        else:
            link.connection.send_parcel(kind, flags, token, rank, root_rank, route, parcel)
