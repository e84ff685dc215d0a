"""Work out when every task and allocation happens.

A step depends only on earlier steps, so its events can be placed as it arrives, with no queue of
pending events and no possibility of deadlock. Threading: one thread at a time.
"""

from __future__ import annotations

from .._hardware.costs import Costs
from .._hardware.spec import Hardware
from .records import MemoryEvent, Record, Records, Task
from .steps import Collective, Compute, Free, Mark, Origin, Send, Step, Storage, Wait


class Timeline:
    """The state of a simulated cluster after the steps applied so far."""

    def __init__(self, hosts: int, gpus: int, hardware: Hardware, grouped: bool = True) -> None:
        self.hosts, self.gpus, self.hardware = hosts, gpus, hardware
        self.costs = Costs(hardware, gpus)
        self.records = Records(hosts * gpus, gpus, grouped)
        self.opaque: set[str] = set()
        self._uses_cuda = False
        self._issued = 0.0

    @property
    def seconds(self) -> float:
        return max((t for r in self.records.all() for t in r.clocks.values()), default=0.0)

    def device_memory(self, record: Record) -> list[MemoryEvent]:
        """A record's memory events by time. In a CUDA program, CPU tensors are on the host."""
        events = (e for e in record.memory if e.storage.cuda == self._uses_cuda)
        return sorted(events, key=lambda event: event.time)

    def apply(self, step: Step, seconds: float | None = None) -> None:
        """Add one step. `seconds`, if given, replaces the hardware's price for it."""
        if not isinstance(step, Free | Mark):
            self._issued = step.origin.issued
        match step:
            case Compute():
                self._compute(step, seconds)
            case Free():
                self._free(step)
            case Collective() | Send():
                self._transfer(step, seconds)
            case Mark():
                for record in self.records.covering(step.ranks):
                    now, latest = self._now(record, step.stream), record.latest.get(step.stream)
                    record.marks[step.event] = now, step.stream, latest
            case Wait():
                self._wait(step, seconds or 0.0)

    def _now(self, record: Record, stream: str) -> float:
        return max(record.clocks.get(stream, 0.0), self._issued)

    def _compute(self, step: Compute, seconds: float | None) -> None:
        kernel, stream, origin = step.kernel, step.stream, step.origin
        if seconds is None:
            seconds = self.costs.kernel(kernel)
            self.opaque |= self.costs.guessed(kernel)
        ideal = self.costs.ideal(kernel)
        name, key = _labelled(kernel.op, origin), kernel.key
        for record in self.records.covering(step.ranks):
            start = self._now(record, stream)
            task = Task(start, start, start + seconds, stream, "compute", name, key, ideal, origin)
            self._add(record, task, step.creates)

    def _transfer(self, step: Collective | Send, seconds: float | None) -> None:
        if isinstance(step, Send):
            kind = "send"
            meetings = self.records.meetings((step.source, ()), (step.ranks, step.axes))
            roles = [("SendTensor", step.source_stream), ("RecvTensor", step.stream)]
        else:
            kind = step.kind
            meetings = self.records.meetings((step.ranks, step.axes))
            roles = [(kind, step.stream)]
        # A rank may send in one group and receive in another, so read every clock before any moves.
        placed: list[tuple[Record, Task, tuple[Storage, ...]]] = []
        for span, parties in meetings:
            arrivals = [
                (record, name, stream, self._now(record, stream))
                for (name, stream), party in zip(roles, parties, strict=True)
                for record in party
            ]
            ready = max(arrival[-1] for arrival in arrivals)
            cost = self.costs.transfer(kind, step.nbytes, span) if seconds is None else seconds
            key = f"{kind}:{step.nbytes}B:{span.ranks}"
            for record, name, stream, start in arrivals:
                title = _labelled(name, step.origin)
                times = start, ready, ready + cost
                task = Task(*times, stream, "communication", title, key, 0.0, step.origin)
                placed.append((record, task, () if name == "SendTensor" else step.creates))
        # A fixed order within a record, however the meetings were found.
        placed.sort(key=lambda item: item[1].name, reverse=True)
        for record, task, creates in placed:
            self._add(record, task, creates)

    def _wait(self, step: Wait, seconds: float) -> None:
        for record in self.records.covering(step.ranks):
            reached, other, after = record.marks.pop(step.event)
            start = self._now(record, step.stream)
            end = max(start, reached) + seconds
            name = f"waiting for {other}"
            task = Task(start, end, end, step.stream, "wait", name, "", 0, step.origin, after)
            self._add(record, task)

    def _add(self, record: Record, task: Task, creates: tuple[Storage, ...] = ()) -> None:
        record.tasks.append(task)
        record.latest[task.stream] = task.origin.command
        record.clocks[task.stream] = max(task.end, record.clocks.get(task.stream, 0.0))
        for storage in creates:
            self._uses_cuda |= storage.cuda
            event = MemoryEvent(task.start, +1, storage, task.stream, task.origin)
            record.live[storage.id] = event
            record.memory.append(event)

    def _free(self, step: Free) -> None:
        for record in self.records.covering(step.ranks):
            made = record.live.pop(step.storage)
            now = self._now(record, made.stream)
            record.memory.append(MemoryEvent(now, -1, made.storage, made.stream, made.origin))


def _labelled(name: str, origin: Origin) -> str:
    return f"{name} {origin.label}" if origin.label else name
