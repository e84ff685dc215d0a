"""Run a remote function on the controller, on fake tensors, where no worker can be asked.

Threading: the flag is per thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from monarch.tensor_engine._worker import groups

_state = threading.local()


def pretending() -> bool:
    return getattr(_state, "on", False)


class _Finished(dist.Work):
    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: Any = None) -> bool:
        return True


class _Silence:
    _device_types = ()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: _Finished()


class _IdleGroup(groups.SingleControllerProcessGroupWrapper):
    """A group whose collectives leave their fake tensors as they are."""

    def _communicator(self) -> Any:
        return _Silence()


@contextlib.contextmanager
def pretend(rank: int, world_size: int) -> Iterator[Callable[[tuple[int, ...]], Any]]:
    """Act as `rank` for the length of the block. Gives a maker of idle process groups."""
    with contextlib.ExitStack() as stack:

        def group(ranks: tuple[int, ...]) -> _IdleGroup:
            made = _IdleGroup(rank, ranks)
            groups.join_world(made, rank, world_size)
            stack.callback(groups.leave_world, made)
            made.register()
            stack.callback(made.unregister)
            return made

        current = groups.current
        before = (pretending(), current.rank, current.world_size)
        _state.on, current.rank, current.world_size = True, rank, world_size
        try:
            yield group
        finally:
            _state.on, current.rank, current.world_size = before
