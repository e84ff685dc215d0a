"""This process's one link to its host's agent.

Threading: any thread may send. Handlers run under the reader role and must not block.
"""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Callable
from threading import Lock
from typing import Any

from monarch._core.futures.future import Future, Promise
from monarch._core.runtime.hooks import run_all
from monarch.transport import Connection, Poller


class Control:
    """Sends tuples to the agent, and hands the agent's tuples to handlers by their first item.

    `open_socket` is called on the first send, so a client with no procs starts no agent.
    """

    def __init__(
        self,
        poller: Poller,
        open_socket: Callable[[], socket.socket],
        on_close: Callable[[str], None],
    ) -> None:
        self.connection = Connection(poller, on_close=self._closed, on_control=self._dispatch)
        self.ids = itertools.count(1)
        self._open_socket = open_socket
        self._opening = Lock()
        self._on_close = on_close
        self._handlers: dict[str, tuple[Callable[..., object], bool]] = {}
        self._requests: dict[int, Promise[Any]] = {}
        self.on("done", self._done)

    @property
    def is_open(self) -> bool:
        return self.connection.socket is not None and not self.connection.closed

    def on(self, kind: str, handler: Callable[..., object], *, with_fd: bool = False) -> None:
        """Call `handler(*message[1:])` for each such message, plus `fd=` if `with_fd`."""
        self._handlers[kind] = (handler, with_fd)

    def open(self) -> None:
        with self._opening:
            if self.connection.socket is None and not self.connection.closed:
                self.connection.attach(self._open_socket())

    def send(self, message: tuple[Any, ...], fd: int | None = None) -> None:
        if self.connection.socket is None:
            self.open()
        self.connection.send_control(message, fd)

    def request(self, kind: str, *args: Any, what: str = "") -> Future[Any]:
        """Send `(kind, id, *args)`, and return a future of the agent's answer."""
        promise: Promise[Any] = Promise(what or f"the host agent to answer {kind!r}")
        request = next(self.ids)
        self._requests[request] = promise
        self.send((kind, request, *args))
        if self.connection.closed:
            self._fail_requests()
        return promise.future

    def _dispatch(self, connection: Connection, message: tuple[Any, ...], fd: int | None) -> None:
        handler, with_fd = self._handlers.get(message[0], (None, False))
        if fd is not None and fd >= 0 and not with_fd:
            os.close(fd)
        if handler is not None:
            # A handler's fault must not cost the process its agent.
            extra = {"fd": fd} if with_fd else {}
            run_all((lambda: handler(*message[1:], **extra),))

    def _done(self, request: int, error: str | None, value: Any = None) -> None:
        promise = self._requests.pop(request, None)
        if promise is not None and error is None:
            promise.set_result(value)
        elif promise is not None:
            promise.set_exception(RuntimeError(error))

    def _closed(self, connection: Connection, reason: str) -> None:
        self._on_close(reason)
        self._fail_requests()

    def _fail_requests(self) -> None:
        for request in list(self._requests):
            self._done(request, "The host agent is gone, so this program can reach no proc.")
