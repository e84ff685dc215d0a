"""The life of this host's procs: spawn, restart, stop, and say how each one ended.

Threading: the agent's loop.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch._core.logs.capture import Capture

from . import system
from .forker import Forker, key_of
from .member import Address, Life, Member

if TYPE_CHECKING:
    from monarch.transport import Timer

    from .session import Reply, Session

_REMEMBERED_STOPS = 4096


def ranks_on(order: dict[str, Any], index: int) -> range:
    """Return the root ranks that live on the host at `index` of an order."""
    return range(index * order["per_host"], (index + 1) * order["per_host"])


class Mesh:
    """The part of one proc mesh that is on this host."""

    def __init__(self, session: Session, order: dict[str, Any], owner: Life) -> None:
        agent = session.agent
        self.uid: str = order["uid"]
        self.owner = owner
        self.procs: dict[str, Proc] = {}
        self.living = 0
        self.stop_reason: str | None = None
        self.on_empty: list[Callable[[], object]] = []
        self.streams_stdout = False
        inherits = order.get("env") is not None
        env = {**(order["env"] if inherits else agent.env), **(order.get("extra_env") or {})}
        python = order.get("python")
        self.order: dict[str, Any] = {
            "commands": None,
            "proc_bind": None,
            "cwd": None,
            "sys_path": [],
            **order,
            "env": {name: value for name, value in env.items() if value is not None},
            "python": python,
            "command": agent.command,
            "exec": bool(python) or order["settings"].get("proc_start_method") == "exec",
            "same_python": inherits and not (python or order.get("commands") or agent.command),
            "cores": system.usable_cores(),
        }
        kinds = (True, False) if order.get("torch") else (False,)
        self.keys = [key_of(self.order["env"], with_torch) for with_torch in kinds]
        self._order_fd: int | None = None

    def setting(self, key: str, default: float) -> float:
        return float(self.order["settings"].get(key, default))

    def use_exec(self) -> None:
        self.order["exec"] = True
        self.close()

    def order_fd(self) -> int:
        """Return a file that holds the order, which keeps it out of the template's memory."""
        if self._order_fd is None:
            fd = os.memfd_create("monarch-order")
            try:
                with open(fd, "wb", closefd=False) as file:
                    pickle.dump(self.order, file, 5)
            except OSError:
                os.close(fd)
                raise
            self._order_fd = fd
        return self._order_fd

    def close(self) -> None:
        if self._order_fd is not None:
            os.close(self._order_fd)
            self._order_fd = None


class Proc(Member):
    def __init__(self, session: Session, mesh: Mesh, rank: int, incarnation: int) -> None:
        super().__init__(session, f"{mesh.uid}/{rank}", incarnation)
        self.mesh = mesh
        self.rank = rank
        self.pid: int | None = None
        self.python_pid: int | None = None
        """Set once the runtime is up. It differs from `pid` under a wrapper script."""
        self.captures: dict[int, Capture] = {}
        self._timer: Timer | None = None
        self._killed_because: str | None = None

    def open_descriptors(self, fds: list[int]) -> None:
        """Append what the new process is given. The caller closes those, even on an error."""
        ours, theirs = socket.socketpair()
        fds.append(theirs.detach())
        self.link.attach(ours)
        fds.append(os.dup(self.mesh.order_fd()))
        stdout = None if self.mesh.streams_stdout else self.session.stdout
        fds.append(self.capture(1) if stdout is None else os.dup(stdout))
        fds.append(self.capture(2))

    def capture(self, stream: int) -> int:
        """Start reading a new pipe as this proc's stdout or stderr. Return its writing end."""
        reader, writer = os.pipe()
        source = (self.mesh.uid, self.mesh.order["name"], self.rank, stream)
        self.captures[stream] = Capture(self.session.output, reader, source)
        return writer

    def started(self, pid: int) -> None:
        self.pid = pid
        is_custom = any(self.mesh.order[key] for key in ("commands", "command", "python"))
        if self._killed_because is not None:
            system.kill(pid)
        elif is_custom and self._timer is None and self.python_pid is None:
            patience = self.mesh.setting("host_spawn_ready_timeout", 30)
            self._kill_after(
                patience,
                f"its bootstrap command did not run `python -m monarch.bootstrap_main` within "
                f"{patience:g} s (the setting host_spawn_ready_timeout)",
            )

    def booted(self, pid: int) -> None:
        """This may come before `started`, which takes another route."""
        self.python_pid = pid
        if self._timer is not None and self.mesh.stop_reason is None:
            self._timer.cancel()
            self._timer = None

    def stop(self, reason: str, grace: float) -> None:
        if self.pid is None and self.session.procs.forker.cancel(self):
            self.ended("was never started")
            return
        self.send(("exit", reason))
        self._kill_after(grace, f"it did not exit within {grace:g} s")

    def link_closed(self) -> None:
        if self.death is None and self._timer is None:
            # It is usually exiting, and its own exit code says more than ours would.
            self._kill_after(30, "it closed its connection to the host agent")

    def failed(self, why: str) -> None:
        self.ended(f"could not be started: {why}")

    def ended(self, how: str) -> None:
        self._read_last_messages()
        if self._timer is not None:
            self._timer.cancel()
        for capture in self.captures.values():
            capture.close()
        reason = self.mesh.stop_reason
        if reason is not None:
            how = f"was stopped: {reason}"
        elif self._killed_because is not None:
            how = f"was killed because {self._killed_because}"
        pid = "" if self.pid is None else f" (pid {self.pid})"
        lines = [f"The process{pid} on host {self.session.host_label} {how}."]
        if reason is None and 2 in self.captures and (tail := self.captures[2].last_lines()):
            lines += ["Its last lines of stderr:", *(f"    {line}" for line in tail)]
        self.captures.clear()
        self.death = ("\n".join(lines), reason is not None)
        self.link.close_now("the process ended")
        self.session.procs.bury(self)

    def discard(self) -> None:
        """Forget a proc whose session has ended."""
        self.death = ("", True)
        if self._timer is not None:
            self._timer.cancel()
        for capture in self.captures.values():
            capture.close()
        self.link.close_now("the session ended")

    def _read_last_messages(self) -> None:
        sock = self.link.socket
        if sock is not None and not self.link.closed:
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            for _ in range(64):
                if self.link.closed or not poll.poll(0):
                    break
                self.link.on_ready(select.EPOLLIN)

    def _kill_after(self, delay: float, because: str) -> None:
        def kill() -> None:
            self._killed_because = because
            if self.pid is not None:
                system.kill(self.pid)

        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.session.poller.call_later(delay, kill)


class Procs:
    """The procs of one session on this host, and the requests that concern them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.forker = Forker(session.agent)
        self.meshes: dict[str, Mesh] = {}
        self.stopped: dict[str, str] = {}
        """Why each recently stopped mesh was stopped."""
        session.member_handlers.update(
            spawn=self._order_spawn,
            restart=self._order_restart,
            stop=self._order_stop,
            booted=Proc.booted,
        )
        session.host_handlers.update(spawn=self._spawn, restart=self._restart)
        session.answerers.update(stop=self._stop, release=self._release, census=self._census)

    def living(self) -> list[Proc]:
        meshes = self.meshes.values()
        return [proc for mesh in meshes for proc in mesh.procs.values() if proc.death is None]

    def bury(self, proc: Proc) -> None:
        self.session.broker.member_died(proc)
        mesh = proc.mesh
        mesh.living -= 1
        self._finish_if_empty(mesh)

    def owner_gone(self, gone: Callable[[Life], bool], reason: str) -> None:
        """Stop the meshes of dead owners. Nobody waits for their work, so they get little time."""
        for mesh in [mesh for mesh in self.meshes.values() if gone(mesh.owner)]:
            self._stop_mesh(mesh, reason, mesh.setting("cleanup_timeout", 3))

    def close(self) -> None:
        for proc in self.living():
            proc.discard()
        for mesh in self.meshes.values():
            mesh.close()
        self.meshes.clear()
        self.forker.close()

    def _order_spawn(self, owner: Member, order: dict[str, Any]) -> None:
        session = self.session
        hosts = list(dict.fromkeys(order["hosts"]))
        owner.known_on.update(hosts)
        for index, host in enumerate(order["hosts"]):
            for rank in ranks_on(order, index):
                session.broker.watch(owner, ((host, f"{order['uid']}/{rank}"), 0))
        abroad = {**order, "env": None}
        for host in hosts:
            session.send(host, ("spawn", order if host == session.host else abroad, owner.life))

    def _order_restart(self, member: Member, address: Address) -> None:
        self.session.send(address[0], ("restart", address[1], member.life))

    def _order_stop(
        self, member: Member, request: int, uid: str, hosts: list[str], reason: str
    ) -> None:
        # The procs of a lost host are gone too, so its silence is no error.
        self.session.ask(
            hosts, ("stop", uid, reason), lambda *_: member.send(("done", request, None))
        )

    def _spawn(self, sender: str, order: dict[str, Any], owner: Life) -> None:
        if order["uid"] in self.stopped:
            return
        mesh = self.meshes[order["uid"]] = Mesh(self.session, order, owner)
        procs = [
            self._create(mesh, rank, 0)
            for index, host in enumerate(order["hosts"])
            if host == self.session.host
            for rank in ranks_on(order, index)
        ]
        limit = int(mesh.setting("max_procs_per_host", 1024))
        total = sum(each.living for each in self.meshes.values())
        for proc in procs:
            if total > limit:
                proc.failed(
                    f"the host would have {total} procs, and max_procs_per_host is {limit}; "
                    "stop a mesh, or raise that setting with monarch.configure"
                )
            else:
                self.forker.launch(proc)
        self.session.broker.mesh_known(mesh.uid)

    def _create(self, mesh: Mesh, rank: int, incarnation: int) -> Proc:
        proc = Proc(self.session, mesh, rank, incarnation)
        proc.known_on.add(mesh.owner[0][0])
        mesh.procs[proc.address[1]] = self.session.members[proc.address[1]] = proc
        mesh.living += 1
        return proc

    def _restart(self, sender: str, name: str, asker: Life) -> None:
        old = self.session.members.get(name)
        if isinstance(old, Proc) and old.death is not None and old.mesh.stop_reason is None:
            proc = self._create(old.mesh, old.rank, old.incarnation + 1)
            proc.restarted_by = old.restarted_by | {asker}
            owner = old.mesh.owner
            self.session.send(owner[0][0], ("watch", owner, proc.life))
            self.forker.launch(proc)

    def _stop(self, reply: Reply, uid: str, reason: str) -> None:
        mesh = self.meshes.get(uid)
        if mesh is None:
            self._remember_stop(uid, reason)
            reply(None)
            return
        mesh.on_empty.append(lambda: reply(None))
        grace = mesh.setting("stop_actor_timeout", 10) + mesh.setting("cleanup_timeout", 3)
        self._stop_mesh(mesh, reason, grace)

    def _release(self, reply: Reply, reason: str) -> None:
        """Stop every mesh."""
        waiting = set(self.meshes)

        def finished(uid: str) -> None:
            waiting.discard(uid)
            if not waiting:
                reply(None)

        if not waiting:
            reply(None)
        for uid in list(waiting):
            self._stop(lambda _, uid=uid: finished(uid), uid, reason)  # type: ignore[misc]

    def _stop_mesh(self, mesh: Mesh, reason: str, grace: float) -> None:
        if mesh.stop_reason is None:
            mesh.stop_reason = reason
            for proc in list(mesh.procs.values()):
                if proc.death is None:
                    proc.stop(reason, grace)
        self._finish_if_empty(mesh)

    def _finish_if_empty(self, mesh: Mesh) -> None:
        if mesh.living or mesh.stop_reason is None or self.meshes.pop(mesh.uid, None) is None:
            return
        mesh.close()
        for name in mesh.procs:
            del self.session.members[name]
        mesh.procs.clear()
        self._remember_stop(mesh.uid, mesh.stop_reason)
        self.session.output.flush()
        while mesh.on_empty:
            mesh.on_empty.pop()()

    def _remember_stop(self, uid: str, reason: str) -> None:
        self.stopped.setdefault(uid, reason)
        if len(self.stopped) > _REMEMBERED_STOPS:
            del self.stopped[next(iter(self.stopped))]
        self.session.broker.mesh_known(uid)

    def _census(self, reply: Reply) -> None:
        """Describe each mesh that is not stopping, with its living procs."""
        shared = ("uid", "name", "hosts", "per_host", "labels", "sizes")
        reply(
            [
                {
                    **{key: mesh.order[key] for key in shared},
                    "hostname": socket.gethostname(),
                    "procs": [
                        (proc.rank, proc.incarnation, pid, system.memory_of(pid))
                        for proc in mesh.procs.values()
                        if proc.death is None and (pid := proc.python_pid or proc.pid)
                    ],
                }
                for mesh in self.meshes.values()
                if mesh.stop_reason is None
            ]
        )


def uid_of(address: Address) -> str:
    return address[1].rpartition("/")[0]
