"""Hide a TLS connection behind a plain socket, whose descriptor can be handed to another process.

Threading: each tunnel has one daemon thread, the only user of its TLS socket. It ends when
either side closes.
"""

from __future__ import annotations

import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ._address import Address
from ._credentials import Tls
from ._handshake import TUNNEL_PREFIX, Refused

_CHUNK = 256 << 10
_LINGER_SECONDS = 30


def wrap(sock: socket.socket, tls: Tls, dialled: Address | None) -> ssl.SSLSocket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if dialled else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    host = dialled.host if dialled else None
    context.check_hostname = tls.check_hostname and dialled is not None
    if dialled is None:
        context.num_tickets = 0
    try:
        context.load_verify_locations(tls.ca)
        context.load_cert_chain(tls.certificate, tls.private_key, password="")  # never prompt
    except OSError as error:
        raise Refused(f"cannot load {tls}: {error}") from None
    return context.wrap_socket(
        sock, server_side=dialled is None, server_hostname=host, do_handshake_on_connect=False
    )


@contextmanager
def explaining(peer: str) -> Iterator[None]:
    try:
        yield
    except (ssl.SSLEOFError, ConnectionResetError, BrokenPipeError):
        raise Refused(f"{peer} hung up during TLS. It may not trust our certificate.") from None
    except ssl.SSLError as error:
        raise Refused(f"TLS with {peer} failed: {error}") from None


def tunnel(secured: ssl.SSLSocket) -> socket.socket:
    """Return a Unix socket that carries `secured`'s plain text."""
    outer, inner = socket.socketpair()
    # The name marks it as a tunnel in whichever process the descriptor ends up.
    outer.bind(TUNNEL_PREFIX + os.urandom(12).hex().encode())
    # Nobody else can set options on the real connection, so make it notice a vanished peer.
    secured.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    secured.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    threading.Thread(target=_serve, args=(secured, inner), name="monarch-tls", daemon=True).start()
    return outer


def _serve(secured: ssl.SSLSocket, plain: socket.socket) -> None:
    with secured, plain, suppress(OSError):  # closing `plain` is how a failure is reported
        secured.setblocking(False)
        plain.setblocking(False)
        if _pump(secured, plain):
            plain.close()
            _linger(secured)


def _pump(secured: ssl.SSLSocket, plain: socket.socket) -> bool:
    """Copy both ways until one side has ended and its bytes are delivered; True if `plain` did."""
    outbound = inbound = memoryview(b"")
    peer_listens = user_listens = True
    while True:
        waits = {secured: 0, plain: 0}
        moved = False

        try:
            if not outbound:
                try:
                    outbound = memoryview(plain.recv(_CHUNK))
                except ConnectionError:
                    return True
                if not outbound:
                    return True
            try:
                outbound = outbound[secured.send(outbound) if peer_listens else len(outbound) :]
            except (ConnectionError, ssl.SSLEOFError):
                peer_listens = False  # still deliver what it sent before it went
            moved = True
        except BlockingIOError:
            waits[plain] |= select.POLLIN
        except ssl.SSLWantWriteError:
            waits[secured] |= select.POLLOUT
        except ssl.SSLWantReadError:
            waits[secured] |= select.POLLIN

        try:
            if not inbound and not (inbound := memoryview(secured.recv(_CHUNK))):
                return False
            try:
                sent = plain.send(inbound, socket.MSG_NOSIGNAL) if user_listens else len(inbound)
                inbound = inbound[sent:]
            except ConnectionError:
                user_listens = False
            moved = True
        except BlockingIOError:
            waits[plain] |= select.POLLOUT
        except ssl.SSLWantWriteError:
            waits[secured] |= select.POLLOUT
        except ssl.SSLWantReadError:
            waits[secured] |= select.POLLIN

        if not moved:
            poll = select.poll()
            for sock, events in waits.items():
                if events:
                    poll.register(sock, events)
            poll.poll()


def _linger(secured: ssl.SSLSocket) -> None:
    """Wait for the peer to close: closing over unread input would discard our unsent output."""
    secured.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + _LINGER_SECONDS
    while (remaining := deadline - time.monotonic()) > 0:
        secured.settimeout(remaining)
        if not secured.recv(_CHUNK):
            return
