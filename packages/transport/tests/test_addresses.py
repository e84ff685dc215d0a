import os
import socket

import pytest

from monarch.transport import Address, connect, listen

PATIENCE = 60


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("tcp!1.2.3.4:80", "tcp://1.2.3.4:80"),
        ("tcp![0:0::1]:80", "tcp://[::1]:80"),
        (" 1.2.3.4:80\r\n", "tcp://1.2.3.4:80"),
        ("TCP://node-1.example:080", "tcp://node-1.example:80"),
        ("service7@tcp://node:1", "tcp://node:1"),
        ("service-node:1", "tcp://service-node:1"),
        ("metatls!node:443", "tls://node:443"),
        ("unix!@name", "ipc://@name"),
        ("ipc:///a b/c@d!e", "ipc:///a b/c@d!e"),
        ("tcp://out:1@tcp://0.0.0.0:2", "tcp://out:1@tcp://0.0.0.0:2"),
    ],
)
def test_spellings_have_one_canonical_form(text, canonical):
    assert str(Address.parse(text)) == canonical
    assert Address.parse(canonical) == Address.parse(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no such channel type"),
        ("node", "no such channel type"),
        ("pigeon!a:1", "no such channel type: pigeon"),
        ("tcp://node", "host:port"),
        ("tcp://node:65536", "65535"),
        ("tcp://::1:80", r"\[IPv6\]"),
        ("tcp://[1:2]:80", "not an IPv6 address"),
        ("tcp://a..b:80", "not a host name"),
        ("tcp://a:1@ipc://b", "advertised"),
        ("ipc://", "path"),
        ("ipc://" + "x" * 200, "107 bytes"),
        ("local!x", "number"),
    ],
)
def test_bad_address_is_explained(text, reason):
    with pytest.raises(ValueError, match=reason):
        Address.parse(text)


@pytest.mark.parametrize(
    "text",
    ["tcp://127.0.0.1:0", "tcp://localhost:0@tcp://127.0.0.1:0", "ipc://s", "unix!@{}", "local!3"],
)
def test_advertised_address_reaches_the_listener(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listener, bound = listen(text.format(os.urandom(8).hex()))
    with listener, connect(str(bound), PATIENCE) as client, listener.accept()[0] as server:
        client.sendall(b"x")
        assert server.recv(1) == b"x"
        with pytest.raises(OSError, match=r"cannot listen on .*in use"):
            listen(bound)


def test_abandoned_socket_file_is_replaced_but_other_files_are_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listen("ipc://s")[0].close()
    listen("ipc://s")[0].close()
    (tmp_path / "data").write_text("precious")
    with pytest.raises(OSError, match="in use"):
        listen("ipc://data")
    assert (tmp_path / "data").read_text() == "precious"


def test_unreachable_address_is_named():
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unopened.getsockname()[1]}"
        with pytest.raises(ConnectionRefusedError, match=address):
            connect(address, PATIENCE)


def test_scheme_comes_from_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "shouting_scheme.py").write_text(
        "class Scheme:\n    normalize = staticmethod(str.upper)\n"
    )
    info = tmp_path / "shouting-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shouting\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[monarch.transports]\nshout = shouting_scheme:Scheme\nbroken = no_such_module:X\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="failed to load"):
        Address.parse("broken://x")
    assert str(Address.parse("shout!abc")) == "shout://ABC"
