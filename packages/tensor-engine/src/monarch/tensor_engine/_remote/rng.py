"""Seed, save and restore the workers' random generators.

Threading: as tensors. A worker's generators are shared by its streams.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from monarch.tensor_engine._remote.remote import remote


@remote(propagate="inspect")
def set_manual_seed_remote(seed: int, process_idx: int | torch.Tensor = 0) -> None:
    """Seed each worker with `seed ^ process_idx`; pass `mesh.process_idx()` to make them differ."""
    torch.manual_seed(int(seed) ^ int(process_idx))


@remote(propagate="inspect")
def seed_remote() -> None:
    """Seed each worker from its operating system's randomness."""
    torch.seed()


random_seed_remote = seed_remote


@remote
def get_rng_state_remote() -> torch.Tensor:
    """Return the state of each worker's CPU generator."""
    return torch.get_rng_state()


def _plain(state: torch.Tensor) -> torch.Tensor:
    # A generator reads from the start of the storage, whatever the tensor's offset.
    return state.cpu().clone(memory_format=torch.contiguous_format)


@remote(propagate="inspect")
def set_rng_state_remote(new_state: torch.Tensor) -> None:
    """Restore what `get_rng_state_remote` gave."""
    torch.set_rng_state(_plain(new_state))


@remote(propagate="inspect")
def manual_seed_cuda_remote(seed: int) -> None:
    """Seed the generator of each worker's GPU."""
    torch.cuda.manual_seed(int(seed))


@remote(propagate="inspect")
def manual_seed_all_cuda_remote(seed: int) -> None:
    """Seed the generators of all the GPUs that each worker sees."""
    torch.cuda.manual_seed_all(int(seed))


@remote
def get_rng_state_all_cuda_remote() -> list[torch.Tensor]:
    """Return the state of each GPU that a worker sees."""
    return torch.cuda.get_rng_state_all()


@remote(propagate="inspect")
def set_rng_state_all_cuda_remote(states: list[torch.Tensor]) -> None:
    """Restore what `get_rng_state_all_cuda_remote` gave."""
    torch.cuda.set_rng_state_all(map(_plain, states))


class State(NamedTuple):
    """A worker's generators. `cuda` has no elements on a worker without a GPU."""

    cpu: torch.Tensor
    cuda: torch.Tensor


def _no_state() -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8)


@remote
def get_state() -> State:
    """Return each worker's random state."""
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_available() else _no_state()
    return State(torch.get_rng_state(), cuda)


@remote(propagate="inspect")
def set_state(state: State) -> None:
    """Restore what `get_state` or `new_state` gave."""
    torch.set_rng_state(_plain(state.cpu))
    if state.cuda.numel():
        torch.cuda.set_rng_state(_plain(state.cuda))


@remote
def new_state(seed: torch.Tensor | int) -> State:
    """Return the state that `seed` gives on each worker, and leave the current one as it is."""

    def seeded(device: str) -> torch.Tensor:
        return torch.Generator(device).manual_seed(int(seed)).get_state()

    return State(seeded("cpu"), seeded("cuda") if torch.cuda.is_available() else _no_state())


@remote(propagate="inspect")
def make_deterministic() -> None:
    """Make the workers use only deterministic kernels."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
