"""Start procs: through the hosts' agents, or as ranks inside this process."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from threading import Thread
from typing import Any

from monarch._core import settings
from monarch._core.actors.context import RootInstance, current_instance, current_message
from monarch._core.actors.errors import ActorError
from monarch._core.futures.future import Promise
from monarch._core.meshes.bootstrap import (
    Bootstrap,
    BootstrapCommand,
    PackedBootstrap,
    pack_bootstrap,
    run_bootstrap,
)
from monarch._core.meshes.placement import Placement, new_uid
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.runtime import slot
from monarch._core.shape import Point, Shape
from monarch._core.supervision.owned import OwnedProcs

Commands = BootstrapCommand | Callable[[Point], BootstrapCommand] | None


def start_procs(
    hosts: Sequence[str],
    host_sizes: Mapping[str, int],
    per_host: Mapping[str, int] | None = None,
    bootstrap: Bootstrap | None = None,
    name: str | None = None,
    proc_bind: Sequence[Mapping[str, str]] | None = None,
    command: Commands = None,
    python: str | None = None,
    env: Mapping[str, str] | None = None,
    classic: bool = False,
) -> ProcMesh:
    """Order procs on each of `hosts`, and return their mesh without waiting."""
    runtime = slot.runtime()
    if slot.ending:
        raise RuntimeError("This program's runtime has shut down, so nothing can be spawned.")
    shape = _shape(host_sizes, per_host)
    count = len(shape) // len(hosts)
    if count > (limit := settings.get("max_procs_per_host")):
        raise ValueError(
            f"{count} procs on one host is over the limit of {limit}. Use more hosts, or raise "
            "monarch.configure(max_procs_per_host=...)."
        )
    if proc_bind is not None and len(proc_bind) != count:
        raise ValueError(f"proc_bind length is {len(proc_bind)}, but each host has {count} procs.")
    name = name or "procs"
    placement = Placement(new_uid(name), name, tuple(hosts), count)
    order = {
        "uid": placement.uid,
        "name": name,
        "hosts": list(hosts),
        "per_host": count,
        "labels": list(shape.labels),
        "sizes": list(shape.ndslice.sizes),
        "env": dict(os.environ),
        "extra_env": _checked_env(env or {}),
        "cwd": _directory(),
        "sys_path": [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
        "python": python,
        "commands": _commands(command, shape),
        "proc_bind": proc_bind and [dict(binding) for binding in proc_bind],
        "torch": "torch" in sys.modules and bootstrap is None,
        "settings": settings.snapshot(),
        "payload": pickle.dumps((runtime.client, classic, pack_bootstrap(bootstrap))),
    }
    runtime.control.open()
    procs = _own(placement, shape, classic)
    if runtime.address == runtime.client:
        _share_stdout()
    runtime.control.send(("spawn", order))
    return procs


def local_procs(
    dims: Mapping[str, int], setup: Bootstrap | None = None, classic: bool = False
) -> ProcMesh:
    """Return a mesh whose ranks all live inside this process. `setup` runs once for each."""
    runtime = slot.runtime()
    shape = _shape({}, dims)
    packed = pack_bootstrap(setup)
    placement = Placement(
        new_uid("local"), "local", runtime.address[:1], len(shape), runtime.address
    )
    procs = _own(placement, shape, classic)
    if packed is not None:
        assert procs._owned is not None
        promise: Promise[bool] = Promise("the mesh's setup")
        procs._owned.bootstrapped = promise.future
        # On a thread of its own, because an async setup needs a loop of its own.
        thread = Thread(target=Context().run, args=(_set_up, procs, packed, promise), daemon=True)
        thread.start()
        thread.join()
    return procs


def _set_up(procs: ProcMesh, packed: PackedBootstrap, promise: Promise[bool]) -> None:
    runtime = slot.runtime()
    for rank in range(len(procs)):
        instance = RootInstance(runtime, "local", procs._placement, procs._shape, rank)
        current_message.set((instance, rank, procs._shape.extent))
        try:
            run_bootstrap(packed)
        except BaseException as error:
            message = (
                f"Actor call local.bootstrap failed. A remote actor call has failed on {rank}."
            )
            promise.set_exception(ActorError(error, message))
        finally:
            del runtime.instances[instance._number]
    promise.set_result(True)


def _own(placement: Placement, shape: Shape, classic: bool) -> ProcMesh:
    procs = ProcMesh(placement, shape, classic)
    slot.runtime().supervisor.roots[placement.uid] = procs
    procs._owned = OwnedProcs(current_instance(), procs)
    return procs


def _shape(host_sizes: Mapping[str, int], per_host: Mapping[str, int] | None) -> Shape:
    if per_host is not None and not isinstance(per_host, Mapping):
        raise TypeError(f"per_host maps names to sizes, as in {{'gpus': 8}}; got {per_host!r}.")
    per_host = per_host or {}
    for label, size in per_host.items():
        if label in host_sizes:
            raise ValueError(f"The hosts already have a dimension {label!r}; choose another name.")
        if isinstance(size, int) and size < 1:
            raise ValueError(f"Dimension {label!r} has size {size}, but a mesh needs at least 1.")
    return Shape.of({**host_sizes, **per_host})


def _checked_env(env: Mapping[str, Any]) -> dict[str, str | None]:
    for key, value in env.items():
        if not isinstance(key, str) or not isinstance(value, str | None):
            raise TypeError(f"Environment variables must be strings, but got {key!r}: {value!r}.")
    return dict(env)


def _commands(command: Commands, shape: Shape) -> list[tuple[Any, ...]] | None:
    if command is None:
        return None
    points = (Point(rank, shape.extent) for rank in range(len(shape)))
    commands = [command(point) if callable(command) else command for point in points]
    for each in commands:
        if not isinstance(each, BootstrapCommand):
            raise TypeError(
                f"bootstrap_command must give a command such as default_bootstrap_cmd(), "
                f"not {each!r}."
            )
    return [(os.fspath(c.program), list(c.args), _checked_env(c.env)) for c in commands]


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


def _share_stdout() -> None:
    """Let local procs write to our stdout, or through the printer where that is no file."""
    control = slot.runtime().control
    try:
        direct = "ipykernel" not in type(sys.stdout).__module__ and bool(os.fstat(1))
    except OSError:
        direct = False
    control.send(("stdout",), 1 if direct else None)
