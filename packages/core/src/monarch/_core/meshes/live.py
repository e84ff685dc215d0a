"""List the procs of this program, and serve the guests that ask it to run a function.

Threading: any thread. A guest's function gets a thread of its own.
"""

from __future__ import annotations

from threading import Thread
from typing import Any

from monarch import transport
from monarch._core.futures.future import Future, completed
from monarch._core.futures.waiting import Mapped
from monarch._core.host.controllers import CENSUS, ProcInfo, meshes_in, pack, procs_in
from monarch._core.host.requests import ask_hosts
from monarch._core.meshes.placement import Placement
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.runtime import slot
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape


def live_procs() -> Future[list[ProcInfo]]:
    """Return a future of every living proc of this program, nested meshes included."""
    return Mapped(ask_hosts(None, *CENSUS), procs_in) if _has_agent() else completed([])


def live_proc_meshes() -> Future[list[ProcMesh]]:
    """Return a future of a reference to every proc mesh that has a living proc."""
    return Mapped(ask_hosts(None, *CENSUS), _references) if _has_agent() else completed([])


def _has_agent() -> bool:
    return slot.current is not None and slot.current.control.is_open


def _references(gathered: Any) -> list[ProcMesh]:
    meshes = {mesh["uid"]: mesh for _, mesh in meshes_in(gathered) if mesh["procs"]}
    return [
        ProcMesh._reference(
            Placement(uid, mesh["name"], tuple(mesh["hosts"]), mesh["per_host"]),
            Shape.of(dict(zip(mesh["labels"], mesh["sizes"], strict=True))),
            False,
        )
        for uid, mesh in sorted(meshes.items())
    ]


def run_for_guest(guest: ProcAddress, work: tuple[bytes, list[bytearray]]) -> None:
    control = slot.runtime().control

    def run() -> None:
        try:
            function, args = transport.loads(work[0], [memoryview(part) for part in work[1]])
            failed, outcome = False, pack(function(*args))
        except BaseException as error:
            try:
                failed, outcome = True, pack(error)
            except Exception:
                failed, outcome = True, pack(RuntimeError(f"{type(error).__name__}: {error}"))
        control.send(("tell", guest, ("ran", failed, outcome)))

    Thread(target=run, name="monarch-guest", daemon=True).start()
