"""Let plugins look into meshes without touching their private members."""

from __future__ import annotations

from typing import Any, TypeVar

from monarch._core.mesh_trait import MeshTrait
from monarch._core.meshes.actor_mesh import ActorMesh, spawn_actors
from monarch._core.meshes.host_mesh import HostMesh
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.runtime import slot
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape

M = TypeVar("M", bound=MeshTrait)


def shape_of(mesh: MeshTrait) -> Shape:
    """Return a mesh's labels and root ranks."""
    return mesh._shape


def view_of(mesh: M, shape: Shape) -> M:
    """Return the view of `mesh` that holds the root ranks in `shape`."""
    return mesh._with_shape(shape)


def is_slice(hosts: HostMesh) -> bool:
    """Return whether a host mesh leaves out some of the hosts that it was cut from."""
    return len(hosts) < len(hosts._hosts)


def root_of(procs: ProcMesh) -> ProcMesh:
    """Return the whole mesh of which `procs` is a view: one object for all its views."""
    return procs._root


def procs_of(actors: ActorMesh[Any]) -> ProcMesh:
    """Return the procs that this view of an actor mesh lives on."""
    if actors._procs is not None:
        return actors._procs._with_shape(actors._shape)
    return ProcMesh._reference(actors._group.placement, actors._shape, actors._group.classic)


def name_of(actors: ActorMesh[Any]) -> str:
    """Return the name that an actor mesh was spawned under."""
    return actors._group.name


def is_spawning(actors: ActorMesh[Any]) -> bool:
    """Return whether the message being pickled for these actors is the one that constructs them."""
    return actors._owned is None and actors._procs is not None


def addresses_of(mesh: ProcMesh | ActorMesh[Any]) -> list[ProcAddress]:
    """Return the host and process name of each rank, in order."""
    placement = mesh._placement if isinstance(mesh, ProcMesh) else mesh._group.placement
    return [placement.address(rank) for rank in mesh._shape.ranks()]


def spawn_service(procs: ProcMesh, name: str, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Spawn actors whose failures fail their calls but reach no supervisor.

    When their procs stop, services finish the messages already sent, after users' actors end.
    """
    procs._check_running()
    return spawn_actors(procs, name, cls, args, kwargs, is_service=True)


def acknowledge(procs: ProcMesh) -> None:
    """Say that the program was told of deaths among `procs`, so it need not be interrupted."""
    uid = procs._placement.uid
    slot.runtime().supervisor.acknowledge(uid, uid, procs._shape)


def local_actors() -> list[tuple[str, int, int, str | None]]:
    """Return the name, rank, queue length and running endpoint of users' actors here."""
    actors = []
    for cell in list(slot.runtime().directory.cells.values()):
        if not cell.order.is_service:
            call = cell.running or next(iter(cell.unanswered.copy()), None)
            method = None if call is None else call.route.method
            actors.append((cell.name, cell.rank.rank, len(cell.inbox), method))
    return actors
