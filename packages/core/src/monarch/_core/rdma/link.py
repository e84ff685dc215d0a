"""Get sockets to the owners of memory from the host agents, and serve those that arrive.

The agents authenticate these sockets as they do the actors' own, so no port is opened here.

Threading: `connect` blocks a transfer's thread. The handlers run under the reader role.
"""

from __future__ import annotations

import os
import socket
import threading
from functools import partial
from queue import Empty, SimpleQueue

from monarch import transport
from monarch._core.actors.context import context
from monarch._core.runtime import hooks, slot
from monarch._core.runtime.runtime import Runtime
from monarch._core.runtime.wire import ProcAddress

_PREFIX = "rdma_"


class _Broker:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.peers: dict[ProcAddress, transport.Peer] = {}
        self._waiting: dict[int, SimpleQueue[socket.socket | str]] = {}
        runtime.control.on(_PREFIX + "incoming", self._incoming, with_fd=True)
        runtime.control.on(_PREFIX + "connected", self._connected, with_fd=True)
        runtime.control.on(_PREFIX + "refused", self._refused)

    def connect(self, address: ProcAddress, timeout: float) -> socket.socket:
        if address == self.runtime.address:
            near, far = socket.socketpair()
            transport.serve_transfers(far)
            return near
        control = self.runtime.control
        request, answer = next(control.ids), SimpleQueue[socket.socket | str]()
        self._waiting[request] = answer
        control.send(("connect", request, address, _PREFIX))
        if control.connection.closed:
            self._refused(request, "this host's agent is gone.", False)
        try:
            outcome = answer.get(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
        except Empty:
            if self._waiting.pop(request, None) is not None:
                raise TimeoutError from None
            outcome = answer.get()  # it is being handed over this instant
        if isinstance(outcome, str):
            raise transport.TransferError(f"Cannot reach the buffer's owner: {outcome}")
        return outcome

    def _incoming(self, *peer: object, fd: int | None) -> None:
        if fd is not None and fd >= 0:
            transport.serve_transfers(socket.socket(fileno=fd))

    def _connected(self, request: int, *peer: object, fd: int | None) -> None:
        if fd is None or fd < 0:
            self._refused(request, "this process is out of file descriptors.", False)
        elif (answer := self._waiting.pop(request, None)) is not None:
            answer.put(socket.socket(fileno=fd))
        else:
            os.close(fd)

    def _refused(self, request: int, cause: str, expected: bool) -> None:
        if (answer := self._waiting.pop(request, None)) is not None:
            answer.put(cause)


_brokers: dict[Runtime, _Broker] = {}
_starting = threading.Lock()  # so that one broker's handlers never replace another's


def _broker() -> _Broker:
    runtime = slot.runtime()
    if runtime not in _brokers:
        with _starting:
            if runtime not in _brokers:
                _brokers[runtime] = _Broker(runtime)
    return _brokers[runtime]


def serve() -> tuple[ProcAddress, str]:
    """Start answering transfers. Return this process's address and the calling actor's id."""
    return _broker().runtime.address, str(context().actor_instance.actor_id)


def peer(address: ProcAddress) -> transport.Peer:
    broker = _broker()
    if (known := broker.peers.get(address)) is not None:
        return known
    connect = partial(broker.connect, address)
    # Nothing would ever close an idle stream to ourselves, or end the thread that serves it.
    own = address == broker.runtime.address
    new = transport.Peer(connect, max_idle=0) if own else transport.Peer(connect)
    return broker.peers.setdefault(address, new)


def _on_proc_lost(address: ProcAddress, cause: str, expected: bool) -> None:
    broker = _brokers.get(slot.current) if slot.current else None
    if broker is not None and (lost := broker.peers.pop(address, None)):
        lost.close(cause)


hooks.proc_lost.append(_on_proc_lost)
