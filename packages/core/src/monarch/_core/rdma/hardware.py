"""Say which transfer paths this process may use. Threading: any thread."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from monarch import transport
from monarch._core import settings


class RDMATcpFallbackWarning(Warning):
    """A buffer was made without RDMA hardware. Hidden by default, as one host needs none."""


class RDMAReadTransferWarning(Warning):
    """Kept for programs that filter it. It is never raised."""


class RDMAWriteTransferWarning(Warning):
    """Kept for programs that filter it. It is never raised."""


warnings.filterwarnings("ignore", category=RDMATcpFallbackWarning, append=True)


def is_ibverbs_available() -> bool:
    """Return whether this host has an RDMA adapter, and NIXL is installed to drive it."""
    return transport.has_rdma_hardware() and transport.nixl_package() is not None


is_rdma_available = is_ibverbs_available


def get_rdma_backend() -> str:
    """Return what carries transfers between hosts: "ibverbs", "tcp" or "none"."""
    if not settings.get("rdma_disable_ibverbs") and is_ibverbs_available():
        return "ibverbs"
    return "tcp" if settings.get("rdma_allow_tcp_fallback") else "none"


def is_available() -> bool:
    """Return whether buffers can be made."""
    return get_rdma_backend() != "none"


def require_backend() -> None:
    backend = get_rdma_backend()
    if backend == "none":
        raise RuntimeError(
            "RDMA is not available: there is no usable RDMA adapter and the TCP fallback is off. "
            "Call monarch.configure(rdma_allow_tcp_fallback=True)."
        )
    if backend == "tcp":
        warnings.warn(
            "No RDMA hardware is in use, so transfers between hosts will use the TCP fallback.",
            RDMATcpFallbackWarning,
            stacklevel=4,
        )


def allowed_paths(region: transport.Region) -> Sequence[str]:
    if chosen := settings.get("rdma_paths"):
        return [name.strip() for name in chosen.split(",")]
    paths = transport.default_paths(not settings.get("rdma_disable_ibverbs"))
    if settings.get("rdma_allow_tcp_fallback") or region.machine == transport.this_machine():
        return paths
    return [name for name in paths if name != "socket"]
