"""An allocator plugin whose scheduler is `nice`: low-priority hosts on this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from monarch.job import WorkerJob


def birth(pid):
    """When a living process started, which tells it from a later one with the same pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


class NiceJob(WorkerJob):
    def __init__(self, meshes, python_exe=sys.executable):
        super().__init__(meshes)
        self.python_exe = python_exe

    def _settings(self):
        return self.python_exe

    def _create(self, client_script):
        if client_script is not None:
            raise RuntimeError("NiceJob cannot run batch-mode scripts.")
        self.folder = Path(tempfile.mkdtemp())
        self.workers = {}  # Attributes are saved with the job, so keep them plain.
        try:
            for index in range(sum(self.meshes.values())):
                self._submit(f"ipc://{self.folder}/{index}")
        except BaseException:
            self._kill()
            raise

    def _submit(self, address):
        with open(self.folder / "workers.log", "ab") as log:
            worker = subprocess.Popen(
                ["nice", self.python_exe, "-m", "monarch.job.worker", "serve", address],
                env={**os.environ, "MONARCH_SECRET": self.secret},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.workers[address] = worker.pid, birth(worker.pid)

    def _running(self):
        return [pid for pid, born in self.workers.values() if born and birth(pid) == born]

    def _locate(self):
        # A scheduler with a queue would return Pending("its reason") until the hosts are granted.
        if not self._complete():
            raise RuntimeError("A worker has exited.")
        return self._share_out(self.workers)

    def _alive(self):
        return bool(self._running())

    def _complete(self):
        return len(self._running()) == len(self.workers)

    def _diagnose(self):
        return (self.folder / "workers.log").read_text(errors="replace")

    def _kill(self):
        for pid in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        shutil.rmtree(self.folder, ignore_errors=True)
