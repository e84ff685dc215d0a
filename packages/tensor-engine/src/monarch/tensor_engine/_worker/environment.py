"""Prepare a process to be one rank: its variables, its one GPU and its network interface.

Threading: `prepare_process` runs once per engine, before any stream starts.
"""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch

from monarch.tensor_engine._worker.logs import initialize_logging

# What the process could see before an engine narrowed it, so that a second engine picks the same.
_INHERITED = "MONARCH_INHERITED_CUDA_DEVICES"


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    #: The address at which peers reach this host; None leaves the choice to gloo.
    interface: str | None = "127.0.0.1"


def visible_device(inherited: str | None, local_rank: int) -> str:
    """Return the `CUDA_VISIBLE_DEVICES` of a rank, chosen from the devices it was allowed."""
    if inherited is None:
        return str(local_rank)
    devices = [device.strip() for device in inherited.split(",")]
    return devices[local_rank % len(devices)]


def prepare_process(placement: Placement, *, dedicated: bool) -> int | None:
    """Set this process up as `placement`, and return its CUDA ordinal if it has a GPU.

    A process that also serves the user's actors (not `dedicated`) keeps its logging set-up
    unless a `TORCH_MONARCH_LOG_*` variable asks for ours.
    """
    env = os.environ
    inherited = env.setdefault(_INHERITED, env.get("CUDA_VISIBLE_DEVICES", "all"))
    env.update(
        RANK=str(placement.rank),
        WORLD_SIZE=str(placement.world_size),
        LOCAL_RANK=str(placement.local_rank),
        LOCAL_WORLD_SIZE=str(placement.local_world_size),
        CUDA_VISIBLE_DEVICES=visible_device(
            None if inherited == "all" else inherited, placement.local_rank
        ),
    )
    if dedicated or any(name.startswith("TORCH_MONARCH_LOG_") for name in env):
        initialize_logging(f"worker_{placement.rank}")
    ordinal = cuda_ordinal(placement)
    _guard_set_device(ordinal or 0)
    return ordinal


def cuda_ordinal(placement: Placement) -> int | None:
    """Return the device of a rank among those the driver shows, or None without one."""
    if not torch.cuda.is_available():
        return None
    # The count is 1 unless the driver had started before the variable was narrowed.
    return placement.local_rank % int(torch._C._cuda_getDeviceCount())


def _guard_set_device(ordinal: int) -> None:
    original = getattr(torch.cuda.set_device, "__wrapped__", torch.cuda.set_device)

    @functools.wraps(original)
    def set_device(device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index
        if index is not None and index >= 0 and index != ordinal:
            raise ValueError(
                f"Only devices [{ordinal}] are available to monarch worker, but "
                f"torch.cuda.set_device({device!r}) was called. Each worker has one GPU "
                f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}); use 'cuda'."
            )
        original(device)

    torch.cuda.set_device = set_device
