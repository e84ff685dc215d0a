"""A mesh of machines, on which procs are spawned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from monarch._core.futures.future import Future, completed
from monarch._core.meshes.bootstrap import Bootstrap
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.meshes.spawned import SpawnedMesh
from monarch._core.meshes.starting import Commands, start_procs
from monarch._core.meshes.tenancy import Tenancy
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
        tenancy: Tenancy | None = None,
        python: str | None = None,
    ) -> None:
        self._hosts = hosts
        self._shape = shape
        self._ready = ready or completed(True)
        self._tenancy = tenancy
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
        if self._tenancy is not None:
            self._tenancy.check_running()
        hosts = [self._hosts[rank] for rank in self._shape.ranks()]
        procs = start_procs(
            hosts, self.sizes, per_host, bootstrap, name, proc_bind, bootstrap_command, self._python
        )
        if self._tenancy is not None:
            self._tenancy.spawned.append(procs._placement.uid)
        return procs

    def stop(self) -> Future[None]:
        """Stop the procs on these hosts, and leave the workers ready for another client."""
        return self._owned("stop").end(shut_down=False)

    def shutdown(self) -> Future[None]:
        """Stop the procs on these hosts, and make the workers exit."""
        return self._owned("shut down").end(shut_down=True)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._leave()

    def __enter__(self) -> Self:
        self._owned("shut down").check_running()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave()._block(None)

    def _leave(self) -> Future[None]:
        tenancy = self._owned("shut down")
        return tenancy.end(shut_down=tenancy.fate is None)

    def _owned(self, action: str) -> Tenancy:
        tenancy = self._tenancy
        is_whole = len(self._shape) == len(self._hosts)
        if tenancy is None or not is_whole or (tenancy.workers and not self._shape.labels):
            raise RuntimeError(
                f"cannot {action} `HostMesh` that is a reference instead of owned. Use the whole "
                "mesh that was attached, not a slice or a received copy."
            )
        return tenancy

    def with_python_executable(self, path: str) -> Self:
        """Return a view whose procs run under another interpreter."""
        return type(self)(self._hosts, self._shape, self._ready, self._tenancy, str(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._hosts, self._shape, None, None, self._python)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, HostMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self._hosts, self._shape, self._python

    def __repr__(self) -> str:
        return f"HostMesh({self._shape.sizes})"

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._hosts, shape, self._ready, self._tenancy, self._python)

    def _initialized(self) -> Future[bool]:
        return self._ready


def host_named(name: str) -> HostMesh:
    """Return a reference to one host, by the name that procs' addresses give it."""
    return HostMesh((name,), Shape.of({}))


def this_host() -> HostMesh:
    """Return the caller's own machine, as a mesh with no dimensions."""
    return HostMesh(slot.runtime().address[:1], Shape.of({}), None, Tenancy())
