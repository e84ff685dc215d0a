"""Name transports and make fresh addresses.

Agents choose each connection's transport from the worker's address, and a client never listens.
So `enable_transport` only checks and records its argument.

Threading: any thread.
"""

from __future__ import annotations

import enum
import os
import socket

from monarch import transport
from monarch._core.runtime import slot


class ChannelTransport(enum.Enum):
    Unix = "ipc"
    Local = "inproc"
    TcpWithHostname = "tcp"
    TcpWithLocalhost = "tcp-localhost"
    Tls = "tls"
    Tcp = "tcp"
    MetaTlsWithHostname = "tls"


class ChannelAddr:
    """Addresses are strings; this class only makes and checks them."""

    @staticmethod
    def any(kind: ChannelTransport) -> str:
        """Return an address at which nothing listens yet."""
        if kind is ChannelTransport.Unix:
            return f"unix!@monarch-{os.urandom(12).hex()}"
        if kind is ChannelTransport.Local:
            return f"local!{int.from_bytes(os.urandom(7))}"
        if not isinstance(kind, ChannelTransport):
            raise TypeError(f"Expected a ChannelTransport, such as its Unix, not {kind!r}.")
        is_local = kind is ChannelTransport.TcpWithLocalhost
        with socket.socket() as probe:
            probe.bind(("127.0.0.1" if is_local else "", 0))
            port = probe.getsockname()[1]
        scheme = "tls" if kind is ChannelTransport.Tls else "tcp"
        return f"{scheme}!{'127.0.0.1' if is_local else socket.gethostname()}:{port}"

    @staticmethod
    def parse(address: str) -> str:
        """Return the canonical spelling of `address`, or raise ValueError."""
        return str(transport.Address.parse(address))


_enabled: list[str] = []


def enable_transport(kind: ChannelTransport | str) -> None:
    """Declare how this program reaches other hosts. Attaching works without it."""
    name = kind.value if isinstance(kind, ChannelTransport) else kind
    if name == "metatls":
        name = "tls"
    elif name not in [each.value for each in ChannelTransport]:
        name = ChannelAddr.parse(name)
    if _enabled and _enabled[0] != name:
        raise RuntimeError(
            f"Only one transport type can be enabled, and {_enabled[0]!r} already is. Remove one "
            "of the calls to enable_transport; attaching needs neither."
        )
    if not _enabled and slot.current is not None:
        raise RuntimeError(
            "enable_transport() must be called before any other calls in the monarch API. Move it "
            "to the top of the program, or remove it; attaching works without it."
        )
    _enabled[:] = [name]
