"""Tell running code which actor it is, and which message it handles."""

from __future__ import annotations

import itertools
import os
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from monarch._core.runtime import slot
from monarch._core.shape import Extent, Point, Shape

if TYPE_CHECKING:
    from monarch._core.actors.reply_port import ReplyPort
    from monarch._core.futures.future import Future
    from monarch._core.meshes.placement import Placement
    from monarch._core.meshes.proc_mesh import ProcMesh
    from monarch._core.runtime.runtime import Runtime
    from monarch._core.supervision.failure import MeshFailure
    from monarch._core.supervision.owned import Owned

_numbers = itertools.count(1)

current_message: ContextVar[tuple[Instance, int, Extent] | None] = ContextVar(
    "monarch_message", default=None
)
"""The running actor, its rank in the view that was called, and that view's extent."""

os.register_at_fork(after_in_child=lambda: current_message.set(None))


class ProcId(str):
    """A process's host and name, as text."""

    __slots__ = ()


class Uid(str):
    """The name that a mesh was spawned under, plus a suffix that makes it unique."""

    __slots__ = ()

    @property
    def label(self) -> str:
        return self.rpartition("-")[0] or str(self)


@dataclass(frozen=True)
class ActorId:
    proc_id: ProcId
    actor_name: str
    uid: Uid
    rank: int

    def __str__(self) -> str:
        return f"{self.proc_id}/{self.uid}[{self.rank}]"


class Instance:
    """One running actor, or a process's own code outside any actor."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        uid: str,
        placement: Placement,
        shape: Shape,
        rank: int,
        classic: bool,
    ) -> None:
        self.name = name
        self.rank = Point(rank, shape.extent)
        root_rank = shape.rank_at(rank)
        host, proc = runtime.address
        if placement.fixed is not None and placement.uid != proc:
            proc = f"{proc}/{placement.uid}/{root_rank}"
        self.proc_id = ProcId(f"{host}/{proc}")
        self.actor_id = ActorId(self.proc_id, name, Uid(uid), root_rank)
        self._runtime = runtime
        self._placement = placement
        self._shape = shape
        self._classic = classic
        self._number = next(_numbers)
        self._return_to = self._number
        self._children: dict[str, Owned] = {}
        self._borrowed: WeakSet[ReplyPort[Any]] = WeakSet()
        runtime.instances[self._number] = self

    @property
    def proc_mesh(self) -> ProcMesh:
        """The procs on which this actor's mesh was spawned."""
        from monarch._core.meshes.proc_mesh import ProcMesh

        return ProcMesh._reference(self._placement, self._shape, self._classic)

    @property
    def proc(self) -> ProcMesh:
        """This actor's own proc, as a mesh with no dimensions."""
        return self.proc_mesh.slice(**self.rank)

    def stop(self, reason: str | None = None) -> None:
        """Stop this actor once the running message ends. Its owner sees no failure."""
        raise RuntimeError("Only an actor can stop itself. Use shutdown_context() in the client.")

    def abort(self, reason: str | None = None) -> None:
        """Fail this actor, which its owner is told."""
        raise NotImplementedError

    def kill(self, reason: str | None = None) -> None:
        """The same as `abort`."""
        self.abort(reason)

    def _on_wait(self, future: Future[Any], blocking: bool) -> None:
        """Code in this actor starts to wait for `future`."""

    def _on_child_failure(self, failure: MeshFailure) -> None:
        raise NotImplementedError

    def _on_undelivered(self, destination: str, why: str) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.name} {self.rank}>"


class RootInstance(Instance):
    """A process's own code. Failures that reach it go to the fault hook."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        placement: Placement,
        shape: Shape,
        rank: int,
        classic: bool = False,
    ) -> None:
        super().__init__(runtime, name, name, placement, shape, rank, classic)

    def abort(self, reason: str | None = None) -> None:
        self._fail(f"{self.name} called abort(): {reason or 'no reason given'}")

    def _on_child_failure(self, failure: MeshFailure) -> None:
        from monarch._core.supervision.faults import raise_fault

        raise_fault(failure)

    def _on_undelivered(self, destination: str, why: str) -> None:
        self._fail(f"{self.name} sent an undeliverable message to {destination}: {why}")

    def _fail(self, report: str) -> None:
        from monarch._core.supervision.failure import MeshFailure

        self._on_child_failure(MeshFailure(None, self.name, [], report))


class Context:
    """The running actor, and its place in the view that was called."""

    __module__ = "monarch.actor"

    def __init__(self, actor_instance: Instance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        self.message_rank = message_rank

    @staticmethod
    def get() -> Context:
        return context()

    @property
    def point(self) -> Point:
        return self.message_rank

    @property
    def proc_id(self) -> str:
        return str(self.actor_instance.proc_id)

    @property
    def mailbox(self) -> Any:
        return self.actor_instance


def current_instance() -> Instance:
    message = current_message.get()
    return slot.runtime().root if message is None else message[0]


def context() -> Context:
    """Return the running actor and the rank of its message."""
    message = current_message.get()
    if message is None:
        root = slot.runtime().root
        return Context(root, root.rank)
    return Context(message[0], Point(message[1], message[2]))


def current_rank() -> Point:
    """Return this actor's position in the view that was called."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """Return the dimensions of the view that was called."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    return str(current_instance().actor_id)
