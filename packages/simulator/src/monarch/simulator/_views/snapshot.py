"""Write a timeline's memory as a PyTorch CUDA snapshot, which pytorch.org/memory_viz opens.

Threading: reads a timeline that nothing is changing.
"""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

from .._model.records import MemoryEvent
from .._model.steps import Frame
from .._model.timeline import Timeline

Entry = dict[str, Any]


def write_memory_snapshot(timeline: Timeline, path: str | os.PathLike[str]) -> None:
    """Each group of ranks is one device, with one segment for each stream."""

    @functools.cache
    def spell(frames: tuple[Frame, ...]) -> list[Entry]:
        return [{"filename": f.filename, "line": f.line, "name": f.function} for f in frames]

    segments: list[Entry] = []
    traces: list[list[Entry]] = []
    for device, record in enumerate(timeline.records.all()):
        events = timeline.device_memory(record)
        addresses: dict[int, int] = {}
        streams = {stream: index for index, stream in enumerate(record.clocks)}
        base = 0
        for stream, index in streams.items():
            own = [event for event in events if event.stream == stream]
            segment = _segment(own, base, addresses, spell)
            segments.append({"device": device, "stream": index, **segment})
            base += segment["total_size"]
        traces.append(
            [
                {
                    "action": action,
                    "addr": addresses[event.storage.id],
                    "size": event.storage.nbytes,
                    "stream": streams[event.stream],
                    "time_us": round(event.time * 1e6),
                    "frames": spell(event.origin.frames),
                }
                for event in events
                for action in (["alloc"] if event.change > 0 else _FREES)
            ]
        )
    with open(path, "wb") as file:
        pickle.dump({"segments": segments, "device_traces": traces}, file)


_FREES = ["free_requested", "free_completed"]


def _segment(
    events: list[MemoryEvent],
    base: int,
    addresses: dict[int, int],
    spell: Callable[[tuple[Frame, ...]], list[Entry]],
) -> Entry:
    """Place a stream's storages from `base` up, reusing a freed block for one of the same size."""
    blocks: dict[int, tuple[int, MemoryEvent | None]] = {}
    spare: dict[int, list[int]] = {}
    top = base
    for event in events:
        size, free = event.storage.nbytes, spare.setdefault(event.storage.nbytes, [])
        if event.change < 0:
            free.append(addresses[event.storage.id])
        elif free:
            addresses[event.storage.id] = free.pop()
        else:
            addresses[event.storage.id], top = top, top + size
        blocks[addresses[event.storage.id]] = size, event if event.change > 0 else None
    held = sum(size for size, made in blocks.values() if made)
    return {
        "address": base,
        "total_size": top - base,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "allocated_size": held,
        "active_size": held,
        "requested_size": held,
        "blocks": [
            {
                "address": address,
                "size": size,
                "requested_size": size,
                "state": "active_allocated" if made else "inactive",
                "frames": spell(made.origin.frames) if made else [],
            }
            for address, (size, made) in blocks.items()
        ],
    }
