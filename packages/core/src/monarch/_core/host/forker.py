"""The agent's side of its templates: choose one for each proc, and hear how the proc ends.

Threading: the agent's loop.
"""

from __future__ import annotations

import itertools
import marshal
import os
import socket
from collections import deque
from typing import TYPE_CHECKING, Any, TypeAlias

from . import system
from .launch import python_command, start_helper
from .template import MAX_MESSAGE, channel

if TYPE_CHECKING:
    from .agent import Agent
    from .procs import Proc

Key: TypeAlias = tuple[bool, frozenset[tuple[str, str]]]
"""Whether torch is loaded, and the variables that were read before the fork."""

# A proc sets every other variable itself, after the fork.
_READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "COVERAGE_", "COV_")
_READ_BY_TORCH = (
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "TRITON_", "NPY_", "NUMPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_"),
    *("CUDA_", "NCCL_", "HIP_", "ROCM_", "ROCR_"),
)
_WINDOW = 16
"""Requests that a template may have unanswered, so that sending one never blocks."""

_MOST_IDLE = 3


def key_of(env: dict[str, str], with_torch: bool) -> Key:
    prefixes = _READ_AT_START + _READ_BY_TORCH if with_torch else _READ_AT_START
    return with_torch, frozenset(item for item in env.items() if item[0].startswith(prefixes))


class Forker:
    """The templates of one session."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.unfit: set[Key] = set()
        self.templates: dict[Key, Template] = {}
        self.base_key = key_of(agent.env, False)
        if spare := agent.take_spare_template():
            self.templates[self.base_key] = Template(self, self.base_key, *spare)

    def launch(self, proc: Proc) -> None:
        """Start `proc`. It hears `started`, and in any case `ended`, later."""
        key, env = self._choose(proc)
        try:
            template = self.templates.pop(key, None) or self._start(key, env)
        except OSError as error:
            proc.failed(system.explain(error))
            return
        self.templates[key] = template
        template.submit(proc)

    def cancel(self, proc: Proc) -> bool:
        """Withdraw `proc` if it is still waiting for its template."""
        for template in self.templates.values():
            if proc in template.queue:
                template.queue.remove(proc)
                return True
        return False

    def close(self) -> None:
        """Kill the templates, and with them their procs, reporting nothing."""
        for template in list(self.templates.values()):
            template.close()

    def _choose(self, proc: Proc) -> tuple[Key, dict[str, str]]:
        order = proc.mesh.order
        if not (order["exec"] or order["commands"] or order["command"]):
            for key in proc.mesh.keys:
                if key not in self.unfit:
                    return key, order["env"]
            proc.mesh.use_exec()
        return self.base_key, self.agent.env

    def _start(self, key: Key, env: dict[str, str]) -> Template:
        idle = [each for each in self.templates.values() if each.is_idle]
        for template in idle[:-_MOST_IDLE]:
            template.close()
        ours, theirs = channel()
        kind = "torch" if key[0] else "plain"
        command = python_command("template", "run_template", str(os.getpid()), kind)
        try:
            # If it cannot start, its procs are started another way and show the reason.
            pid = start_helper(command, env, [theirs.fileno()], quiet=key != self.base_key)
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
        return Template(self, key, pid, ours)


class Template:
    def __init__(self, forker: Forker, key: Key, pid: int, sock: socket.socket) -> None:
        self.queue: deque[Proc] = deque()
        self._forker = forker
        self._key = key
        self._pid = pid
        self._socket = sock
        self._ready = False
        self._unanswered = 0
        self._procs: dict[int, Proc] = {}
        self._tickets = itertools.count()
        sock.setblocking(False)
        forker.agent.helpers[pid] = self._on_exit
        forker.agent.poller.watch(sock.fileno(), self._read)

    @property
    def is_idle(self) -> bool:
        return not self._procs and not self.queue

    def submit(self, proc: Proc) -> None:
        self.queue.append(proc)
        self._pump()

    def close(self) -> None:
        if self._forker.agent.helpers.pop(self._pid, None):
            system.kill(self._pid)
        self._forker.templates.pop(self._key, None)
        self._forker.agent.poller.unwatch(self._socket.fileno())
        self._socket.close()

    def _pump(self) -> None:
        while self._ready and self.queue and self._unanswered < _WINDOW:
            proc = self.queue.popleft()
            ticket = next(self._tickets)
            request = marshal.dumps((ticket, proc.address, proc.incarnation, proc.rank))
            fds: list[int] = []
            try:
                proc.open_descriptors(fds)
                socket.send_fds(self._socket, [request], fds)
            except OSError as error:
                proc.failed(system.explain(error))
            else:
                self._procs[ticket] = proc
                self._unanswered += 1
            finally:
                for fd in fds:
                    os.close(fd)

    def _read(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                data = self._socket.recv(MAX_MESSAGE)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            if not data:
                self._forker.agent.poller.unwatch(self._socket.fileno())
                return  # Its exit code follows.
            self._handle(marshal.loads(data))
        if self._socket.fileno() >= 0:
            self._pump()

    def _handle(self, message: tuple[Any, ...]) -> None:
        match message:
            case ("ready", may_fork):
                self._ready = True
                if not may_fork:
                    self._give_up_forking()
            case ("started", ticket, pid):
                self._unanswered -= 1
                self._procs[ticket].started(pid)
            case ("failed", ticket, why):
                self._unanswered -= 1
                self._procs.pop(ticket).failed(why)
            case ("exited", ticket, code):
                self._procs.pop(ticket).ended(system.describe_exit(code))

    def _give_up_forking(self) -> None:
        self._forker.unfit.add(self._key)
        waiting, self.queue = self.queue, deque()
        if self._key != self._forker.base_key:
            self.close()
        for proc in waiting:
            self._forker.launch(proc)

    def _on_exit(self, code: int) -> None:
        waiting, self.queue = self.queue, deque()
        self._forker.templates.pop(self._key, None)
        self._read()
        self._forker.agent.poller.unwatch(self._socket.fileno())
        self._socket.close()
        how = system.describe_exit(code)
        for proc in list(self._procs.values()):
            proc.ended(f"ended because its parent, the fork template (pid {self._pid}), {how}")
        for proc in waiting:
            if self._ready or self._key != self._forker.base_key:
                if not self._ready:
                    self._forker.unfit.add(self._key)
                self._forker.launch(proc)
            else:
                proc.failed(f"the fork template {how} while it was importing monarch")
