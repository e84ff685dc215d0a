"""Price a collective or a send by latency and bandwidth, over the links its group crosses.

Threading: plain functions with no shared state.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .spec import Link

TRANSFER_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send")


class Span(NamedTuple):
    """How a group lies on the cluster. `per_host` is the fewest members on any of its hosts."""

    ranks: int
    hosts: int
    per_host: int


def transfer_seconds(kind: str, nbytes: float, span: Span, within: Link, between: Link) -> float:
    """Time for a group of two or more. `nbytes` is the larger of a rank's input and output."""
    ranks, hosts, per_host = span
    levels = math.ceil(math.log2(hosts))
    # Down a tree of hosts, then along a chain inside each.
    tree_latency = levels * between.latency + (math.ceil(ranks / hosts) - 1) * within.latency
    if kind in ("send", "broadcast"):
        return tree_latency + nbytes / _rate(span, 1, within, between)
    if kind == "all_to_all":
        near = (per_host - 1) * (within.latency + nbytes / ranks / within.rate)
        far = between.latency + (ranks - per_host) * nbytes / ranks / between.rate
        return max(near, far) if hosts > 1 else near
    # NCCL runs one ring for each member of a host, so that every member's adapter is used.
    rate = _rate(span, per_host, within, between)
    ring = (ranks - hosts) * within.latency + (hosts - 1) * between.latency
    ring += (ranks - 1) / ranks * nbytes / rate
    if kind == "all_reduce":
        return 2 * min(ring, tree_latency + nbytes / rate)
    return ring


def _rate(span: Span, adapters: int, within: Link, between: Link) -> float:
    if span.hosts == 1:
        return within.rate
    if span.hosts == span.ranks:
        return between.rate
    return min(within.rate, adapters * between.rate)
