"""The part that schedulers share: a secret per job, the wait for its workers, and attaching.

Threading: as `JobTrait`. Workers are probed from a short-lived pool of threads.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import shlex
import sys
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from monarch.job._trait import JobState, JobTrait
from monarch.job._waiting import Wait
from monarch.transport import Address, Credentials, Refused, dial

if TYPE_CHECKING:
    from monarch.actor import HostMesh

WORKER_MODULE = "monarch.job.worker"
_PROBE_TIMEOUT = 10.0
_STOP_TIMEOUT = 30.0


@dataclass(frozen=True)
class Pending:
    """The hosts are not there yet; `reason` is the scheduler's explanation, shown to the user."""

    reason: str


class WorkerJob(JobTrait):
    """A job that runs one Monarch worker on each of its hosts.

    A subclass supplies `_create`, `_locate`, `_alive` and `_kill`. `_create` starts
    `python -m monarch.job.worker serve ADDRESS` on each host, with `self.secret` in the
    variable `MONARCH_SECRET`.
    """

    _unsaved: tuple[str, ...] = (*JobTrait._unsaved, "_attached")

    #: Seconds for the scheduler to grant the hosts; `None` waits as long as the job is queued.
    start_timeout: float | None = None
    #: Seconds, after that, for every worker to answer.
    connect_timeout: float = 300.0

    _secret: str | None = None
    _attached: tuple[HostMesh, ...] = ()

    def __init__(self, meshes: Mapping[str, int] | None = None) -> None:
        if not isinstance(meshes, Mapping | None):
            raise TypeError(
                f"meshes must be a dict such as {{'trainers': 2}}, not {type(meshes).__name__}."
            )
        self._meshes: dict[str, int] = {}
        for name, hosts in (meshes or {}).items():
            self._add(name, hosts)

    @property
    def meshes(self) -> dict[str, int]:
        """How many hosts each mesh has."""
        return dict(self._meshes)

    @property
    def secret(self) -> str:
        """What this start of the job and its workers prove to each other. Keep it out of argv."""
        job = self._found if isinstance(self._found, WorkerJob) else self
        if job._secret is None:
            job._secret = secrets.token_hex(32)
        return job._secret

    @abstractmethod
    def _locate(self) -> Mapping[str, list[str]] | Pending:
        """Return each mesh's worker addresses in rank order. Raise if the job has ended."""

    @abstractmethod
    def _alive(self) -> bool:
        """Whether the applied job still holds, or is queued for, any host."""

    def _settings(self) -> object:
        """Return what, besides the meshes, must be equal for a rerun to reuse this job."""
        return None

    def _complete(self) -> bool:
        """Whether the job has lost none of its hosts."""
        return self._alive()

    def _describe(self) -> str:
        """Return the job's name in messages."""
        return type(self).__name__

    def _diagnose(self) -> str:
        """Return what helps to explain a failed start, such as the end of the workers' log."""
        return ""

    def _credentials(self, mesh: str) -> Credentials:
        return Credentials(secret=self.secret.encode())

    def can_run(self, spec: JobTrait) -> bool:
        return (
            isinstance(spec, WorkerJob)
            and type(spec) is type(self)
            and spec._meshes == self._meshes
            and spec._settings() == self._settings()
            and self.active
            and (self._found if isinstance(self._found, WorkerJob) else self)._complete()
        )

    def apply(self, client_script: str | os.PathLike[str] | None = None) -> None:
        if not self.active:
            if not self._meshes:
                raise ValueError(f"This {type(self).__name__} has no hosts. Add a mesh first.")
            self._secret, self._attached = secrets.token_hex(32), ()
        super().apply(client_script)

    def kill(self) -> None:
        job = self._found if isinstance(self._found, WorkerJob) else self
        if job._attached and not job._joined and job._killable():
            meshes, job._attached = job._attached, ()
            _stop_procs(meshes)
        super().kill()

    def _killable(self) -> bool:
        return True

    def _add(self, name: str, hosts: int) -> None:
        check_mesh_name(name)
        if self.active:
            raise RuntimeError(f"Cannot add mesh {name!r} to a running job. Add it before state().")
        if name in self._meshes:
            raise ValueError(f"This job already has a mesh named {name!r}.")
        if isinstance(hosts, bool) or not isinstance(hosts, int) or hosts < 1:
            raise ValueError(f"Mesh {name!r} needs a whole number of hosts from 1, not {hosts!r}.")
        self._meshes[name] = hosts

    def _share_out(self, addresses: Iterable[str]) -> dict[str, list[str]]:
        """Give `addresses` to the meshes in the order they were added."""
        rest = iter(addresses)
        return {name: [next(rest) for _ in range(size)] for name, size in self._meshes.items()}

    def _state(self) -> JobState:
        from monarch.actor import attach_to_workers
        from monarch.actor.extension import block_on

        try:
            workers = self._wait_for_hosts()
            self._wait_for_workers(workers)
        except RuntimeError as error:
            if detail := self._diagnose().strip():
                error.args = (f"{error}\n{detail}",)
            raise
        meshes = {}
        for name, addresses in workers.items():
            proof = self._credentials(name)
            ca = "trust_all_connections" if proof.trust_all else None
            meshes[name] = attach_to_workers(
                ca=ca, workers=addresses, name=name, secret=proof.secret
            )
        self._attached += tuple(meshes.values())
        for mesh in meshes.values():
            block_on(mesh.initialized)
        return JobState(meshes)

    def _wait_for_hosts(self) -> dict[str, list[str]]:
        wait = Wait(self._describe(), self.start_timeout)
        while isinstance(found := self._locate(), Pending):
            wait.pause(found.reason)
        return dict(found)

    def _wait_for_workers(self, workers: dict[str, list[str]]) -> None:
        wait = Wait(f"the workers of {self._describe()}", self.connect_timeout)
        silent = {
            address: self._credentials(name) for name, hosts in workers.items() for address in hosts
        }
        total = len(silent)
        probe = functools.partial(_probe, timeout=min(_PROBE_TIMEOUT, self.connect_timeout))
        pool = ThreadPoolExecutor(32, "monarch-job-probe")
        try:
            while True:
                answers = zip(silent, pool.map(probe, silent, silent.values()), strict=True)
                problems = {address: problem for address, problem in answers if problem}
                if not problems:
                    return
                self._locate()  # Raises if the job has ended meanwhile.
                silent = {address: silent[address] for address in problems}
                first = next(iter(problems.values()))
                wait.pause(f"{len(silent)} of {total} do not answer yet ({first})")
        finally:
            pool.shutdown(cancel_futures=True)


def _stop_procs(meshes: Iterable[HostMesh]) -> None:
    """Procs that are stopped on purpose run their cleanup, and are not reported as failures."""
    from monarch.actor.extension import block_on

    stopping = []
    for mesh in meshes:
        with contextlib.suppress(RuntimeError):  # The script has shut it down.
            stopping.append(mesh.stop())
    for stopped in stopping:
        with contextlib.suppress(RuntimeError, OSError):  # A host is lost or stuck.
            block_on(stopped, _STOP_TIMEOUT)


def _probe(address: str, credentials: Credentials, timeout: float) -> str | None:
    """Return why the worker at `address` is not ready, if it is not."""
    parsed = Address.parse(address)
    target = Address(parsed.scheme, parsed.bind or parsed.location)
    try:
        dial(target, credentials, timeout).close()
    except Refused as error:
        raise RuntimeError(
            f"What listens at {target} is not this job's worker. If another job holds the port, "
            f"end it or choose another port. {error}"
        ) from error
    except OSError as error:
        return str(error.strerror or error)
    return None


def check_mesh_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A mesh needs a name such as 'trainers', not {name!r}.")


def check_port(port: object, *, lowest: int = 1) -> int:
    if isinstance(port, bool) or not isinstance(port, int) or not lowest <= port < 65536:
        raise ValueError(f"A port is a whole number from {lowest} to 65535, not {port!r}.")
    return port


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def python_command(python_exe: str | None, *arguments: str) -> list[str]:
    """Return a command that runs Python on another host.

    Without `python_exe` it tries this interpreter's path, as on a shared file system, and then
    the host's `PATH`.
    """
    if python_exe is not None and not python_exe.startswith("~/"):
        return [python_exe, *arguments]
    if python_exe is not None:
        script = f'exec "$HOME"/{shlex.quote(python_exe[2:])} "$@"'
    else:
        script = (
            f"for p in {shlex.quote(sys.executable)} python; do "
            'command -v "$p" >/dev/null && exec "$p" "$@"; done; exec python3 "$@"'
        )
    return ["sh", "-c", script, "sh", *arguments]


def tail(path: str, lines: int = 20) -> str:
    """Return the end of a log, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 16384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
