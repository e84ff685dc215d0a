"""A tensor as an argument, on one host."""

import os
from functools import partial

from harness.model import MIB, Row, bandwidth, beats, check, reaches

from groups import floors


def sending(send, nbytes, count):
    """`send(tensor)` returns what the receiver saw: both ends, which differ for every call."""
    import torch

    tensor = torch.ones(nbytes // 4)

    def once(i):
        tensor[0] = tensor[-1] = i
        check(send(tensor), (i, i, nbytes // 4))

    for i in range(min(count * 2, 16)):  # Until every page of a store or pool is warm.
        once(i)
    return bandwidth(once, count, nbytes)


def on_monarch(nbytes, count, effort):
    from groups.on_monarch import spawn

    ends = spawn()[1].ends
    yield from sending(lambda tensor: ends.call_one(tensor).get(), nbytes, effort(count))


def on_ray(nbytes, count, effort):
    # Only here, because it makes every worker import torch.
    os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "1"
    from groups.on_ray import get, spawn

    (actor,) = spawn()
    yield from sending(lambda tensor: get(actor.ends.remote(tensor)), nbytes, effort(count))


def memcpy(nbytes, count, effort):
    yield from floors.memcpy(nbytes, effort(count))


for mib, count, rounds, targets in [
    (1, 100, 21, [beats("torchmonarch", 8)]),
    (64, 8, 5, [beats("torchmonarch", 15), beats("Ray zero-copy"), reaches("memcpy", 0.6)]),
]:
    row = Row(f"tensor_{mib}", f"{mib} MiB tensor as an argument", "GB/s", targets, rounds)
    row.add("ours", partial(on_monarch, mib * MIB, count))
    row.add("torchmonarch", partial(on_monarch, mib * MIB, count // 2))
    row.add("Ray zero-copy", partial(on_ray, mib * MIB, count), "ray")
    row.add("memcpy", partial(memcpy, mib * MIB, count), "floor")
