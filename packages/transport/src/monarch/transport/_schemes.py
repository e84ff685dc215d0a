"""The built-in address schemes. Threading: any thread; `connect` blocks."""

from __future__ import annotations

import errno
import os
import re
import socket
import stat
import struct
from typing import Protocol

_BACKLOG = 4096
_HOST_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+|\*)):([0-9]{1,5})")


class Scheme(Protocol):
    """A kind of stream socket, registered by name in the entry-point group `monarch.transports`.

    A *location* is the part of an address after `scheme://`.
    """

    def normalize(self, location: str) -> str:
        """Return the canonical spelling, or raise ValueError saying what is expected."""

    def listen(self, location: str) -> tuple[socket.socket, str]:
        """Return a listening socket and the location at which to reach it."""

    def connect(self, location: str, timeout: float | None) -> socket.socket:
        """Return a connected socket, or raise OSError."""


def split_host(location: str) -> tuple[str, int]:
    match = _HOST_PORT.fullmatch(location)
    if match is None or int(match[3]) > 65535:
        raise ValueError("expected host:port or [IPv6]:port, with a port from 0 to 65535")
    return match[1] or match[2], int(match[3])


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Tcp:
    def normalize(self, location: str) -> str:
        host, port = split_host(location)
        if ":" in host:
            plain, percent, zone = host.partition("%")
            try:
                packed = socket.inet_pton(socket.AF_INET6, plain)
            except OSError:
                raise ValueError(f"{host!r} is not an IPv6 address") from None
            host = socket.inet_ntop(socket.AF_INET6, packed) + percent + zone
        elif host != "*" and not all(0 < len(part) < 64 for part in host.rstrip(".").split(".")):
            raise ValueError(f"{host!r} is not a host name")
        return join_host(host, port)

    def listen(self, location: str) -> tuple[socket.socket, str]:
        host, port = split_host(location)
        everywhere = host in ("*", "::")
        interface = host
        if everywhere:
            interface = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        failure: OSError | None = None
        for family, _, _, _, where in socket.getaddrinfo(interface, port, type=socket.SOCK_STREAM):
            try:
                listener = socket.create_server(
                    where,
                    family=family,
                    backlog=_BACKLOG,
                    dualstack_ipv6=everywhere and family == socket.AF_INET6,
                )
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise  # taking the name's next address would split its clients
                failure = failure or error
                continue
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            name = socket.gethostname() if host == "*" else host
            return listener, join_host(name, listener.getsockname()[1])
        raise failure or OSError(f"{host} has no address")

    def connect(self, location: str, timeout: float | None) -> socket.socket:
        sock = socket.create_connection(split_host(location), timeout)
        try:
            # Redialling a closed local port can, rarely, connect a socket to itself.
            if sock.getsockname() == sock.getpeername():
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except BaseException:
            sock.close()
            raise
        return sock


class Unix:
    """A path, or `@name` in Linux's abstract namespace."""

    def normalize(self, location: str) -> str:
        if location in ("", "@") or "\0" in location:
            raise ValueError("expected a path or @name")
        if len(os.fsencode(location)) > 107:
            raise ValueError("a socket's path can have at most 107 bytes; use a shorter directory")
        return location

    def _path(self, location: str) -> str:
        return "\0" + location[1:] if location.startswith("@") else location

    def listen(self, location: str) -> tuple[socket.socket, str]:
        path = self._path(location)
        listener = socket.socket(socket.AF_UNIX)
        try:
            try:
                listener.bind(path)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not self._is_abandoned(location):
                    raise
                os.unlink(path)
                listener.bind(path)
            listener.listen(_BACKLOG)
        except BaseException:
            listener.close()
            raise
        return listener, location

    def _is_abandoned(self, location: str) -> bool:
        path = self._path(location)
        if path.startswith("\0") or not stat.S_ISSOCK(os.lstat(path).st_mode):
            return False
        try:
            self.connect(location, 1).close()
        except OSError as error:
            return error.errno == errno.ECONNREFUSED
        return False

    def connect(self, location: str, timeout: float | None) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            # With Python's own timeout, a full backlog fails at once instead of waiting.
            sock.settimeout(None)
            limit = divmod(max(round(timeout * 1e6), 1), 10**6) if timeout is not None else (0, 0)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", *limit))
            sock.connect(self._path(location))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 0))
        except BaseException:
            sock.close()
            raise
        return sock


class InProcess(Unix):
    """A number private to one process. The canonical form adds its pid, for its agent to dial."""

    def normalize(self, location: str) -> str:
        if not re.fullmatch(r"[0-9]{1,20}(/[0-9]{1,10})?", location):
            raise ValueError("expected a number")
        return location if "/" in location else f"{location}/{os.getpid()}"

    def _path(self, location: str) -> str:
        return f"\0monarch-inproc-{location}"


TCP = Tcp()
UNIX = Unix()
IN_PROCESS = InProcess()
