"""Serve one rank's worker as an actor.

Threading: endpoints only hand work to the streams, so a notice never waits behind a command.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from monarch import tracing
from monarch.actor import Actor, Port, context, endpoint
from monarch.actor.extension import Shape
from monarch.tensor_engine._worker import handover
from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.messages import Event, Notice, Packed
from monarch.tensor_engine._worker.worker import Worker

_LOOPBACK = "127.0.0.1"

#: The engines whose controller is this process.
controlled_here: set[bytes] = set()


class Plan(NamedTuple):
    """What every rank needs in order to find its own `Placement`."""

    engine: bytes
    shape: Shape
    hosts: tuple[str, ...]  # each holds an equal run of ranks
    shared_process: bool
    dedicated: bool
    controller_network: str


def network_identity() -> str:
    """Return a text that is equal for two processes that share a loopback interface."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    return os.uname().nodename


def interface_for(plan: Plan, host: str) -> str | None:
    """Return the address at which other ranks reach `host`, the name it was attached by."""
    if len(set(plan.hosts)) == 1:
        return _LOOPBACK
    url = urlsplit(host.partition("@")[0])
    name = url.hostname if url.scheme in ("tcp", "tls") else None
    local = name in (None, "localhost")
    with contextlib.suppress(ValueError):
        local = local or ipaddress.ip_address(name or "").is_loopback
    if not local:
        return name
    # On another machine, such a name is the controller's end of a tunnel.
    return _LOOPBACK if network_identity() == plan.controller_network else None


def place(plan: Plan, rank: int) -> Placement:
    shape = plan.shape
    local_size = len(shape) // len(plan.hosts)
    host, local_rank = divmod(rank, local_size)
    for label in ("gpu", "gpus"):
        if label in shape.labels:
            local_rank, local_size = shape.coordinates(rank)[label], shape.sizes[label]
    interface = interface_for(plan, plan.hosts[host])
    return Placement(rank, len(shape), local_rank, local_size, interface)


class TensorWorker(Actor):
    def __init__(self, plan: Plan, events: Port[Event]) -> None:
        events.return_undeliverable = False
        self._rank = context().actor_instance.rank.rank
        handover.served.set()
        self._watchers: list[Port[None]] = []
        self._worker = Worker(
            place(plan, self._rank),
            events.send,
            owns_process=not (plan.shared_process or plan.engine in controlled_here),
            dedicated=plan.dedicated,
        )

    @endpoint
    def run_commands(self, batch: Packed, start: int | None) -> None:
        self._worker.submit(batch, start, tracing.step_recorder())

    @endpoint(instrument=False)
    def notice(self, ranks: tuple[int, ...] | None, notice: Notice) -> None:
        if ranks is None or self._rank in ranks:
            self._worker.notice(notice)

    @endpoint(explicit_response_port=True, instrument=False)
    def watch(self, port: Port[None]) -> None:
        """Never answer. The call fails when this actor or its process ends, and says why."""
        self._watchers.append(port)

    def __cleanup__(self, error: Any) -> None:
        self._worker.close()
