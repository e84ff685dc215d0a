"""What every test suite in the repository shares."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
from hypothesis import HealthCheck, settings

PATIENCE = 120.0
"""Seconds. It only bounds a hang: a passing test never waits it out."""

LEAK_PATIENCE = 60.0
LASTING_THREADS = ("monarch-io", "monarch-callbacks", "monarch-printer")

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def patience():
    return PATIENCE


@pytest.fixture
def run_script(tmp_path):
    """Run a program's text in a fresh interpreter, and return the `CompletedProcess`.

    The program is `tmp_path/script.py` and runs there. `env` adds variables. Unless `check` is
    false, an exit status other than 0 fails the test and shows the output.
    """

    def run(text, *args, env=None, cwd=None, check=True, stdin="", timeout=PATIENCE):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(text), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, str(script), *map(str, args)],
            cwd=cwd or tmp_path,
            env={**os.environ, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if check and done.returncode:
            pytest.fail(f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}")
        return done

    return run


def _is_lasting(process):
    """Whether this is the client's agent, a template, or a helper of multiprocessing's."""
    if process.name() in ("monarch-agent", "monarch-fork", "torch_shm_manager"):
        return True
    return "multiprocessing.resource_tracker" in " ".join(process.cmdline())


def _processes():
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if child.status() != psutil.STATUS_ZOMBIE and not _is_lasting(child):
                found.add(f"process {child.pid}: {' '.join(child.cmdline())[:200]}")
        except psutil.Error:
            continue  # It ended as we looked.
    return found


def _threads():
    """Python threads that run our code or a test's; libraries keep pools of their own."""
    return {
        f"thread {thread.name} ({thread.ident})"
        for thread in threading.enumerate()
        if not thread.name.startswith((*LASTING_THREADS, "pytest_timeout"))
        and type(thread).__module__.partition(".")[0] != "tqdm"
        and not isinstance(thread, threading._DummyThread)
    }


def _descriptors():
    """Open sockets and pipes. Files belong to libraries' logs, and memfds to bounded pools."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            continue
        if target.startswith(("socket:", "pipe:")):
            found.add(f"descriptor {fd}: {target}")
    return found


def _stop_children():
    module = sys.modules.get("monarch._core.runtime.client")
    if module is not None:
        module.stop_children()


# The runtime and libraries each open a few descriptors for good on first use.
LASTING_DESCRIPTORS = 16


@pytest.fixture(scope="module", autouse=True)
def no_leaks():
    """Stop the meshes a module left, then fail it if processes, threads or descriptors remain."""
    running, descriptors = _processes() | _threads(), _descriptors()
    yield
    _stop_children()
    deadline = time.monotonic() + LEAK_PATIENCE
    pause = 0.01
    while True:
        leaks = (_processes() | _threads()) - running
        opened = _descriptors() - descriptors
        if len(opened) > LASTING_DESCRIPTORS:
            leaks |= opened
        if not leaks:
            return
        if time.monotonic() > deadline:
            pytest.fail("This module left behind:\n" + "\n".join(sorted(leaks)), pytrace=False)
        time.sleep(pause)
        if pause > 0.1:
            gc.collect()
        pause = min(pause * 2, 1.0)
