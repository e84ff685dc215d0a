"""A job whose every mesh is the machine that the script runs on.

Threading: as `JobTrait`.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from monarch.job import _processes, _store
from monarch.job._batch import batch_environment, script_arguments
from monarch.job._trait import BATCH_STATE, JobState, JobTrait
from monarch.job._worker_job import check_mesh_name


class LocalJob(JobTrait):
    """Each name in `hosts` is `this_host()`. Nothing outlives the script or is reused."""

    _unsaved = (*JobTrait._unsaved, "_process")

    _process: subprocess.Popen[bytes] | None = None
    _script: _processes.Identity | None = None
    _script_state: str | None = None
    _log_dir: str | None = None

    def __init__(self, hosts: str | Iterable[str] = ("hosts",)) -> None:
        self._names = [hosts] if isinstance(hosts, str) else list(hosts)
        for name in self._names:
            check_mesh_name(name)

    @property
    def process(self) -> subprocess.Popen[bytes]:
        """The batch script's process."""
        if self._process is None:
            raise ValueError("This job has no process. Start one with apply(client_script=...).")
        return self._process

    @property
    def log_dir(self) -> str | None:
        """The folder with the batch script's `stdout.log` and `stderr.log`."""
        return self._log_dir

    def can_run(self, spec: JobTrait) -> bool:
        return False

    def _create(self, client_script: str | None) -> None:
        if client_script is None:
            return
        is_python, words = script_arguments(client_script)
        logs = Path(".monarch", "logs", str(self._apply_id)).absolute()
        _store.make_folder(logs)
        self._log_dir = str(logs)
        env = batch_environment(self)
        self._script_state = env[BATCH_STATE]
        with (logs / "stdout.log").open("wb") as out, (logs / "stderr.log").open("wb") as err:
            self._process = subprocess.Popen(
                [sys.executable, *words] if is_python else words,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._script = _processes.identify(self._process.pid)

    def _state(self) -> JobState:
        from monarch.actor import this_host

        return JobState({name: this_host() for name in self._names})

    def _alive(self) -> bool:
        return self._joined or (self._script is not None and _processes.is_alive(self._script))

    def _kill(self) -> None:
        if self._script is not None:
            _processes.end([self._script])
        if self._process is not None:
            self._process.wait()
        if self._script_state is not None:
            Path(self._script_state).unlink(missing_ok=True)
