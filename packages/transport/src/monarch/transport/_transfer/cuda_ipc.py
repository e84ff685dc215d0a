"""Copy to or from another local process's GPU memory by mapping it. Threading: any thread."""

from __future__ import annotations

import pickle
from typing import Any

from . import cuda
from .job import Transfer
from .regions import Exposure, this_machine
from .spans import HOST
from .stream import PathUnavailable


class CudaIpc:
    priority = 30

    def suits(self, transfer: Transfer) -> bool:
        # A process that only has CPU tensors must not be made to initialise CUDA.
        region = transfer.region
        return region.on_gpu and transfer.on_gpu and region.machine == this_machine()

    def lend(self, exposure: Exposure) -> bytes:
        if "cuda_ipc" not in exposure.terms:
            spans = exposure.spans
            if any(span.device == HOST and span.nbytes for span in spans):
                raise PathUnavailable("part of the region is not on a GPU")
            try:
                tickets = [cuda.driver.export(span) if span.nbytes else None for span in spans]
            except RuntimeError as error:  # some allocators' memory cannot be exported
                raise PathUnavailable(str(error)) from None
            exposure.terms["cuda_ipc"] = pickle.dumps(tickets)
        return exposure.terms["cuda_ipc"]

    def run(self, transfer: Transfer) -> str:
        with transfer.borrow("cuda_ipc") as (terms, _):
            _copy(transfer, pickle.loads(terms))
        return "cuda_ipc"


def _copy(transfer: Transfer, tickets: list[Any]) -> None:
    try:
        # Mapped for this call only, so that a drop really frees the memory.
        mapped = [ticket and cuda.driver.open(ticket) for ticket in tickets]
    except RuntimeError as error:
        raise PathUnavailable(str(error)) from None
    pairs = []
    for segment, offset, address, nbytes, device in transfer.pieces:
        if (span := mapped[segment]) is None:
            raise PathUnavailable("the owner's GPU is not visible in this process")
        here, there = (address, nbytes, device), (span.address + offset, nbytes, span.device)
        pairs.append((there, here) if transfer.writing else (here, there))
    cuda.wait_for(cuda.driver.copy(pairs))


PATH = CudaIpc()
