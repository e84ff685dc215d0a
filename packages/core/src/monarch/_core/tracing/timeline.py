"""Turn records into Chrome trace events, which Perfetto opens. Pure functions."""

from collections.abc import Iterable, Mapping
from typing import Any

from monarch._core.tracing.recording import Process, Record, Sent

Event = dict[str, Any]


def trace_events(
    records: Iterable[Record], labels: Mapping[Process, str], ahead: Mapping[str, int]
) -> list[Event]:
    """Lay records out by process and thread, with an arrow from each send to its handling.

    Processes appear in the order of `labels`. `ahead` says by how many nanoseconds
    a host's clock leads ours. Both ends of an arrow come from the record of the
    handling, so none can dangle.
    """
    slices = [
        r._replace(
            start=r.start - ahead.get(r.process[0], 0),
            end=max(r.end, r.start + 1) - ahead.get(r.process[0], 0),
        )
        for r in records
    ]
    sends: dict[Sent, Record] = {}
    for r in sorted(slices, key=lambda r: r.start):
        if r.sent is not None and r.sent not in sends:
            # An error in the clock estimate must not make an arrow point backwards.
            at = min(r.sent.time - ahead.get(r.sent.process[0], 0), r.start)
            sends[r.sent] = Record(
                r.sent.process, r.sent.thread, "send", f"send {r.name}", at, at + 1, None, r.sent
            )
    slices = sorted([*sends.values(), *slices], key=lambda r: (r.start, -r.end))

    order = {process: index for index, process in enumerate(labels)}
    processes = sorted({r.process for r in slices}, key=lambda p: (order.get(p, len(order)), p))
    pids = {process: pid for pid, process in enumerate(processes, 1)}
    events: list[Event] = []
    for process, pid in pids.items():
        where = f"{process[0]} pid {process[1]}"
        name = f"{labels[process]} ({where})" if process in labels else where
        events.append(_metadata("process_name", pid, 0, name=name))
        events.append(_metadata("process_sort_index", pid, 0, sort_index=pid))

    lanes: dict[tuple[Process, str], list[tuple[int, list[int]]]] = {}
    tids = len(pids)
    tails: dict[Sent, Event] = {}
    heads: list[tuple[Sent, Event]] = []
    for r in slices:
        own = lanes.setdefault((r.process, r.thread), [])
        tid = next((tid for tid, open_ends in own if _fits(open_ends, r)), None)
        if tid is None:
            # Async calls overlap without nesting, which one track cannot show.
            tid = tids = tids + 1
            own.append((tid, [r.end]))
            events.append(_metadata("thread_name", pids[r.process], tid, name=r.thread))
        place = {"pid": pids[r.process], "tid": tid, "ts": (r.start - slices[0].start) / 1000}
        events.append(
            {"ph": "X", "cat": r.category, "name": r.name, "args": r.details or {}}
            | place
            | {"dur": (r.end - r.start) / 1000}
        )
        if r.sent is not None and r.category == "send":
            tails[r.sent] = place
        elif r.sent is not None:
            heads.append((r.sent, place))
    for serial, (sent, head) in enumerate(heads, 1):
        arrow = {"cat": "call", "name": "call", "id": serial}
        events.append({"ph": "s", **arrow, **tails[sent]})
        events.append({"ph": "f", "bp": "e", **arrow, **head})
    return events


def _fits(open_ends: list[int], record: Record) -> bool:
    """Add a slice to a track if it follows or nests in what is there."""
    while open_ends and open_ends[-1] <= record.start:
        open_ends.pop()
    if open_ends and open_ends[-1] < record.end:
        return False
    open_ends.append(record.end)
    return True


def _metadata(kind: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
