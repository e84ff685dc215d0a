"""Find this user's controllers on this machine, and look inside them from another process.

Threading: any thread. Each request has a connection and a loop of its own, and starts no
runtime in the process that asks.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .launch import door_prefix, is_same_user


class ProcInfo(NamedTuple):
    """A living proc, as its host's agent sees it."""

    address: tuple[str, str]
    hostname: str
    pid: int
    mesh: str
    uid: str
    rank: int
    coords: dict[str, int]
    incarnation: int
    memory: int
    """Bytes, with each shared page divided among those who share it."""


CENSUS = ("everywhere", ("census",))


def meshes_in(gathered: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return, from the answer to `CENSUS`, each host with each mesh that it holds part of."""
    ((answers, _),) = gathered[0].values()
    return [(host, mesh) for host, meshes in answers.items() for mesh in meshes]


def procs_in(gathered: Any) -> list[ProcInfo]:
    procs = [
        ProcInfo(
            (host, f"{mesh['uid']}/{rank}"),
            mesh["hostname"],
            pid,
            mesh["name"] or "procs",
            mesh["uid"],
            rank,
            _coordinates(rank, mesh["labels"], mesh["sizes"]),
            incarnation,
            memory,
        )
        for host, mesh in meshes_in(gathered)
        for rank, incarnation, pid, memory in mesh["procs"]
    ]
    return sorted(procs, key=lambda proc: (proc.mesh, proc.uid, proc.rank))


def _coordinates(rank: int, labels: Iterable[str], sizes: Iterable[int]) -> dict[str, int]:
    indices = []
    for size in reversed(list(sizes)):
        rank, index = divmod(rank, size)
        indices.append(index)
    return dict(zip(labels, reversed(indices), strict=True))


class Controller(NamedTuple):
    """A running program that has started the runtime."""

    pid: int
    argv: list[str]
    cwd: str
    started: float
    """Seconds since the epoch."""
    door: str

    def procs(self, timeout: float | None = 10) -> list[ProcInfo]:
        """List its procs on every host. Agents answer, so a stuck controller does not matter."""
        return procs_in(self._visit(lambda me: ("ask", 0, None, CENSUS), timeout)[3])

    def run(self, function: Callable[..., Any], /, *args: Any, timeout: float | None = None) -> Any:
        """Return, or raise, what `function(*args)` does on a new thread of the controller."""
        from monarch.transport import loads

        work = pack((function, args))
        _, failed, (body, buffers) = self._visit(
            lambda me: ("tell", (me[0], "client"), ("run", me, work)), timeout
        )
        outcome = loads(body, [memoryview(buffer) for buffer in buffers])
        if failed:
            raise outcome
        return outcome

    def _visit(self, request: Callable[[Any], object], timeout: float | None) -> Any:
        """Send what `request` makes of our address as a guest, and return the answer."""
        from monarch.transport import Connection, Poller

        answers: list[Any] = []

        def on_control(link: Connection, message: Any, fd: int | None) -> None:
            if message[0] == "welcome":
                link.send_control(request(message[1]))
            else:
                answers.append(message)
                poller.stop()

        sock = self._knock()
        poller = Poller()
        try:
            link = Connection(poller, on_close=lambda *_: poller.stop(), on_control=on_control)
            link.attach(sock)
            if timeout is not None:
                poller.call_later(timeout, poller.stop)
            poller.run()
            has_ended = link.closed
        finally:
            poller.close()
        if answers:
            return answers[0]
        if not has_ended:
            raise TimeoutError(f"The controller (pid {self.pid}) gave no answer in {timeout:g} s.")
        raise ConnectionError(f"The controller (pid {self.pid}) has ended.")

    def _knock(self) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect("\0" + self.door)
            # Anyone may take a name, and we are about to unpickle what it sends.
            if not is_same_user(sock):
                raise PermissionError(f"The socket @{self.door} belongs to another user.")
        except OSError as error:
            sock.close()
            if isinstance(error, ConnectionRefusedError):
                raise ConnectionError(f"The controller (pid {self.pid}) has ended.") from None
            raise
        return sock


def pack(value: object) -> tuple[bytes, list[bytearray]]:
    """Return `value` as plain data, which agents can carry without importing anything."""
    from monarch.transport import dumps

    body, buffers = dumps(value)
    return body, list(map(bytearray, buffers or ()))


def live_controllers() -> list[Controller]:
    """Return this user's controllers on this machine, oldest first."""
    marker = "@" + door_prefix()
    with open("/proc/net/unix", errors="replace") as table:
        names = {line.split()[-1] for line in table if marker in line}
    found = []
    for name in names:
        pid = name.removeprefix(marker).partition("-")[0]
        if pid.isdecimal():
            try:
                found.append(_describe(int(pid), name[1:]))
            except OSError:
                continue  # It has just ended.
    return sorted(found, key=lambda controller: (controller.started, controller.pid))


def _describe(pid: int, door: str) -> Controller:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        argv = os.fsdecode(file.read()).removesuffix("\0").split("\0")
    with open(f"/proc/{pid}/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return Controller(pid, argv, os.readlink(f"/proc/{pid}/cwd"), time.time() - age, door)
