"""Start an agent for this process's host.

Threading: any thread may start one. The agent watches the process, not the thread.
"""

from __future__ import annotations

import os
import select
import socket
import sys
import time
from collections.abc import Mapping, Sequence

FIRST_FD = 3
"""Where a helper process finds the first descriptor that it was given."""

_BOOT = (
    "import sys; sys.path[:] = sys.argv[1].split('\\n') if sys.argv[1] else "
    "[entry for entry in sys.path if entry]; "
    "from monarch._core.host.{0} import {1}; {1}()"
)


def python_command(module: str, function: str, *args: str, python: str | None = None) -> list[str]:
    """Return a command that calls a function of this package.

    Our own interpreter gets our import path, which may be the only way to find the package.
    """
    path = [] if python else [os.path.abspath(entry) for entry in _import_path()]
    return [python or sys.executable, "-c", _BOOT.format(module, function), "\n".join(path), *args]


def _import_path() -> list[str]:
    # The standard library goes first, so that a user's `signal.py` cannot break an agent.
    library = os.path.dirname(os.__file__)
    entries = [entry for entry in sys.path if isinstance(entry, str) and "\n" not in entry]
    return [library, *(entry for entry in entries if entry != library)]


def start_helper(
    command: Sequence[str], env: Mapping[str, str], fds: Sequence[int], *, quiet: bool = False
) -> int:
    """Run `command` with `fds` from `FIRST_FD` on, beyond the reach of the terminal's Ctrl-C."""
    # Two passes, because one of `fds` may already sit where another must go.
    spare = max(FIRST_FD + len(fds), *fds) + 1
    actions: list[tuple[int | str, ...]] = []
    actions += [(os.POSIX_SPAWN_DUP2, fd, spare + i) for i, fd in enumerate(fds)]
    for i in range(len(fds)):
        actions += [(os.POSIX_SPAWN_DUP2, spare + i, FIRST_FD + i)]
        actions += [(os.POSIX_SPAWN_CLOSE, spare + i)]
    for fd in (0, 1, 2):
        if fd == 0 or quiet or fd in fds or not _is_inherited(fd):
            actions.append((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0))
    return os.posix_spawn(
        command[0], list(command), env, file_actions=actions, setsid=True, setsigmask=()
    )


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def door_prefix() -> str:
    """Return how the names of the sockets start through which this user's clients are found."""
    return f"monarch-controller-1-{os.geteuid()}-"


def is_same_user(sock: socket.socket) -> bool:
    peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(peer[4:8], sys.byteorder) == os.geteuid()


class LocalAgent:
    """An agent that ends all it started, and exits, when `socket` closes or this process dies."""

    def __init__(self, sock: socket.socket, pid: int) -> None:
        self.socket = sock
        self.pid = pid
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the agent's exit code, or None if it still runs after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if deadline is None else os.WNOHANG)
            except ChildProcessError:
                pid, status = self.pid, 0  # The program reaps its children itself.
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif deadline is not None and time.monotonic() >= deadline:
                break
            else:
                select.select([], [], [], 0.001)
        return self.returncode


def start_local_agent(host_name: str, listener: socket.socket | None = None) -> LocalAgent:
    """Start the agent of the host `host_name`, with this process as its client.

    Given a `listener`, the agent instead serves the clients that attach through it.
    """
    ours, theirs = socket.socketpair()
    role = "client" if listener is None else "worker"
    fds = [theirs.fileno()] if listener is None else [theirs.fileno(), listener.fileno()]
    command = python_command("boot", "run_agent", role, host_name, str(os.getpid()))
    try:
        return LocalAgent(ours, start_helper(command, os.environ, fds))
    except OSError as error:
        ours.close()
        raise OSError(
            error.errno,
            f"Could not start the host agent with {sys.executable}: {error.strerror}. "
            "Check the limits on processes (`ulimit -u`) and open files (`ulimit -n`).",
        ) from None
    finally:
        theirs.close()
