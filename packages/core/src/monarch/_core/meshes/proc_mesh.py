"""A mesh of processes, on which actors are spawned."""

from __future__ import annotations

import logging
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from monarch._core import settings
from monarch._core.actors.casting import cast
from monarch._core.actors.context import current_instance
from monarch._core.actors.payload import NOTHING
from monarch._core.actors.replies import Replies, Target
from monarch._core.futures.future import Future
from monarch._core.futures.waiting import Mapped
from monarch._core.meshes.actor_mesh import ABSENT, name_and_class, spawn_actors
from monarch._core.meshes.bootstrap import Bootstrap
from monarch._core.meshes.placement import Placement
from monarch._core.meshes.spawned import SpawnedMesh
from monarch._core.runtime import hooks, slot, wire
from monarch._core.shape import Shape, Slice
from monarch._core.supervision.monitor import Monitor
from monarch._core.supervision.owned import OwnedProcs

if TYPE_CHECKING:
    from monarch._core.meshes.host_mesh import HostMesh

T = TypeVar("T")


class ProcMesh(SpawnedMesh):
    """Processes with named dimensions. Get one from `HostMesh.spawn_procs` or `this_proc`."""

    __module__ = "monarch.actor"
    _plugin_owner = "ProcMesh"

    def __init__(
        self, placement: Placement, shape: Shape, classic: bool, root: ProcMesh | None = None
    ) -> None:
        self._placement = placement
        self._shape = shape
        self._classic = classic
        self._parent = root
        self._owned: OwnedProcs | None = None
        self._ready: Future[bool] | None = None

    def spawn(
        self, name: str = ABSENT, cls: Callable[..., T] = ABSENT, /, *args: Any, **kwargs: Any
    ) -> T:
        """Construct `cls(*args, **kwargs)` on each proc, and return the mesh without waiting."""
        self._check_running()
        name, cls = name_and_class(name, cls, kwargs)
        if self._classic and (owned := self._root._owned) is not None:
            owned.check_healthy(self._shape)
        return typing.cast(T, spawn_actors(self, name, cls, args, kwargs))

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stop the actors and then the processes. Only the owner of the whole mesh can."""
        owned = self._root._owned
        if owned is None or len(self._shape) != len(owned.shape):
            raise ValueError(
                "ProcMesh is not owned; must be stopped by an owner. Call stop() on the whole "
                "mesh that spawn_procs returned, not on a slice or a received copy."
            )
        hooks.run_all(hooks.before_send, self)
        return owned.stop(reason, settings.get("stop_actor_timeout"))

    def monitor(self) -> Future[Monitor]:
        """Return a future of an async iterator over this mesh's crashes and its stop."""
        owned = self._root._owned
        if owned is None:
            raise ValueError("Only the owner of a proc mesh can monitor it.")
        return owned.open_monitor()

    def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int | str = logging.INFO,
    ) -> Future[None]:
        """Set these procs' log level, and whether the client labels and merges their lines."""
        from monarch._core.logs.options import set_options

        return set_options(self, stream_to_client, aggregate_window_sec, level)

    @property
    def host_mesh(self) -> HostMesh:
        """The host of this mesh's only proc."""
        from monarch._core.meshes.host_mesh import host_named

        if len(self._shape) != 1:
            raise NotImplementedError("host_mesh needs a mesh of one proc; slice this one first.")
        return host_named(self._placement.address(self._shape.rank_at(0))[0])

    @staticmethod
    def from_alloc(alloc: Any, setup: Bootstrap | None = None) -> ProcMesh:
        """Start the procs that an allocator granted, as a classic mesh."""
        if isinstance(alloc, Future):
            alloc._block(None)
            alloc = alloc.get()
        if not hasattr(alloc, "_spawn_procs"):
            raise TypeError(f"from_alloc takes the result of allocator.allocate(), not {alloc!r}.")
        procs: ProcMesh = alloc._spawn_procs(setup)
        procs._classic = procs._root._classic = True
        return procs

    async def __aenter__(self) -> Self:
        self._check_running()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()._block(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh._copy, (self._placement, self._shape, self._classic, self._root._shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcMesh):
            return NotImplemented
        return self._placement.uid == other._placement.uid and self._shape == other._shape

    def __hash__(self) -> int:
        return hash((self._placement.uid, self._shape))

    def __repr__(self) -> str:
        return f"ProcMesh({self._placement.name!r}, {self._shape.sizes})"

    @property
    def _root(self) -> ProcMesh:
        return self if self._parent is None else self._parent

    @staticmethod
    def _copy(placement: Placement, shape: Shape, classic: bool, whole: Shape) -> ProcMesh:
        """Return an unowned view. All views of one mesh in one process share a root."""
        roots = slot.runtime().supervisor.roots
        root = roots.get(placement.uid)
        if root is None:
            root = roots.setdefault(placement.uid, ProcMesh(placement, whole, classic))
        return _Copy(placement, shape, classic, root)

    @staticmethod
    def _reference(placement: Placement, shape: Shape, classic: bool) -> ProcMesh:
        count = len(placement.hosts) * placement.per_host
        whole = shape if len(shape) == count else Shape(["procs"], Slice(0, [count], [1]))
        return ProcMesh._copy(placement, shape, classic, whole)

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._placement, shape, self._classic, self._root)

    def _check_running(self) -> None:
        owned = self._root._owned
        if owned is not None and owned.is_stopping:
            raise RuntimeError(
                f"`ProcMesh` has already been stopped ({owned.reason}). Spawn new procs instead."
            )
        if slot.ending:
            raise RuntimeError("This program's runtime has shut down, so nothing can be spawned.")

    def _initialized(self) -> Future[bool]:
        owned = self._root._owned
        if owned is not None and owned.bootstrapped is not None:
            return owned.bootstrapped
        if self._ready is None:
            placement, shape = self._placement, self._shape
            target = Target(
                placement.uid, placement.name, "bootstrap", placement, shape, self._classic
            )
            replies: Replies[None] = Replies(target, len(shape))
            replies._quiet = True
            payload = (wire.AFTER_BOOTSTRAP, *NOTHING[1:])
            cast(placement.destinations(shape), wire.SYNC, b"", payload, replies)
            self._ready = Mapped(replies, lambda _: True)
        return self._ready


class _Copy(ProcMesh):
    """A proc mesh that arrived in a message. Even in its owner's process it cannot stop it."""

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        return ProcMesh(self._placement, self._shape, self._classic).stop(reason)


def this_proc() -> ProcMesh:
    """Return the caller's own process, as a mesh with no dimensions."""
    return current_instance().proc
