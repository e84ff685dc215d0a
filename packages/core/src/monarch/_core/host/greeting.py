"""Say what an authenticated connection between agents is for.

A greeting is JSON, so nothing is unpickled from a peer that names no session it belongs to.

Threading: all of this blocks, so agents run it through `Errands`.
"""

from __future__ import annotations

import hmac
import json
import socket
import struct
from collections import deque
from collections.abc import Callable
from threading import Thread
from typing import Any, TypeVar

from monarch.transport import Address, Credentials, Poller, Refused, dial

T = TypeVar("T")

_LENGTH = struct.Struct("<H")


def write(sock: socket.socket, greeting: dict[str, Any]) -> None:
    data = json.dumps(greeting).encode()
    sock.sendall(_LENGTH.pack(len(data)) + data)


def read(sock: socket.socket) -> dict[str, Any]:
    (length,) = _LENGTH.unpack(_receive(sock, _LENGTH.size))
    try:
        greeting = json.loads(_receive(sock, length))
    except (ValueError, RecursionError):
        greeting = None
    if not isinstance(greeting, dict):
        raise Refused("the peer is not a monarch host agent of this version")
    return greeting


def _receive(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionResetError("the peer hung up")
        data += more
    return data


def call(
    address: Address, credentials: Credentials, greeting: dict[str, Any], timeout: float
) -> socket.socket:
    """Dial an agent and greet it. Data may follow at once; any other greeting is answered."""
    sock = dial(address, credentials, timeout)
    try:
        sock.settimeout(timeout)
        write(sock, greeting)
        if greeting["kind"] != "data" and (error := read(sock).get("error")):
            raise Refused(f"{address} refused: {error}")
    except BaseException:
        sock.close()
        raise
    return sock


def veil(key: bytes, secret: bytes, session: str) -> bytes:
    """Hide a session's key from whoever lacks `secret`. Doing it again reveals the key."""
    pad = hmac.digest(secret, b"session key " + session.encode(), "sha256")
    return bytes(a ^ b for a, b in zip(key, pad, strict=True))


class Errands:
    """Run blocking calls on at most `limit` threads, and give each outcome to the loop."""

    def __init__(self, poller: Poller, limit: int) -> None:
        self._poller = poller
        self._free = limit
        self._queue: deque[tuple[Callable[[], Any], Callable[[Any], object]]] = deque()

    @property
    def is_full(self) -> bool:
        return not self._free

    def run(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        if not self._free:
            self._queue.append((work, then))
            return

        def finish(outcome: T | Exception) -> None:
            self._free += 1
            if self._queue:
                self.run(*self._queue.popleft())
            then(outcome)

        def main() -> None:
            outcome: T | Exception
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            self._poller.call_soon(lambda: finish(outcome))

        self._free -= 1
        try:
            Thread(target=main, daemon=True).start()
        except RuntimeError:
            full = OSError("the host has no room for another thread; see `ulimit -u`")
            self._poller.call_soon(lambda: finish(full))
