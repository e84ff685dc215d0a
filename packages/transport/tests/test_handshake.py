import os
import random
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from monarch.transport import (
    Credentials,
    Refused,
    Tls,
    admit,
    connect,
    default_secret,
    dial,
    listen,
    same_machine,
)

PATIENCE = 60
RIGHT, WRONG = Credentials(b"right"), Credentials(b"wrong")
OPEN = Credentials(trust_all=True)


class Door:
    """A listener that admits one peer at a time on another thread."""

    def __init__(self, stack, address):
        self.stack = stack
        self.pool = stack.enter_context(ThreadPoolExecutor(2))
        self.listener, self.address = listen(address)
        stack.enter_context(self.listener).settimeout(PATIENCE)

    def admit(self, credentials, timeout=PATIENCE):
        return self.pool.submit(lambda: admit(self.listener.accept()[0], credentials, timeout))

    def meet(self, dialler, listener):
        """Return each side's socket or exception."""
        futures = self.pool.submit(dial, self.address, dialler, PATIENCE), self.admit(listener)
        return [f.exception(PATIENCE) or self.stack.enter_context(f.result()) for f in futures]


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SECRET", "SECRET_FILE", "TLS_CERT", "TLS_KEY", "TLS_CA"):
        monkeypatch.delenv(f"MONARCH_{name}", raising=False)


@pytest.fixture
def door(request):
    with ExitStack() as stack:
        yield Door(stack, getattr(request, "param", "tcp://127.0.0.1:0"))
    for thread in threading.enumerate():
        if thread.name == "monarch-tls":
            thread.join(PATIENCE)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("dialler", "listener"),
    [
        (RIGHT, RIGHT),
        (Credentials(), Credentials()),
        (RIGHT, Credentials(b"own", other_secrets=(b"x", b"right"))),
        (RIGHT, Credentials(trust_all=True, other_secrets=(b"right",))),
        (OPEN, OPEN),
    ],
)
def test_peers_that_agree_can_talk(door, dialler, listener):
    default_secret()
    client, server = door.meet(dialler, listener)
    client.sendall(b"x")
    assert server.recv(9) == b"x"
    assert not same_machine(client)


@pytest.mark.parametrize(("dialler", "reason"), [(WRONG, "rejected"), (OPEN, "requires a secret")])
def test_listener_refuses_without_the_secret(door, dialler, reason):
    client, server = door.meet(dialler, RIGHT)
    assert isinstance(server, Refused)
    assert isinstance(client, Refused)
    assert reason in str(client)


def test_dialler_refuses_a_listener_without_the_secret(door):
    client, _ = door.meet(RIGHT, OPEN)
    assert isinstance(client, Refused)
    assert "did not prove" in str(client)


def test_bytes_of_an_earlier_handshake_are_refused(door, monkeypatch):
    sent = {}
    sendall = socket.socket.sendall

    def record(sock, data):
        sent.setdefault(sock, []).append(data)
        sendall(sock, data)

    monkeypatch.setattr(socket.socket, "sendall", record)
    client, _ = door.meet(RIGHT, RIGHT)
    assert b"right" not in b"".join(sent[client])
    admitted = door.admit(RIGHT)
    with connect(door.address, PATIENCE) as again:
        again.sendall(b"".join(sent[client]))
        with pytest.raises(Refused, match="did not prove"):
            admitted.result(PATIENCE)


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [(b"GET / HTTP/1.1\r\n\r\n", "does not speak"), (b"MONARCH\x63", "protocol version 99")],
)
def test_other_protocols_are_refused(door, greeting, reason):
    admitted = door.admit(RIGHT)
    with connect(door.address, PATIENCE) as stranger:
        stranger.sendall(greeting)
        with pytest.raises(Refused, match=reason):
            admitted.result(PATIENCE)


def test_silent_peer_times_out_and_a_probe_is_not_a_refusal(door):
    with connect(door.address, PATIENCE), pytest.raises(TimeoutError, match="handshake"):
        door.admit(RIGHT, timeout=0.05).result(PATIENCE)
    connect(door.address, PATIENCE).close()
    with pytest.raises(ConnectionResetError):
        door.admit(RIGHT).result(PATIENCE)


@pytest.mark.parametrize("door", ["inproc://1"], indirect=True)
def test_unix_socket_checks_the_user_and_not_the_secret(door, monkeypatch):
    assert all(same_machine(sock) for sock in door.meet(RIGHT, WRONG))
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert all(isinstance(end, Refused) for end in door.meet(OPEN, OPEN))


def test_default_secret_is_private_and_stable(tmp_path, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        (secret,) = set(pool.map(lambda _: default_secret(), range(8)))
    (path,) = (tmp_path / ".monarch").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    assert secret.decode() not in repr(Credentials(secret))
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        default_secret()
    monkeypatch.setenv("MONARCH_SECRET", "given\n")
    assert default_secret() == b"given"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    made = []
    for _ in range(2):
        folder = tmp_path_factory.mktemp("tls")
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        made.append(Tls(str(folder / "cert"), str(folder / "key"), str(folder / "cert")))
    return made


def test_tls_tunnel_delivers_everything_sent_before_a_close(door, certificates):
    credentials = Credentials(b"right", certificates[0])
    client, server = door.meet(credentials, credentials)
    with client.dup() as handed_on:
        assert not same_machine(handed_on)
    data = random.Random(0).randbytes(8 << 20)
    server.sendall(b"never read")
    door.pool.submit(lambda: (client.sendall(data), client.close()))
    server.settimeout(PATIENCE)
    with server.makefile("rb") as stream:
        assert stream.read() == data


def test_tls_refuses_other_authorities_wrong_secrets_and_plain_peers(door, certificates):
    ours, theirs = certificates
    unsigned = Tls(theirs.certificate, theirs.private_key, ours.ca)
    for dialler in (
        Credentials(b"right", theirs),
        Credentials(b"right", unsigned),
        Credentials(b"wrong", ours),
        RIGHT,
    ):
        ends = door.meet(dialler, Credentials(b"right", ours))
        assert [type(end) for end in ends] == [Refused, Refused]


def test_tls_address_without_certificates_is_explained(door):
    with pytest.raises(Refused, match="MONARCH_TLS_CERT"):
        dial(door.address._replace(scheme="tls"), RIGHT, PATIENCE)
