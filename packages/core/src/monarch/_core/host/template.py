"""A template: the process that procs are forked from, and that buries them.

It is the subreaper of its procs, so whatever a proc leaves running comes here and is killed.
When the agent goes, even by SIGKILL, the template ends its whole tree.

From the agent: (ticket, address, incarnation, rank) with four descriptors: the control link,
the order, stdout and stderr. To the agent: ("ready", may_fork), ("started", ticket, pid),
("failed", ticket, why) and ("exited", ticket, code).

Threading: one thread, always, because it forks.
"""

from __future__ import annotations

import gc
import marshal
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from . import child, system
from .launch import FIRST_FD

MAX_MESSAGE = 8192
_FDS_PER_PROC = 4
_FIRST_RECHECK_MS, _LAST_RECHECK_MS = 10, 60_000


def channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def run_template() -> None:
    system.close_descriptors_from(FIRST_FD + 1)
    os.set_inheritable(FIRST_FD, False)
    serve(socket.socket(fileno=FIRST_FD), int(sys.argv[2]), with_torch=sys.argv[3] == "torch")


def serve(agent: socket.socket, agent_pid: int, *, with_torch: bool) -> NoReturn:
    """Load what procs need, then fork one for each request."""
    try:
        system.die_with_parent(agent_pid)  # Nobody watches the socket while we import.
        system.set_process_name("monarch-fork")
        system.become_subreaper()
        system.raise_open_files_limit()
        gc.disable()
        child.preload(with_torch)
        # A collection in a proc would write to, and so copy, every page that holds an object.
        gc.freeze()
        gc.enable()
        system.outlive_parent()
        request = _Template(agent).run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        system.end_descendants()
        os._exit(1)
    child.become_proc(*request)


class _Template:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._pid = os.getpid()
        self._tickets: dict[int, int] = {}
        self._recheck_after: int | None = None
        self._signals, self._wakeup = system.signal_pipe(signal.SIGCHLD, signal.SIGTERM)

    def run(self) -> tuple[Any, ...]:
        """Serve the agent. Returns only in a new proc, with what it was asked to be."""
        poll = select.poll()
        poll.register(self._agent, select.POLLIN)
        poll.register(self._signals, select.POLLIN)
        # If an import or a site hook started a thread, a fork is only safe to exec.
        self._report("ready", len(os.listdir("/proc/self/task")) == 1)
        while True:
            events = poll.poll(self._recheck_after)
            if not events:
                self._sweep(2 * (self._recheck_after or 0))
            for fd, _ in events:
                if fd == self._signals:
                    if signal.SIGTERM in os.read(fd, 4096):
                        self._end()
                    self._bury()
                elif request := self._fork():
                    return request

    def _fork(self) -> tuple[Any, ...] | None:
        try:
            data, fds, _, _ = socket.recv_fds(self._agent, MAX_MESSAGE, _FDS_PER_PROC)
        except ConnectionError:
            self._end()
        if not data:
            self._end()
        ticket, *identity = marshal.loads(data)
        try:
            if len(fds) < _FDS_PER_PROC:
                raise OSError("the host ran out of file descriptors; see `ulimit -n`")
            pid = os.fork()
        except OSError as error:
            self._report("failed", ticket, system.explain(error))
        else:
            if pid == 0:
                self._leave()
                return (*identity, *fds)
            self._tickets[pid] = ticket
            self._report("started", ticket, pid)
        for fd in fds:
            os.close(fd)
        return None

    def _leave(self) -> None:
        os.setsid()
        system.die_with_parent(self._pid)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)  # From Python 3.12, asyncio has already done this in a fork.
        os.close(self._wakeup)
        os.close(self._signals)
        self._agent.close()

    def _bury(self) -> None:
        for pid, code in system.reap():
            ticket = self._tickets.pop(pid, None)
            if ticket is not None:
                system.kill(pid, group_only=True)
                self._report("exited", ticket, code)
        self._sweep(_FIRST_RECHECK_MS)

    def _sweep(self, recheck_after: int) -> None:
        """Kill the orphans of dead procs. Those of unknown origin go with the last proc."""
        self._recheck_after = None
        for pid in system.children():
            spared = pid in self._tickets or self._has_living_proc(pid)
            if spared is False or not self._tickets:
                system.kill(pid)
            elif spared is None and recheck_after <= _LAST_RECHECK_MS:
                # In the middle of an exec, a process shows no environment.
                self._recheck_after = recheck_after

    def _has_living_proc(self, orphan: int) -> bool | None:
        """Whether `orphan` is a daemon that a living proc started, if that can be told."""
        try:
            if os.getsid(orphan) in self._tickets:
                return True
        except ProcessLookupError:
            return False
        marker = child.PID_VARIABLE.encode() + b"="
        for entry in system.read(f"/proc/{orphan}/environ").split(b"\0"):
            if entry.startswith(marker) and entry[len(marker) :].isdigit():
                return int(entry[len(marker) :]) in self._tickets
        return None

    def _report(self, *message: object) -> None:
        try:
            self._agent.send(marshal.dumps(message))  # type: ignore[arg-type]
        except ConnectionError:
            self._end()

    def _end(self) -> NoReturn:
        system.end_descendants()
        os._exit(0)
