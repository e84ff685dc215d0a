"""Wire together the parts that every process has, and route each frame to one of them.

Threading: frames from sockets are dispatched under the reader role, and frames
that a process sends to itself on the sender's thread. No handler blocks or unpickles.
"""

from __future__ import annotations

import itertools
import marshal
import os
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep

from monarch import transport
from monarch._core import settings
from monarch._core.actors.asking import answer
from monarch._core.actors.context import Instance, RootInstance
from monarch._core.actors.directory import Directory
from monarch._core.actors.ports import PortTable
from monarch._core.casts.inbound import Receiver
from monarch._core.casts.sender import Sender
from monarch._core.futures.future import Promise
from monarch._core.runtime import slot, wire
from monarch._core.runtime.control import Control
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.links import Links
from monarch._core.runtime.wire import ProcAddress
from monarch._core.supervision.deadlock import on_probe
from monarch._core.supervision.supervisor import Supervisor
from monarch.transport import REPLY, Buffers, Frame, Poller

Handler = Callable[[Link, Frame, Buffers], None]


class Runtime:
    """One process's links, actors, ports and supervisor."""

    root: RootInstance

    def __init__(
        self,
        address: ProcAddress,
        client: ProcAddress,
        open_control: Callable[[], socket.socket],
        on_agent_lost: Callable[[str], None],
    ) -> None:
        self.address = address
        self.client = client
        self.tokens = itertools.count(1)
        self.bootstrapped: Promise[bytes | None] = Promise("the proc's bootstrap")
        """Settled once actors may start: with None, or with the bootstrap's packed error."""
        self.instances: dict[int, Instance] = {}
        self.poller = Poller()
        self.control = Control(self.poller, open_control, on_agent_lost)
        self.supervisor = Supervisor(self)
        self.directory = Directory(self)
        self.ports = PortTable()
        self.links = Links(
            address,
            self.poller,
            self.control,
            self.supervisor.lock,
            self.dispatch,
            self._on_death,
            self.undelivered,
        )
        self.casts = Sender(self)
        self.receiver = Receiver(self)
        self.handlers: dict[int, Handler] = {
            wire.CALL: self.directory.call,
            wire.SPAWN: self.directory.spawn,
            wire.STOP: self.directory.stop,
            wire.BURY: self.directory.bury,
            wire.CANCEL: self.directory.cancel,
            wire.PORT: self.ports.deliver,
            wire.FAILED: self.supervisor.on_failed,
            wire.PROBE: self._probe,
            wire.ASK: answer,
            wire.SYNC: self._sync,
            wire.FORWARDED_REPLY: self._forwarded_reply,
            wire.BOUNCE: self._bounce,
            **dict.fromkeys((wire.MARK, wire.FENCE, wire.LIFT), self.receiver.on_frame),
        }
        transport.keep_cuda_tensors_when(partial(settings.get, "keep_cuda_tensors_on_device"))

    def undelivered(self, sender: int, destination: str, why: str) -> None:
        """Tell the actor numbered `sender` that a one-way message of its own found nobody."""
        instance = self.instances.get(sender)
        if instance is not None and not slot.ending:
            instance._on_undelivered(destination, why)

    def flush(self, timeout: float) -> None:
        """Wait until what was sent has left this process, for at most `timeout` seconds."""
        deadline = monotonic() + timeout
        self.poller.kick()
        connections = [self.control.connection, *(link.connection for link in self.links.every())]
        while monotonic() < deadline and not all(c is None or c.flushed for c in connections):
            sleep(0.002)

    def dispatch(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        self.handlers[frame[0]](link, frame, buffers)

    def _on_death(self, address: ProcAddress, loss: Loss) -> None:
        self.casts.on_death(address, loss)
        self.supervisor.on_death(address, loss)
        self.directory.stop_orphans(address)

    def _probe(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        on_probe(self.directory.cells, self.receiver.link_of_call(link, frame[2]), frame, buffers)

    def _sync(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        token = frame[2]
        if not frame[1] & wire.AFTER_BOOTSTRAP:
            link.send(REPLY, 0, token)
            return
        bootstrapped = self.bootstrapped.future

        def reply() -> None:
            error = bootstrapped.get()
            link.send(REPLY, wire.RAISED if error else 0, token, 0, 0, b"", error or b"")

        bootstrapped._when_done(reply)

    def _forwarded_reply(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        reply = (REPLY, *frame[1:])
        if not self.casts.on_direct_reply(reply, buffers):
            for called in self.links.every():
                if frame[2] in called.pending:
                    called.on_frame(None, reply, buffers)

    def _bounce(self, link: Link, frame: Frame, buffers: Buffers) -> None:
        self.undelivered(frame[2], *marshal.loads(frame[5]))


def _leave_to_parent() -> None:
    """In a forked child, drop the parent's sockets. The child may start a program of its own."""
    runtime, slot.current = slot.current, None
    if runtime is not None:
        runtime.poller.close()


os.register_at_fork(after_in_child=_leave_to_parent)
