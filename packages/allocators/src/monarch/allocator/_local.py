"""Allocators for this machine.

Threading: any thread; an allocator holds only its arguments.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from monarch.actor import Future, ProcMesh, this_host
from monarch.actor.extension import BootstrapCommand, local_procs
from monarch.allocator._alloc import Alloc, Allocator, AllocSpec, Setup, ready


class LocalAllocator(Allocator):
    """Puts every rank inside the calling process."""

    def allocate(self, spec: AllocSpec) -> Future[Alloc]:
        return ready(Alloc(lambda setup: local_procs(spec.extent, setup)))


class SimAllocator(LocalAllocator):
    """A `LocalAllocator`, under the name that tests of simulated hosts use. It adds no latency."""


class ProcessAllocator(Allocator):
    """Runs `program` with `args` once for each rank, with `env` added to this process's.

    The program must end up in `monarch.bootstrap_main`, as `monarch_bootstrap` and
    `python -m monarch.bootstrap_main` do. `cmd` and `envs` are other names for `program` and `env`.
    """

    def __init__(
        self,
        program: str | os.PathLike[str] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        *,
        cmd: str | os.PathLike[str] | None = None,
        envs: Mapping[str, str] | None = None,
    ) -> None:
        program = program or cmd
        if not program or isinstance(args, str):
            raise TypeError(
                "ProcessAllocator takes a program and a list of its arguments, as in "
                'ProcessAllocator(sys.executable, ["-m", "monarch.bootstrap_main"]).'
            )
        self._command = BootstrapCommand(
            program=os.fspath(program),
            args=[os.fspath(arg) for arg in args or ()],
            env={**(envs or {}), **(env or {})},
        )

    def allocate(self, spec: AllocSpec) -> Future[Alloc]:
        def spawn(setup: Setup) -> ProcMesh:
            return this_host().spawn_procs(spec.extent, setup, bootstrap_command=self._command)

        return ready(Alloc(spawn))
