"""An owner's hold on a mesh: what it needs to stop it, restart it and hear of its failures.

Threading: every method is for any thread, and none blocks.
"""

from __future__ import annotations

import marshal
import socket
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from monarch._core import settings
from monarch._core.actors.casting import cast
from monarch._core.actors.cell import SpawnOrder
from monarch._core.actors.context import Instance
from monarch._core.actors.errors import SupervisionError
from monarch._core.actors.payload import NOTHING, Payload
from monarch._core.actors.replies import Arrivals, Replies, Target
from monarch._core.futures.future import Future, Promise, completed
from monarch._core.futures.waiting import Chained, Mapped, after_all
from monarch._core.meshes.placement import Destination, Placement
from monarch._core.runtime import wire
from monarch._core.runtime.link import Loss, copy_buffers
from monarch._core.shape import Point, Shape
from monarch._core.supervision.failure import MeshFailure
from monarch._core.supervision.ledger import Fault, Kind, Restarted, Spawned, Stopped
from monarch._core.supervision.monitor import Monitor

if TYPE_CHECKING:
    from monarch._core.meshes.actor_mesh import ActorMesh
    from monarch._core.meshes.proc_mesh import ProcMesh

_FENCE_PATIENCE = 2.0
_UNHEALTHY = "error spawning actor mesh: the proc mesh is stopped with reason: "


class Owned:
    """A mesh, from its spawn until it has stopped."""

    controller_name: str | None = None
    last_cause: str | None = None

    def __init__(
        self, owner: Instance, mesh: Any, uid: str, kind: Kind, placement: Placement, label: str
    ) -> None:
        self.owner = owner
        self.mesh = mesh
        self.uid = uid
        self.kind = kind
        self.placement = placement
        self.shape: Shape = mesh._shape
        self.reason: str | None = None
        self.runtime = owner._runtime
        self._label = label
        self._stopped: Promise[None] = Promise(f"{label} to stop")
        supervisor = self.runtime.supervisor
        with supervisor.lock:
            supervisor.owned[uid] = owner._children[uid] = self
            supervisor.apply(Spawned(uid, kind, placement, self.shape))

    @property
    def is_stopping(self) -> bool:
        return self.reason is not None

    @property
    def is_classic(self) -> bool:
        raise NotImplementedError

    def stop(self, reason: str, patience: float, *, drain: bool = False) -> Future[None]:
        """Start stopping the whole mesh. Running messages have `patience` seconds to finish."""
        if self.give_up(reason):
            self._stop(reason, patience, drain)._when_done(self.forget)
        return self._stopped.future

    def give_up(self, reason: str) -> bool:
        """Report no more failures. Return False if that was already so."""
        with self.runtime.supervisor.lock:
            if self.reason is not None:
                return False
            self.reason = reason
            self.runtime.supervisor.apply(Stopped(self.uid))
            return True

    def forget(self) -> None:
        self.runtime.supervisor.owned.pop(self.uid, None)
        self.owner._children.pop(self.uid, None)
        self.mesh = None
        self._stopped.set_result(None)

    def report(self, root_rank: int, fault: Fault) -> None:
        rank = self.shape.index_of(root_rank)
        assert rank is not None
        point = f" {Point(rank, self.shape.extent)}" if self.shape.labels else ""
        host = self.placement.address(root_rank)[0].partition("#")[0]
        if host == self.runtime.client[0] == self.runtime.address[0]:
            host = socket.gethostname()
        self.last_cause = fault.cause
        text = f"The {self._label} at rank {rank}{point} on host {host}"
        text += (
            " has failed.\n" if self.kind == "procs" else " and all its descendants have failed.\n"
        )
        failure = MeshFailure(
            self.mesh, self.uid, [rank], text + textwrap.indent(fault.cause, "  ")
        )
        failure._fault = fault
        failure._classic = self.is_classic
        procs = self.runtime.supervisor.owned.get(self.placement.uid)
        if isinstance(procs, OwnedProcs) and procs.monitor is not None:
            fault.seen = fault.seen or self.is_classic
            procs.monitor.crashed(root_rank, failure.report())
        self.owner._on_child_failure(failure)

    def _stop(self, reason: str, patience: float, drain: bool) -> Future[None]:
        raise NotImplementedError

    def _ask_all(
        self,
        destinations: Sequence[Destination],
        kind: int,
        flags: int,
        route: bytes,
        patience: float,
    ) -> Future[None]:
        """Send a frame to each rank. Done when all have answered or died, or after `patience`."""
        arrivals = Arrivals(Target(self.uid, self.uid, "stop", self.placement, self.shape))
        futures = arrivals.futures[: len(destinations)]
        for future in futures:
            future._quiet = True
        if destinations:
            cast(destinations, kind, route, (flags, *NOTHING[1:]), arrivals)
        promise: Promise[None] = Promise(f"{self._label} to stop")
        timer = self.runtime.poller.call_later(patience, partial(promise.set_result, None))
        promise.future._when_done(timer.cancel)
        after_all(futures, "")._when_done(partial(promise.set_result, None))
        return promise.future


class OwnedActors(Owned):
    """Constructing it spawns the actors. It keeps their arguments, for `restart`."""

    def __init__(
        self, owner: Instance, mesh: ActorMesh[Any], payload: Payload, interleave: bool
    ) -> None:
        group, shape = mesh._group, mesh._shape
        class_name = group.interface.class_name
        kind: Kind = "service" if group.is_service else "actors"
        label = f"actor {group.name} ({class_name})"
        super().__init__(owner, mesh, group.uid, kind, group.placement, label)
        ndslice = shape.ndslice
        order = SpawnOrder(
            group.uid,
            group.name,
            class_name,
            tuple(group.placement),
            (tuple(shape.labels), ndslice.offset, tuple(ndslice.sizes), tuple(ndslice.strides)),
            group.classic,
            group.interface.is_async,
            interleave,
            group.is_service,
        )
        self._route = marshal.dumps(tuple(order))
        self._payload: Payload = (*payload[:2], copy_buffers(payload[2]))
        self._target = Target(
            group.uid, group.name, "__init__", group.placement, shape, group.classic
        )
        self.started = self._spawn(mesh._destinations)

    @property
    def is_classic(self) -> bool:
        return self._target.classic

    def stop(
        self, reason: str, patience: float, *, drain: bool = False, view: Shape | None = None
    ) -> Future[None]:
        if view is None or len(view) == len(self.shape) or self.is_stopping:
            return super().stop(reason, patience, drain=drain)
        self.runtime.supervisor.apply(Stopped(self.uid, frozenset(view.ranks())))
        return self._stop_ranks(view, reason, patience, drain)

    def forget(self) -> None:
        self._payload = NOTHING
        super().forget()

    def restart(self, view: Shape) -> Future[None]:
        handled: set[int] = set()
        first = self._restart_failed(view, handled)
        # A process that was killed just now has yet to be reported.
        ranks = self.placement.destinations(view)
        checked = self._ask_all(ranks, wire.SYNC, 0, b"", _FENCE_PATIENCE)

        def restart_the_rest() -> Future[None]:
            if self.is_stopping:
                return first
            return Mapped(self._restart_failed(view, handled), lambda _: first.get())

        return Chained([first, checked], restart_the_rest, f"{self._label} to restart")

    def _restart_failed(self, view: Shape, handled: set[int]) -> Future[None]:
        """Restart the failed ranks of `view` that are not in `handled`, and add them to it."""
        supervisor = self.runtime.supervisor
        with supervisor.lock:
            entry = supervisor.ledger.entries.get(self.uid)
            if entry is None:
                raise RuntimeError(f"The {self._label} was stopped, so it cannot be restarted.")
            failed = {
                rank: fault
                for rank, fault in sorted(entry.failed.items())
                if rank not in handled and view.index_of(rank) is not None
            }
            handled.update(failed)
            for root_rank, fault in failed.items():
                supervisor.apply(Restarted(self.uid, root_rank))
                if fault.proc_died:
                    self._replace_proc(root_rank)
        if not failed:
            return self.started if not self.started.done() else completed(None)
        ranks = [self.shape.index_of(root_rank) or 0 for root_rank in failed]
        destinations = [self.placement.destination(self.shape, rank) for rank in ranks]
        self.started = self._spawn(destinations)
        return Mapped(self.started, partial(self._check_restarted, ranks))

    def _check_restarted(self, ranks: list[int], _: None) -> None:
        entry = self.runtime.supervisor.ledger.entries.get(self.uid)
        for rank in ranks:
            fault = entry.failed.get(self.shape.rank_at(rank)) if entry is not None else None
            if fault is not None:
                raise self._target.lost(rank, Loss(fault.cause, False))

    def _replace_proc(self, root_rank: int) -> None:
        runtime = self.runtime
        link = runtime.links.replace(self.placement.address(root_rank))
        if link is None:
            return  # Another mesh on this proc has already asked.
        # Calls to the proc's other meshes fail at once, until those are restarted too.
        for uid, entry in runtime.supervisor.ledger.entries.items():
            fault = entry.failed.get(root_rank)
            if fault and entry.kind != "procs" and entry.placement.uid == self.placement.uid:
                link.send(wire.BURY, 0, 0, 0, root_rank, marshal.dumps((uid, fault.cause)))

    def _spawn(self, destinations: Sequence[Destination]) -> Future[None]:
        is_whole = len(destinations) == len(self.shape)
        ranks = range(len(self.shape)) if is_whole else [rank for _, rank, _ in destinations]
        started = _Started(self._target, ranks)
        cast(destinations, wire.SPAWN, self._route, self._payload, started)
        return started  # type: ignore[return-value]  # It decodes to None.

    def _stop(self, reason: str, patience: float, drain: bool) -> Future[None]:
        return self._stop_ranks(self.shape, reason, patience, drain)

    def _stop_ranks(self, view: Shape, reason: str, patience: float, drain: bool) -> Future[None]:
        route = marshal.dumps((self.uid, str(reason), patience))
        # The actor answers within its own limits, unless something holds its proc's GIL.
        limit = 2 * (patience + settings.get("cleanup_timeout"))
        destinations = self.placement.destinations(view)
        return self._ask_all(destinations, wire.STOP, wire.DRAIN if drain else 0, route, limit)


class _Started(Replies[None]):
    """Done when each of `ranks` has run its constructor, whether or not that raised."""

    _quiet = True

    def __init__(self, target: Target, ranks: Sequence[int]) -> None:
        super().__init__(target, len(ranks))
        self._ranks = ranks

    def waiting_for(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._arrived]

    def token_of(self, rank: int) -> int:
        return self.token + self._ranks.index(rank)

    def lose(self, rank: int, loss: Loss) -> None:
        super().lose(rank, Loss(_UNHEALTHY + loss.cause, loss.expected))

    def _decode(self, encoded: Any) -> tuple[int, Any]:
        return completed(None)._final()

    def cancel(self, msg: object = None) -> bool:
        return False


class OwnedProcs(Owned):
    bootstrapped: Future[bool] | None = None
    monitor: Monitor | None = None

    def __init__(self, owner: Instance, mesh: ProcMesh) -> None:
        placement = mesh._placement
        super().__init__(owner, mesh, placement.uid, "procs", placement, f"proc {placement.name}")

    @property
    def is_classic(self) -> bool:
        return self.mesh is not None and bool(self.mesh._classic)

    def forget(self) -> None:
        self.runtime.casts.forget(self.uid)
        super().forget()

    def open_monitor(self) -> Future[Monitor]:
        if self.monitor is not None:
            raise RuntimeError("The user has already registered a monitor for this proc mesh.")
        self.monitor = monitor = Monitor()
        for fault, rank in self._faults().items():
            monitor.crashed(rank, fault.cause)
        self._stopped.future._when_done(lambda: monitor.stopped(self.reason or ""))
        return completed(monitor)

    def check_healthy(self, view: Shape) -> None:
        """Refuse new actors beside a failed one, as a classic mesh does."""
        for fault, rank in self._faults().items():
            if view.index_of(rank) is not None:
                fault.seen = True
                raise SupervisionError(
                    f"{_UNHEALTHY}{fault.cause}\nRestart or stop the failed actors on rank {rank}, "
                    "or spawn new procs."
                )

    def _faults(self) -> dict[Fault, int]:
        with self.runtime.supervisor.lock:
            return {
                fault: rank
                for entry in self.runtime.supervisor.ledger.entries.values()
                if entry.placement.uid == self.uid and entry.kind != "service"
                for rank, fault in entry.failed.items()
            }

    def _stop(self, reason: str, patience: float, drain: bool) -> Future[None]:
        runtime = self.runtime
        residents = [
            owned
            for owned in list(runtime.supervisor.owned.values())
            if owned.kind != "procs" and owned.placement.uid == self.uid
        ]
        if self.placement.fixed is not None:
            stops = [o.stop(reason, patience, drain=o.kind == "service") for o in residents]
            return after_all(stops, reason)
        for owned in residents:
            if owned.give_up(reason):
                self._stopped.future._when_done(owned.forget)
        promise: Promise[None] = Promise()

        def end_processes() -> None:
            ended = runtime.control.request(
                "stop", self.uid, list(self.placement.hosts), str(reason)
            )
            ended._quiet = True
            ended._when_done(partial(promise.set_result, None))

        # The order to exit goes through the agent, and must not overtake our own messages.
        reached = self.placement.destinations(self.shape)
        if not runtime.casts.has_stream(self.placement):
            reached = [each for each in reached if each[0] in runtime.links.open]
        fence = min(_FENCE_PATIENCE, patience) if drain else patience
        self._ask_all(reached, wire.SYNC, 0, b"", fence)._when_done(end_processes)
        return promise.future
