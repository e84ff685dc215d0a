"""Make two peers prove themselves before either unpickles anything.

    dialler  -> hello (version, TLS or not, nonce)
    listener -> hello                 Unix sockets check the user and end here; TLS starts here
    dialler  -> HMAC of both hellos   first, so that a stranger gets nothing to guess against
    listener -> verdict, HMAC

Threading: both ends block, so call them on short-lived threads.
"""

from __future__ import annotations

import hmac
import os
import socket
import struct
import time
from contextlib import suppress

from ._address import Address, connect
from ._credentials import Credentials, Tls, default_secret

VERSION = 1
TUNNEL_PREFIX = b"\0monarch-tls-"

_MAGIC = b"MONARCH"
_HELLO = struct.Struct("<7sB?32s")
_PROOF_BYTES = 32
_PROVEN, _UNPROVEN, _REJECTED = b"P", b"U", b"R"
_SECRET_ADVICE = (
    "Give both sides the same MONARCH_SECRET, MONARCH_SECRET_FILE or ~/.monarch/secret."
)


class Refused(ConnectionError):
    """The handshake failed for a reason that trying again will not cure."""


def dial(address: Address | str, credentials: Credentials, timeout: float) -> socket.socket:
    """Connect and authenticate within `timeout` seconds. Returns a plain, blocking socket."""
    address = Address.parse(address)
    deadline = time.monotonic() + timeout
    if address.scheme == "tls" and not (credentials.tls or Tls.from_environment()):
        raise Refused(
            f"{address} needs certificates: set MONARCH_TLS_CERT, MONARCH_TLS_KEY and "
            "MONARCH_TLS_CA."
        )
    sock = connect(address, timeout)
    return _Exchange(sock, str(address), deadline).run(credentials, address)


def admit(sock: socket.socket, credentials: Credentials, timeout: float) -> socket.socket:
    """Authenticate an accepted socket, closing it on failure. Use only the socket returned.

    A peer that hangs up gives `ConnectionResetError` and a silent one `TimeoutError`.
    """
    name = "the peer"
    if sock.family != socket.AF_UNIX:
        with suppress(OSError):
            name = f"the peer at {sock.getpeername()[0]}"
    return _Exchange(sock, name, time.monotonic() + timeout).run(credentials, None)


def same_machine(sock: socket.socket) -> bool:
    """Return whether descriptors can be passed to the peer: a Unix socket that is no TLS tunnel."""
    if sock.family != socket.AF_UNIX:
        return False
    return not os.fsencode(sock.getsockname()).startswith(TUNNEL_PREFIX)


class _Exchange:
    def __init__(self, sock: socket.socket, peer: str, deadline: float) -> None:
        self.sock = sock
        self.peer = peer
        self.deadline = deadline

    def run(self, credentials: Credentials, dialled: Address | None) -> socket.socket:
        try:
            return self._run(credentials, dialled)
        except BaseException as error:
            self.sock.close()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"{self.peer} did not finish the handshake in time") from None
            if isinstance(error, ConnectionResetError | BrokenPipeError):
                raise ConnectionResetError(f"{self.peer} hung up during the handshake") from None
            raise

    def _run(self, credentials: Credentials, dialled: Address | None) -> socket.socket:
        if self.sock.family == socket.AF_UNIX:
            self._check_user()
            self._greet(False, dialled is not None)
            self.sock.settimeout(None)
            return self.sock

        tls = credentials.tls or Tls.from_environment()
        secret = credentials.secret
        if secret is None and not credentials.trust_all:
            # Under TLS the certificates are proof enough, and the empty key stands for "none".
            secret = b"" if tls else default_secret()
        transcript = self._greet(tls is not None, dialled is not None)
        if tls is None:
            self._prove(secret, credentials, transcript, dialled is not None)
            self.sock.settimeout(None)
            return self.sock

        from . import _tls

        with _tls.explaining(self.peer):
            self.sock = secured = _tls.wrap(self.sock, tls, dialled)
            self._arm()
            secured.do_handshake()
            self._prove(secret, credentials, transcript, dialled is not None)
        return _tls.tunnel(secured)

    def _check_user(self) -> None:
        layout = struct.Struct("iII")
        _, uid, _ = layout.unpack(
            self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
        )
        if uid != os.geteuid():
            raise Refused(
                f"{self.peer} belongs to user {uid}, not {os.geteuid()}. A Unix socket serves one "
                "user; use tcp:// and a shared secret between users."
            )

    def _greet(self, tls: bool, dialling: bool) -> bytes:
        ours = _HELLO.pack(_MAGIC, VERSION, tls, os.urandom(32))
        if dialling:
            self._send(ours)
        # The magic and the version come first, as the rest may differ between versions.
        theirs = self._receive(len(_MAGIC) + 1)
        if not theirs.startswith(_MAGIC):
            raise Refused(f"{self.peer} does not speak Monarch's protocol. Check the port.")
        if not dialling:
            self._send(ours)
        if theirs[-1] != VERSION:
            with suppress(OSError):  # closing over unread bytes could discard our hello
                self.sock.setblocking(False)
                self.sock.recv(4096)
            raise Refused(
                f"{self.peer} speaks protocol version {theirs[-1]} and this process version "
                f"{VERSION}. Install the same release of monarch-mesh on both."
            )
        theirs += self._receive(_HELLO.size - len(theirs))
        if _HELLO.unpack(theirs)[2] != tls:
            raise Refused(
                f"{self.peer} {'does not use' if tls else 'requires'} TLS. Set MONARCH_TLS_CERT, "
                "MONARCH_TLS_KEY and MONARCH_TLS_CA on both sides or on neither."
            )
        return ours + theirs if dialling else theirs + ours

    def _prove(
        self, secret: bytes | None, credentials: Credentials, transcript: bytes, dialling: bool
    ) -> None:
        def proof(key: bytes, role: bytes) -> bytes:
            return hmac.digest(key, role + transcript, "sha256")

        blank = bytes(_PROOF_BYTES)
        if dialling:
            self._send(blank if secret is None else proof(secret, b"dialler"))
            answer = self._receive(1 + _PROOF_BYTES)
            if answer[:1] == _REJECTED:
                why = "requires a secret" if not secret else "rejected this process's secret"
                raise Refused(f"{self.peer} {why}. {_SECRET_ADVICE}")
            if not credentials.trust_all and not (
                secret is not None and hmac.compare_digest(answer[1:], proof(secret, b"listener"))
            ):
                raise Refused(
                    f"{self.peer} did not prove that it knows the secret. {_SECRET_ADVICE} If it "
                    'was started with ca="trust_all_connections", attach with that too.'
                )
            return

        offered = self._receive(_PROOF_BYTES)
        for key in (secret, *credentials.other_secrets):
            if key is not None and hmac.compare_digest(offered, proof(key, b"dialler")):
                self._send(_PROVEN + proof(key, b"listener"))
                return
        self._send((_UNPROVEN if credentials.trust_all else _REJECTED) + blank)
        if not credentials.trust_all:
            raise Refused(f"{self.peer} did not prove that it knows the secret. {_SECRET_ADVICE}")

    def _arm(self) -> None:
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        self.sock.settimeout(remaining)

    def _send(self, data: bytes) -> None:
        self._arm()
        self.sock.sendall(data)

    def _receive(self, nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            self._arm()
            if not (more := self.sock.recv(nbytes - len(data))):
                raise ConnectionResetError
            data += more
        return data
