"""A job whose hosts are detached worker processes on this machine.

Threading: as `JobTrait`.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from monarch.job import _processes
from monarch.job._batch import refuse_batch
from monarch.job._launcher import Launcher, failures
from monarch.job._worker_job import WORKER_MODULE, WorkerJob, tail


class ProcessJob(WorkerJob):
    """`meshes` maps each name to a number of hosts, each of them a process with `env` added."""

    def __init__(
        self, meshes: Mapping[str, int] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        super().__init__({"hosts": 1} if meshes is None else meshes)
        self._env = dict(env or {})
        self._folder: str | None = None
        self._workers: dict[int, dict[str, Any]] = {}

    @property
    def pids(self) -> dict[str, list[int]]:
        """The process id of each host's worker."""
        job = self._found if isinstance(self._found, ProcessJob) else self
        pids = iter(worker["process"][0] for _, worker in sorted(job._workers.items()))
        sizes = job._meshes.items() if job._workers else ()
        return {name: [next(pids) for _ in range(size)] for name, size in sizes}

    def add_mesh(self, name: str, num_hosts: int) -> None:
        self._add(name, num_hosts)

    def _settings(self) -> object:
        return self._env

    def _names(self) -> list[str]:
        return [f"{name}[{rank}]" for name, size in self._meshes.items() for rank in range(size)]

    def _create(self, client_script: str | None) -> None:
        refuse_batch(self, client_script)
        # A socket's path has room for about 100 bytes, and some sites set a far longer TMPDIR.
        parent = None if len(os.fsencode(tempfile.gettempdir())) < 64 else "/tmp"
        self._folder = folder = tempfile.mkdtemp(prefix="monarch-job-", dir=parent)
        self._workers = {}
        launcher = Launcher(self.connect_timeout, os.environ | self._env)
        request = {"secret": self.secret, "cwd": os.getcwd(), "logs": folder}

        def start(index: int) -> None:
            launcher.ask(
                [sys.executable, "-m", WORKER_MODULE, "start"],
                {**request, "address": f"ipc://{folder}/{index}"},
                lambda worker: self._workers.update({index: worker}),
            )

        try:
            names = self._names()
            if problems := failures(names, launcher.each(start, len(names))):
                raise RuntimeError(f"Could not start the workers of a ProcessJob.\n{problems}")
        except BaseException:
            self._kill()
            raise

    def _dead(self) -> list[int]:
        return [
            i for i, w in sorted(self._workers.items()) if not _processes.is_alive(w["process"])
        ]

    def _locate(self) -> dict[str, list[str]]:
        if dead := self._dead():
            names = ", ".join(self._names()[index] for index in dead)
            raise RuntimeError(
                f"This ProcessJob has lost connection to {names}: the worker has exited. "
                "Call kill(), then state() to start the job again.\n"
                + tail(self._workers[dead[0]]["log"])
            )
        return self._share_out(worker["address"] for _, worker in sorted(self._workers.items()))

    def _alive(self) -> bool:
        return len(self._dead()) < len(self._workers)

    def _complete(self) -> bool:
        return not self._dead()

    def _kill(self) -> None:
        _processes.end([worker["process"] for worker in self._workers.values()])
        self._workers = {}
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
