"""A job on machines that are reached with `ssh`.

Each `ssh` only starts a detached worker and returns, so the job survives a dropped connection.

Threading: as `JobTrait`. Hosts are contacted in parallel.
"""

import ipaddress
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from monarch.job._batch import refuse_batch
from monarch.job._launcher import Launcher, failures
from monarch.job._parsing import parse_hosts, split_host
from monarch.job._waiting import say
from monarch.job._worker_job import (
    WORKER_MODULE,
    WorkerJob,
    check_port,
    python_command,
    tcp_address,
)

# ssh keeps the first value that it is given for an option, so the user's come before these.
_DEFAULTS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")


class SSHJob(WorkerJob):
    """One worker on each listed host.

    `hosts` is a host list, which becomes the mesh `hosts`, or a dict of them by mesh name;
    `add_mesh` adds more. `monarch_port=0` lets each host choose a free port.
    """

    connect_timeout = 120.0

    def __init__(
        self,
        python_exe: str | None = None,
        ssh_args: str | Sequence[str] = (),
        monarch_port: int = 22222,
        transport: str = "tcp",
        *,
        hosts: str | Iterable[str] | Mapping[str, str | Iterable[str]] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(python_exe, str | None):
            raise TypeError("The first argument is python_exe. Pass a host list as hosts=[...].")
        if transport != "tcp":
            raise ValueError(f"Unsupported transport {transport!r}: SSHJob uses 'tcp'.")
        self._python_exe = python_exe
        self._ssh_args = shlex.split(ssh_args) if isinstance(ssh_args, str) else list(ssh_args)
        self._port = check_port(monarch_port, lowest=0)
        self._hosts: list[str] = []
        self._workers: dict[int, dict[str, Any]] = {}
        if hosts is not None:
            for name, listed in hosts.items() if isinstance(hosts, Mapping) else [("hosts", hosts)]:
                self.add_mesh(name, listed)

    def add_mesh(self, name: str, hosts: str | Iterable[str]) -> None:
        """Add a mesh of `hosts`, each `[user@]host[:ssh port]`; see `parse_hosts`."""
        listed = parse_hosts(hosts)
        if not listed:
            raise ValueError(f"The host list of mesh {name!r} is empty.")
        seen = set(self._hosts)
        for host in listed:
            if host in seen and self._port:
                raise ValueError(
                    f"{host} is listed twice, but only one worker can have port {self._port}. "
                    "Remove it, or pass monarch_port=0."
                )
            seen.add(host)
        self._add(name, len(listed))
        self._hosts += listed

    def _settings(self) -> object:
        return list(self._meshes), self._hosts, self._python_exe, self._ssh_args, self._port

    def _ssh(self, index: int, *flags: str) -> list[str]:
        user, host, port = split_host(self._hosts[index])
        own = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        return ["ssh", *flags, *own, *self._ssh_args, *_DEFAULTS, "--", host]

    def _command(self, index: int, request: str) -> list[str]:
        remote = python_command(self._python_exe, "-m", WORKER_MODULE, request)
        return [*self._ssh(index), shlex.join(remote)]

    def _real_name(self, index: int) -> str:
        """Return what ssh itself dials, for the host may be an alias in ~/.ssh/config."""
        config = subprocess.run(self._ssh(index, "-G"), capture_output=True, text=True, input="")
        for line in config.stdout.splitlines():
            if line.startswith("hostname "):
                return line.removeprefix("hostname ")
        return split_host(self._hosts[index])[1]

    def _create(self, client_script: str | None) -> None:
        refuse_batch(self, client_script)
        if shutil.which("ssh") is None:
            raise RuntimeError("SSHJob needs the `ssh` command. Install an OpenSSH client.")
        self._workers = {}
        launcher = Launcher(self.connect_timeout)
        request = {"secret": self.secret, "cwd": os.getcwd(), "logs": None}

        def start(index: int) -> None:
            name = self._real_name(index)

            def record(worker: dict[str, Any]) -> None:
                port = int(worker["address"].rpartition(":")[2])
                self._workers[index] = {**worker, "address": tcp_address(name, port)}

            address = tcp_address(name, self._port) if _is_loopback(name) else str(self._port)
            launcher.ask(self._command(index, "start"), {**request, "address": address}, record)

        try:
            if problems := failures(self._hosts, launcher.each(start, len(self._hosts))):
                raise RuntimeError(
                    f"Could not start a worker on every host.\n{problems}\n"
                    "Each host needs a login without a prompt, a Python with "
                    "monarch-mesh[allocators] (see python_exe), and monarch_port free."
                )
        except BaseException:
            if problems := self._stop():
                say(f"could not release every host after the failed start:\n{problems}")
            raise

    def _ask_all(self, request: str) -> dict[int, dict[str, Any] | Exception]:
        launcher = Launcher(self.connect_timeout)
        ranks = sorted(self._workers)
        answers = launcher.each(
            lambda i: launcher.ask(self._command(ranks[i], request), self._workers[ranks[i]]),
            len(ranks),
        )
        return dict(zip(ranks, answers, strict=True))

    def _locate(self) -> dict[str, list[str]]:
        if not self._starting:
            answers = self._ask_all("status")
            ended = RuntimeError("the worker has exited")
            lost = [ended if answer == {"alive": False} else answer for answer in answers.values()]
            if problems := failures([self._hosts[index] for index in answers], lost):
                raise RuntimeError(f"This SSHJob has lost connection to some hosts.\n{problems}")
        return self._share_out(worker["address"] for _, worker in sorted(self._workers.items()))

    def _alive(self) -> bool:
        # A host that ssh cannot reach may still run its worker.
        return any(answer != {"alive": False} for answer in self._ask_all("status").values())

    def _complete(self) -> bool:
        return all(answer == {"alive": True} for answer in self._ask_all("status").values())

    def _stop(self) -> str:
        answers = self._ask_all("stop")
        return failures([self._hosts[index] for index in answers], list(answers.values()))

    def _kill(self) -> None:
        if problems := self._stop():
            raise RuntimeError(
                f"Could not end the worker on every host; the others were ended.\n{problems}\n"
                "Call kill() again once these can be reached."
            )
        self._workers = {}


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
