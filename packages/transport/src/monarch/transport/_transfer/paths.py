"""Choose a path for a transfer and run it. Threading: any thread; `run_transfer` blocks."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Sequence
from typing import Any

from . import cuda_ipc, nixl, process_vm, regions, sockets
from .job import Transfer, TransferPath
from .polling import poll
from .regions import Region
from .stream import DROP, PathUnavailable, Peer

_BUILT_IN: dict[str, Any] = {
    "process_vm": process_vm.PATH,
    "cuda_ipc": cuda_ipc.PATH,
    "nixl": nixl.PATH,
    "socket": sockets.PATH,
}


@functools.cache
def installed_paths() -> dict[str, TransferPath]:
    from importlib.metadata import entry_points

    paths = dict(_BUILT_IN)
    for entry in entry_points(group="monarch.transfer_paths"):
        if entry.name not in paths:
            try:
                path = entry.load()
                int(path.priority)
                paths[entry.name] = path
            except Exception as error:
                warnings.warn(f"Ignoring the transfer path {entry.name}: {error!r}", stacklevel=2)
    return dict(sorted(paths.items(), key=lambda item: -item[1].priority))


@functools.cache
def default_paths(use_hardware: bool = True) -> tuple[str, ...]:
    """Return the installed paths, best first. Without an RDMA adapter, NIXL gains nothing."""
    with_nixl = use_hardware and nixl.has_rdma_hardware()
    return tuple(name for name in installed_paths() if name != "nixl" or with_nixl)


def _find(name: str) -> TransferPath:
    try:
        return installed_paths()[name]
    except KeyError:
        choices = ", ".join(installed_paths())
        raise ValueError(f"No transfer path is named {name!r}. Choose from {choices}.") from None


def first_path(transfer: Transfer, paths: Sequence[str]) -> str | None:
    """Return the path that `run_transfer` would try first."""
    return next((name for name in paths if _find(name).suits(transfer)), None)


def run_transfer(transfer: Transfer, paths: Sequence[str] | None = None) -> str:
    """Run a transfer on the first of `paths` that can take it, and return how it went."""
    reasons = []
    try:
        transfer.check_deadline()
        for fence in transfer.fences:
            poll(fence.query, transfer.deadline)
        for name in default_paths() if paths is None else paths:
            try:
                if _find(name).suits(transfer):
                    return _find(name).run(transfer)
                reasons.append(f"{name}: does not apply")
            except PathUnavailable as error:
                reasons.append(f"{name}: {error}")
    except TimeoutError:
        on_gpu = transfer.on_gpu or transfer.region.on_gpu
        streams = " and that no CUDA stream is stuck" if on_gpu else ""
        raise TimeoutError(
            f"A transfer of {transfer.nbytes:,} bytes did not finish in {transfer.timeout:g} s. "
            f"Check that the buffer's owner is running{streams}, or pass a longer timeout."
        ) from None
    raise PathUnavailable(f"No path can make this transfer ({'; '.join(reasons)}).")


def drop_region(region: Region, peer: Peer, timeout: float) -> None:
    """End a region from any process. When this returns, no transfer touches its memory."""
    deadline = time.monotonic() + timeout
    if region.is_local():
        regions.drop(region.key, deadline)
        return
    try:
        with peer.stream(deadline) as stream:
            stream.ask(DROP, region.key)
    except TimeoutError as error:
        raise TimeoutError(
            str(error) or f"The buffer's owner did not confirm the drop in {timeout:g} s."
        ) from None
