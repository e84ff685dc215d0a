"""Turn host names into the addresses that `process_allocator` daemons are dialled at."""

import socket

__all__ = ["get_sockaddr"]


def get_sockaddr(hostname: str, port: int) -> str:
    """Return `[IPv6]:port` if the host has such an address, else `IPv4:port`."""
    for family in (socket.AF_INET6, socket.AF_INET):
        try:
            found = socket.getaddrinfo(hostname, port, family, type=socket.SOCK_STREAM)
        except socket.gaierror:
            continue
        for *_, (address, *_) in found:
            if family == socket.AF_INET:
                return f"{address}:{port}"
            if not str(address).lower().startswith("fe80:"):  # Useless without an interface.
                return f"[{address}]:{port}"
    raise RuntimeError(
        f"Unable to resolve `{hostname}` to an IPv6 or IPv4 address. Check its name."
    )
