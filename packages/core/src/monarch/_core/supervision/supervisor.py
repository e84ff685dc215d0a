"""Feed the ledger, and carry its reports to the owners.

Threading: every method is for any thread, and none blocks.
"""

from __future__ import annotations

import marshal
from threading import RLock
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from monarch._core.actors.context import Instance, Uid
from monarch._core.futures.future import Future, Promise
from monarch._core.futures.waiting import after_all
from monarch._core.runtime import slot
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape
from monarch._core.supervision.failure import PROGRAM_ENDED, log_late_failure
from monarch._core.supervision.ledger import ActorFailed, Event, Ledger, ProcDied, Seen
from monarch.transport import Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.meshes.proc_mesh import ProcMesh
    from monarch._core.runtime.runtime import Runtime
    from monarch._core.supervision.owned import Owned


class Supervisor:
    """Looks after every mesh that this process, or an actor in it, has spawned."""

    def __init__(self, runtime: Runtime) -> None:
        self.lock = RLock()
        self.ledger = Ledger()
        self.owned: dict[str, Owned] = {}
        self.roots: WeakValueDictionary[str, ProcMesh] = WeakValueDictionary()
        self._runtime = runtime

    def apply(self, event: Event) -> None:
        with self.lock:
            reports = [(self.owned[report.uid], report) for report in self.ledger.step(event)]
        for owned, report in reports:
            owned.report(report.rank, report.fault)

    def on_failed(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        uid, cause = marshal.loads(frame[5])
        with self.lock:
            owned = self.owned.get(uid)
            entry = self.ledger.entries.get(uid)
            is_late = entry is None or frame[4] in entry.stopped
        # Ranks that fail alike, as in a raising constructor, need no report each at the stop.
        if is_late and owned is not None and owned.kind == "actors" and cause != owned.last_cause:
            owned.last_cause = cause
            log_late_failure(Uid(uid).label, frame[4], cause)
        self.apply(ActorFailed(uid, frame[4], cause, monotonic()))

    def on_death(self, address: ProcAddress, loss: Loss) -> None:
        self.apply(ProcDied(address, *loss, monotonic()))

    def on_all_lost(self, loss: Loss) -> None:
        for owned in list(self.owned.values()):
            if owned.placement.fixed is None:
                for rank in owned.shape.ranks():
                    self.on_death(owned.placement.address(rank), loss)

    def acknowledge(self, uid: str, procs_uid: str, shape: Shape) -> None:
        """Note that the program has received the error of a call to this view."""
        self.apply(Seen(uid, procs_uid, shape, monotonic()))

    def stop_children(self, owner: Instance, patience: float) -> Future[None]:
        """Stop what `owner` spawned: users' actors, then services, then procs.

        Actors first finish the messages already sent, for at most `patience` seconds.
        """
        promise: Promise[None] = Promise(f"the meshes of {owner.name} to stop")
        end: Loss | None = getattr(owner, "end", None)
        at_exit = slot.ending or (end is not None and end.cause == PROGRAM_ENDED)
        reason = PROGRAM_ENDED if at_exit else f"its owner, {owner.name}, ended"
        kinds = ["procs", "service", "actors"]

        def next_kind() -> None:
            if not kinds:
                promise.set_result(None)
                return
            kind = kinds.pop()
            children = [child for child in list(owner._children.values()) if child.kind == kind]
            stops = [child.stop(reason, patience, drain=True) for child in reversed(children)]
            after_all(stops, reason)._when_done(next_kind)

        next_kind()
        return promise.future
