"""Parse addresses, and open sockets for them. Threading: any thread; `connect` blocks."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from ._schemes import IN_PROCESS, TCP, UNIX, Scheme, split_host

_SPELLINGS = {"unix": "ipc", "local": "inproc", "metatls": "tls"}
# These are entry points too, but reading package metadata would slow every start.
_schemes: dict[str, Scheme] = {"tcp": TCP, "tls": TCP, "ipc": UNIX, "inproc": IN_PROCESS}


def _find_scheme(name: str) -> Scheme:
    if name not in _schemes:
        from importlib.metadata import entry_points

        installed = entry_points(group="monarch.transports")
        if name not in installed.names:
            choices = ", ".join(sorted({*_schemes, *installed.names}))
            raise ValueError(f"no such channel type: {name}. Choose from {choices}")
        try:
            _schemes[name] = installed[name].load()
        except Exception as error:
            raise ValueError(f"the plugin for {name}:// failed to load: {error!r}") from error
    return _schemes[name]


class Address(NamedTuple):
    """Where a host listens: `scheme://location`, perhaps bound at another location (behind NAT)."""

    scheme: str
    location: str
    bind: str | None = None

    @classmethod
    def parse(cls, text: str | Address) -> Address:
        """Accept `scheme://x`, `scheme!x`, `host:port` and `tcp://advertised@tcp://bound`."""
        if isinstance(text, Address):
            return text
        if not isinstance(text, str):
            raise TypeError(f"An address is a string such as 'tcp://host:26600', not {text!r}.")
        try:
            return cls._parse(re.sub(r"^service[^@/!:]*@", "", text.strip()))
        except ValueError as error:
            raise ValueError(f"Invalid address {text!r}: {error}.") from error.__cause__

    @classmethod
    def _parse(cls, text: str) -> Address:
        match = re.fullmatch(r"([A-Za-z][\w+.-]*)(?:://|!)(.*)", text, re.DOTALL)
        if match is None:
            try:
                return cls("tcp", TCP.normalize(text))
            except ValueError:
                raise ValueError("no such channel type; write tcp://host:port") from None
        name = _SPELLINGS.get(match[1].lower(), match[1].lower())
        scheme = _find_scheme(name)
        if scheme is TCP and "@" in match[2]:
            advertised, _, rest = match[2].partition("@")
            bound = cls._parse(rest)
            if bound.bind or bound.scheme not in ("tcp", name):
                raise ValueError(f"expected {name}://advertised:port@{name}://bound:port")
            return cls(name, scheme.normalize(advertised), bound.location)
        return cls(name, scheme.normalize(match[2]))

    @property
    def host(self) -> str | None:
        """The host name or IP address, if this is a TCP or TLS address."""
        return split_host(self.location)[0] if self.scheme in ("tcp", "tls") else None

    @property
    def port(self) -> int | None:
        """The port, if this is a TCP or TLS address."""
        return split_host(self.location)[1] if self.scheme in ("tcp", "tls") else None

    def __str__(self) -> str:
        text = f"{self.scheme}://{self.location}"
        return f"{text}@{self.scheme}://{self.bind}" if self.bind else text


def _naming(error: OSError, what: str) -> OSError:
    text = f"{what}: {error.strerror or error}"
    return type(error)(text) if error.errno is None else type(error)(error.errno, text)


def listen(address: Address | str) -> tuple[socket.socket, Address]:
    """Return a blocking listener and the address to advertise, with any port 0 filled in."""
    address = Address.parse(address)
    try:
        listener, location = _find_scheme(address.scheme).listen(address.bind or address.location)
    except OSError as error:
        raise _naming(error, f"cannot listen on {address}") from None
    if address.bind:
        port = address.port or split_host(location)[1]
        location = f"{address.location.rpartition(':')[0]}:{port}"
    return listener, Address(address.scheme, location)


def connect(address: Address | str, timeout: float | None) -> socket.socket:
    """Return a blocking socket to a peer that has proved nothing yet. `dial` also checks it."""
    address = Address.parse(address)
    try:
        sock = _find_scheme(address.scheme).connect(address.location, timeout)
    except OSError as error:
        raise _naming(error, f"cannot connect to {address}") from None
    sock.settimeout(None)
    return sock
