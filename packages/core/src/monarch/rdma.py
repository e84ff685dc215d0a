"""Read and write another process's memory without calling its actors."""

from monarch._core.rdma.buffer import RDMAAction, RDMABuffer
from monarch._core.rdma.hardware import (
    RDMAReadTransferWarning,
    RDMATcpFallbackWarning,
    RDMAWriteTransferWarning,
    get_rdma_backend,
    is_available,
    is_ibverbs_available,
    is_rdma_available,
)
from monarch._core.rdma.shared import Shared, share
from monarch.transport import TransferError

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "Shared",
    "TransferError",
    "get_rdma_backend",
    "is_available",
    "is_ibverbs_available",
    "is_rdma_available",
    "share",
]
