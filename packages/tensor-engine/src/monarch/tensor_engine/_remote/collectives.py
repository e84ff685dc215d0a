"""Offer torch.distributed's collectives as remote functions that declare what they write.

Each takes the arguments of the function it is named after, waits for it, and returns the
tensor or list that it writes to.

Threading: as tensors.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from monarch.tensor_engine._remote.remote import Remote, remote

_RANKS = ("src", "dst", "group_src", "group_dst")


def _bound(name: str, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(getattr(dist, name)).bind(*args, **kwargs).arguments)


def _wrap(name: str, writes: bool = True, target: int = 0) -> Remote:
    """`target` is the position of the parameter that receives the result."""

    def result(arguments: dict[str, Any]) -> Any:
        if name == "barrier":
            return torch.zeros(1)  # something to fetch, for whoever wants to wait
        return arguments.get(list(inspect.signature(getattr(dist, name)).parameters)[target])

    def propagate(*args: Any, **kwargs: Any) -> Any:
        written = result(_bound(name, args, kwargs))
        for tensor in tree_leaves(written):
            if writes and tensor is not None:
                tensor.zero_()
        return written

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = _bound(name, args, kwargs)
        written = result(arguments)
        for role in _RANKS:
            if arguments.get(role) is not None:
                arguments[role] = int(arguments[role])  # it may be a distributed tensor's shard
        if name in ("gather", "scatter"):
            # Every rank is given the list, and torch wants it only on the root.
            group, side = arguments["group"], "dst" if name == "gather" else "src"
            root = arguments.get(f"group_{side}")
            if root is None:
                root = dist.get_group_rank(group, arguments.get(side) or 0)
            if group.rank() != root:
                arguments[f"{name}_list"] = None
        if (work := getattr(dist, name)(**arguments)) is not None:
            work.wait()
        return written

    run.__name__ = run.__qualname__ = name
    return remote(run, propagate=propagate)


all_gather = _wrap("all_gather")
all_gather_into_tensor = _wrap("all_gather_into_tensor")
all_reduce = _wrap("all_reduce")
all_to_all = _wrap("all_to_all")
all_to_all_single = _wrap("all_to_all_single")
barrier = _wrap("barrier", writes=False)
broadcast = _wrap("broadcast")
gather = _wrap("gather", target=1)
irecv = _wrap("irecv")
isend = _wrap("isend", writes=False)
reduce = _wrap("reduce")
reduce_scatter = _wrap("reduce_scatter")
reduce_scatter_tensor = _wrap("reduce_scatter_tensor")
scatter = _wrap("scatter")
