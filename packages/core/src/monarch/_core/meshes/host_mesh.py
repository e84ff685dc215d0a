"""A mesh of machines, on which procs are spawned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from monarch._core.futures.future import Future, completed
from monarch._core.meshes.bootstrap import Bootstrap
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.meshes.spawned import SpawnedMesh
from monarch._core.meshes.starting import Commands, start_procs
from monarch._core.runtime import slot
from monarch._core.shape import Shape


class HostMesh(SpawnedMesh):
    """Hosts with named dimensions. Get one from `this_host`, `attach_to_workers` or a job."""

    __module__ = "monarch.actor"
    _plugin_owner = "HostMesh"

    def __init__(
        self,
        hosts: tuple[str, ...],
        shape: Shape,
        ready: Future[bool] | None = None,
        owner_state: Any = None,
        python: str | None = None,
    ) -> None:
        self._hosts = hosts
        self._shape = shape
        self._ready = ready or completed(True)
        self._owner_state = owner_state
        self._python = python

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Bootstrap | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: Commands = None,
    ) -> ProcMesh:
        """Start procs on each host, and return their mesh without waiting.

        `per_host` names their dimensions, as in `{"gpus": 8}`. `bootstrap` runs in each proc
        before any actor.
        """
        hosts = [self._hosts[rank] for rank in self._shape.ranks()]
        return start_procs(
            hosts, self.sizes, per_host, bootstrap, name, proc_bind, bootstrap_command, self._python
        )

    def with_python_executable(self, path: str) -> Self:
        """Return a view whose procs run under another interpreter."""
        return type(self)(self._hosts, self._shape, self._ready, self._owner_state, str(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._hosts, self._shape, None, None, self._python)

    def __repr__(self) -> str:
        return f"HostMesh({self._shape.sizes})"

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._hosts, shape, self._ready, self._owner_state, self._python)

    def _initialized(self) -> Future[bool]:
        return self._ready


def host_named(name: str) -> HostMesh:
    return HostMesh((name,), Shape.of({}))


def this_host() -> HostMesh:
    """Return the caller's own machine, as a mesh with no dimensions."""
    return host_named(slot.runtime().address[0])
