"""The shape of the tree: whom a node passes a cast on to.

Threading: the agent's loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .messages import Plan, Seat, View

_MOST_VIEWS = 256


def split(seats: list[Seat], fanout: int) -> list[list[Seat]]:
    """Cut `seats` into at most `fanout` runs of nearly equal length."""
    count = min(fanout, len(seats))
    return [seats[len(seats) * i // count : len(seats) * (i + 1) // count] for i in range(count)]


def count_below(view: View, limit: int) -> int:
    """Count the ranks of `view` that are less than `limit`, without listing them."""
    offset, sizes, strides = view
    rest, count, block = limit - offset, 0, 1
    for size in sizes:
        block *= size
    for stride, size in sorted(zip(strides, sizes, strict=True), reverse=True):
        if size > 1 and rest > 0:
            block //= size
            whole = min(rest // stride, size - 1)
            count += whole * block
            rest -= whole * stride
    return count + (rest > 0)


class Branches:
    """The children of one node. Constructing it gives each its part of the plan."""

    def __init__(
        self, send: Callable[[str, tuple[Any, ...]], object], plan: Plan, parts: list[list[Seat]]
    ) -> None:
        self._send = send
        self._spans = {
            part[0][1]: (part[0][0] * plan.per_host, (part[-1][0] + 1) * plan.per_host)
            for part in parts
        }
        self._reached: dict[View, list[str]] = {}
        for part in parts:
            send(part[0][1], ("cast_plan", plan._replace(seats=part)))

    def toward(self, view: View) -> list[str]:
        """Return the children that have some rank of `view` in their subtree."""
        hosts = self._reached.get(view)
        if hosts is None:
            if len(self._reached) >= _MOST_VIEWS:
                self._reached.clear()
            hosts = self._reached[view] = [
                host
                for host, (low, high) in self._spans.items()
                if count_below(view, high) > count_below(view, low)
            ]
        return hosts

    def tell_all(self, message: tuple[Any, ...]) -> None:
        for host in list(self._spans):
            self._send(host, message)

    def cut(self, host: str) -> bool:
        """Send nothing more to `host`, which may have missed something. Say if it was a child."""
        self._reached.clear()
        return self._spans.pop(host, None) is not None
