"""What the scheduler rigs share: scratch space, daemons, and running a user's script.

A rig is a context manager that starts a real scheduler on the hosts of a `Network`, so none of
its daemons can be reached from outside, and all of them end with the test run however it ends.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from rigs.namespaces import Network

PATIENCE = 240
ROOT = Path(__file__).resolve().parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
# Each host takes every core for its own. Torch's threads then spin on each other, and on a busy
# machine seconds of training become minutes.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ONE_THREAD_WORDS = [f"{name}={value}" for name, value in ONE_THREAD.items()]

# Outlives a killed test run just long enough to tidy up after the hosts have gone.
_JANITOR = """
import os, shutil, sys, time
sys.stdin.read()
for _ in range(100):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    for cgroup in sys.argv[2:]:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            try:
                os.rmdir(folder)
            except OSError:
                pass
    if not any(map(os.path.exists, sys.argv[1:])):
        break
    time.sleep(0.1)
"""


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=PATH):
            missing(f"`{program}` is not installed")


def require_module(module, name):
    if importlib.util.find_spec(module) is None:
        missing(f"{name} is not installed")


def missing(reason):
    """Skip, unless `nox -s clusters` has promised that everything is there."""
    if os.environ.get("MONARCH_REQUIRE_CLUSTERS"):
        pytest.fail(reason)
    pytest.skip(f"{reason}; `nox -s clusters` installs it")


def eventually(condition, what, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{explain()}"
        time.sleep(0.1)
    return result


class Rig:
    """Scripts run on `client`, the first host. Subclasses define `start`."""

    hosts = 3
    bridge = True

    def __enter__(self):
        self.check()
        with contextlib.ExitStack() as stack:
            # Not pytest's own folder: sockets need short paths, and munge public parents.
            self.folder = Path(tempfile.mkdtemp(prefix="monarch-rig-", dir="/tmp"))
            self.folder.chmod(0o755)
            janitor = [sys.executable, "-ISc", _JANITOR, self.folder, *self.cgroups()]
            stack.enter_context(
                subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True)
            )
            (self.folder / "home").mkdir()
            self.env = {
                **{k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)},
                "PATH": PATH,
                "HOME": str(self.folder / "home"),
                "TMPDIR": str(self.folder),
                **ONE_THREAD,
            }
            self._daemons = {}
            self.network = self.client = None
            if self.hosts:
                self.network = stack.enter_context(Network(self.hosts, bridge=self.bridge))
                self.client = self.network.hosts[0]
            else:
                stack.callback(self._end_workers)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def check(self):
        """Skip if a program is missing."""

    def cgroups(self):
        """Return the cgroups that the rig will leave behind."""
        return []

    def start(self):
        """Start the daemons and wait until they serve."""

    def held(self):
        """Return what the scheduler still holds for jobs."""
        return []

    def daemon(self, host, name, *argv):
        # nsenter's directory lies outside the host's mounts, where Go programs cannot name it.
        argv = ["env", f"--chdir={self.folder}", *argv]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = host.start(
                argv,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the test run, which then ends them.
            )

    def logs(self):
        return "\n".join(
            f"== {name}\n{(self.folder / f'{name}.log').read_text(errors='replace')[-3000:]}"
            for name in self._daemons
        )

    def wait(self, condition, what):
        def checked():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, f"{name} exited\n{self.logs()}"
            return condition()

        return eventually(checked, what, self.logs)

    def run(self, *argv, **options):
        return self.client.run(argv, env=self.env, **options)

    def works(self, *argv):
        return self.run(*argv, check=False).returncode == 0

    def start_script(self, text, cwd, **env):
        """Start a Python program as a user on the client would."""
        script = Path(cwd, "script.py")
        script.write_text(textwrap.dedent(text))
        argv = [sys.executable, str(script)]
        return subprocess.Popen(
            self.client.command(argv, cwd) if self.client else argv,
            cwd=cwd,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def script(self, text, cwd, check=True, **env):
        """Run a Python program to its end, and return the `CompletedProcess`."""
        with self.start_script(text, cwd, **env) as process:
            try:
                out, err = process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
        assert not (check and process.returncode), f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def workers(self):
        """Return this rig's worker processes, told from any others by their environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = " ".join(process.cmdline())
                worker = "monarch.job.worker" in words or "monarch._core.host" in words
                if worker and process.environ().get("HOME") == self.env["HOME"]:
                    found.append(process)
        return found

    def wait_until_released(self):
        eventually(
            lambda: not self.workers() and not self.held(),
            "the job's release",
            lambda: f"{self.workers()} {self.held()}",
        )

    def _end_workers(self):
        for worker in self.workers():
            with contextlib.suppress(psutil.Error):
                worker.kill()


class ThisMachine(Rig):
    """No scheduler and no namespaces."""

    hosts = 0


# A developer's own cluster must not be what the tests find.
_FOREIGN = ("SLURM", "SBATCH_", "SRUN_", "RAY_", "KUBE", "SSH_", "MONARCH_SECRET", "TORCHX")
