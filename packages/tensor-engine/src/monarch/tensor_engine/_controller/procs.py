"""Start a tensor engine on a proc mesh, or on local processes made for it.

Threading: any thread. One lock keeps two from starting engines on the same procs.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from monarch import tracing
from monarch.actor import ProcMesh, extension, this_host
from monarch.tensor_engine._controller import engine
from monarch.tensor_engine._controller.mesh import DeviceMesh, connect
from monarch.tensor_engine._controller.state import MeshActivation
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._errors import DeviceException, RemoteException
from monarch.tensor_engine._remote import actors
from monarch.tensor_engine._worker.backend import ProcBackend, is_reading_events

_ATTRIBUTE = "_tensor_engine_mesh"
_lock = threading.Lock()


class SocketType(enum.Enum):
    """Accepted by `local_mesh`. Processes on one host always talk over Unix sockets."""

    TCP = "tcp"
    UNIX = "unix"


class LoggingLocation(enum.Enum):
    """Accepted by `local_mesh`. `TORCH_MONARCH_LOG_FOLDER` sends workers' logs to files."""

    DEFAULT = "default"
    FILE = "file"


def _running() -> list[engine.Engine]:
    return [each for each in list(engine.live) if isinstance(each.backend, ProcBackend)]


def _before_send(mesh: object) -> None:
    if is_reading_events():
        return
    for each in list(engine.live):
        if each.queue and not each.holds and each.backend.computes:
            each.flush_quietly()


def _settle() -> None:
    for each in _running():
        each.flush_quietly()
        with contextlib.suppress(DeviceException):  # the program hears of it at its next fetch
            each.backend.drain()  # type: ignore[attr-defined]


def _at_exit() -> None:
    for each in _running():
        try:
            each.close()
        except RemoteException:
            print("A tensor operation failed, and nothing fetched its result:", file=sys.stderr)
            traceback.print_exc(limit=0)
        except DeviceException:
            continue  # the procs were stopped first, or their loss has been reported


@functools.cache
def _join_runtime() -> None:
    actors.install()
    extension.before_send.append(_before_send)
    extension.at_exit.append(_at_exit)
    tracing.settle_hooks.append(_settle)


def _root_mesh(root: ProcMesh, dedicated: bool = False) -> DeviceMesh:
    with _lock:
        mesh: DeviceMesh | None = vars(root).get(_ATTRIBUTE)
        if mesh is None or mesh._engine.closed:
            _join_runtime()
            mesh = vars(root)[_ATTRIBUTE] = connect(ProcBackend(root, dedicated=dedicated))
        return mesh


def spawn_tensor_engine(proc_mesh: ProcMesh) -> DeviceMesh:
    """Return the device mesh of these procs. All slices of a proc mesh share one engine."""
    if not isinstance(proc_mesh, ProcMesh):
        raise TypeError(f"Expected a DeviceMesh or a ProcMesh, but got {proc_mesh!r}.")
    return _root_mesh(extension.root_of(proc_mesh))._with_shape(extension.shape_of(proc_mesh))


def activate(proc_mesh: ProcMesh) -> MeshActivation:
    """Make factories such as `torch.zeros` use these procs, now or for a `with` block."""
    return spawn_tensor_engine(proc_mesh).activate()


def rank_tensor(proc_mesh: ProcMesh, dim: str | tuple[str, ...]) -> Tensor:
    """Return each proc's coordinate along `dim`, as a distributed tensor."""
    return spawn_tensor_engine(proc_mesh).rank(dim)


def rank_tensors(proc_mesh: ProcMesh) -> dict[str, Tensor]:
    """Return `rank_tensor` for every dimension."""
    return spawn_tensor_engine(proc_mesh).ranks


def python_local_mesh(*, gpus: int | None = None, hosts: int = 1) -> DeviceMesh:
    """Start a ("host", "gpu") mesh on this machine. Its `exit()` stops the processes.

    `gpus` defaults to the number of GPUs here, or to 1 if there are none.
    """
    count = extension.local_gpu_count() if gpus is None else gpus
    procs = this_host().spawn_procs(per_host={"host": hosts, "gpu": count})
    try:
        root = _root_mesh(procs, dedicated=True)
    except BaseException:
        extension.block_on(procs.stop())
        raise
    root._engine.after_close.append(lambda: extension.block_on(procs.stop()))
    return root


@contextlib.contextmanager
def local_mesh(
    *,
    hosts: int = 1,
    gpus_per_host: int | None = None,
    socket_type: SocketType = SocketType.TCP,
    logging_location: LoggingLocation = LoggingLocation.DEFAULT,
    **unused: Any,
) -> Iterator[DeviceMesh]:
    """Run a block with an inactive ("host", "gpu") mesh on this machine."""
    mesh = python_local_mesh(gpus=gpus_per_host, hosts=hosts)
    try:
        yield mesh
    except BaseException:
        # The block's own error says more than whatever it left unfinished.
        with contextlib.suppress(RemoteException, DeviceException):
            mesh.exit()
        raise
    mesh.exit()


@contextlib.contextmanager
def local_meshes(
    *, meshes: int = 1, hosts_per_mesh: int = 1, **options: Any
) -> Iterator[list[DeviceMesh]]:
    """Run a block with several independent local meshes."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(local_mesh(hosts=hosts_per_mesh, **options)) for _ in range(meshes)
        ]
