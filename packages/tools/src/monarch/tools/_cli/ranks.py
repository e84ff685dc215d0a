"""Run one program on each proc of a mesh, as torchrun's agent does.

Each rank is a real interpreter started by its proc, so the script owns its main thread, its
signals and `__main__`.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from monarch.actor import Actor, HostMesh, Port, ProcMesh, current_rank, endpoint, extension
from monarch.spmd import setup_torch_elastic_env


class Failure(NamedTuple):
    rank: int
    code: int  # Negative for a signal.


def _rank_class() -> Any:
    """Made here so that it travels by value, to hosts that lack this package."""

    class Rank(Actor):
        child: subprocess.Popen[bytes] | None = None

        @endpoint
        def devices(self) -> dict[str, int]:
            gpus, cpus = 0, len(os.sched_getaffinity(0))
            with contextlib.suppress(ImportError):
                gpus = importlib.import_module("torch").cuda.device_count()
            return {"gpu": gpus, "cpu": cpus, "auto": gpus or cpus}

        @endpoint(explicit_response_port=True)
        def launch(
            self, port: Port[Any], python: bool, words: list[str], cwd: str, env: dict[str, str]
        ) -> None:
            rank = current_rank().rank
            port.return_undeliverable = False
            try:
                child = self.child = subprocess.Popen(
                    [sys.executable, "-u"] * python + words,
                    cwd=cwd if os.path.isdir(cwd) else None,
                    env=os.environ | env,
                )
            except OSError as error:
                print(f"cannot run {words[0]} on {os.uname().nodename}: {error}", file=sys.stderr)
                port.send((rank, 127 if isinstance(error, FileNotFoundError) else 126))
                return
            threading.Thread(target=lambda: port.send((rank, child.wait())), daemon=True).start()

        @endpoint
        def end(self, number: int) -> None:
            if self.child is not None:
                self.child.send_signal(number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.child.wait(30)  # torchrun's grace, in which scripts save checkpoints.

        def __cleanup__(self, error: Exception | None) -> None:
            if self.child is not None:
                self.child.kill()

    return Rank


def count_devices(hosts: HostMesh, kind: str) -> int:
    """Return how many of `gpu`, `cpu` or `auto` the least equipped host has."""
    procs = hosts.spawn_procs(name="run")
    try:
        found = extension.spawn_service(procs, "run", _rank_class()).devices.call().get()
    finally:
        procs.stop().get()
    if not (count := min(int(devices[kind]) for devices in found.values())):
        raise RuntimeError("-n gpu needs a GPU on every host, and one has none. Give a number.")
    return count


def first_failure(
    procs: ProcMesh, python: bool, words: list[str], env: dict[str, str]
) -> Failure | None:
    """Run `words` on every rank. At the first failure or an interrupt, signal the others."""
    setup_torch_elastic_env(procs)
    ranks = extension.spawn_service(procs, "run", _rank_class())
    number = signal.SIGTERM
    try:
        for reply in ranks.launch.stream(python, words, os.getcwd(), env):
            if (outcome := Failure(*reply.get())).code:
                return outcome  # Its peers may be waiting for it in a collective.
        return None
    except KeyboardInterrupt:
        number = signal.SIGINT
        raise
    finally:
        for ended in list(ranks.end.stream(number)):
            with contextlib.suppress(RuntimeError):  # Its proc or host is what failed.
                ended.get()
