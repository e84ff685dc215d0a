"""Gather the stacks of every rank on every host, and group identical ones.

Threading: blocking functions for any thread.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from monarch.actor import Actor, endpoint, extension
from monarch.debugger._dump import Dump, dump_all
from monarch.debugger._frames import Stack
from monarch.debugger._grammar import describe_ranks


@dataclass(frozen=True)
class StackGroup:
    """Ranks of one proc mesh whose threads all stand at the same lines.

    A waiting asyncio task counts as a thread. Each is a tuple of `(file, line, function)`,
    outermost first. `error` says why there are none, if they could not be read.
    """

    mesh: str
    ranks: list[int]
    pids: list[int]
    hostnames: list[str]
    threads: tuple[Stack, ...]
    error: str | None = None

    def __str__(self) -> str:
        title = f"{self.mesh} {describe_ranks(self.ranks)}" if self.ranks else self.mesh
        if len(self.pids) == 1:
            title += f" (pid {self.pids[0]} on {self.hostnames[0]})"
        if self.error is not None:
            return f"{title}: no stack: {self.error}"
        if not self.threads:
            return f"{title}: idle"
        return f"{title}:\n" + "\n  --\n".join(map(_format, self.threads))


def _format(stack: Stack) -> str:
    return "".join(traceback.format_list([(*frame, None) for frame in stack])).rstrip("\n")


def stacks(*, everything: bool = False, timeout: float = 20.0) -> list[StackGroup]:
    """Return the stacks of this program's procs, each mesh's smallest group first.

    `everything` keeps the runtime's own threads and frames.
    """
    procs = extension.block_on(extension.live_procs(), timeout)
    near, far = split(procs)
    dumps = dump_all([proc.pid for proc in near], everything, timeout)
    return group(near + far, dumps + dump_far(far, everything, timeout))


def split(procs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Separate the procs on the controller's own host from those on attached hosts."""
    near = [proc for proc in procs if proc.address[0].startswith("local-")]
    return near, [proc for proc in procs if not proc.address[0].startswith("local-")]


class _Dumper(Actor):
    @endpoint
    def dump(self, pids: list[int], everything: bool, timeout: float) -> list[Dump]:
        return dump_all(pids, everything, timeout)


def dump_far(procs: list[Any], everything: bool, timeout: float) -> list[Dump]:
    """Dump procs through a helper proc on each of their hosts. Runs in the controller."""
    by_host: dict[str, list[Any]] = {}
    for proc in procs:
        by_host.setdefault(proc.address[0], []).append(proc)
    helpers, calls = [], []
    found: dict[Any, Dump] = {}
    try:
        for host, theirs in by_host.items():
            helpers.append(extension.host_named(host).spawn_procs(name="stacks"))
            dumper = extension.spawn_service(helpers[-1], "stacks", _Dumper)
            calls.append(dumper.dump.call_one([p.pid for p in theirs], everything, timeout))
        for (host, theirs), call in zip(by_host.items(), calls, strict=True):
            try:
                dumps = extension.block_on(call, 3 * timeout)
            except Exception as error:
                dumps = [f"host {host} did not answer: {error}"] * len(theirs)
            found.update(zip((proc.address for proc in theirs), dumps, strict=True))
    finally:
        for stopping in [helper.stop() for helper in helpers]:
            stopping.exception()
    return [found[proc.address] for proc in procs]


def group(procs: Iterable[Any], dumps: Iterable[Dump]) -> list[StackGroup]:
    members: dict[tuple[str, str, Dump], list[Any]] = {}
    for proc, dump in sorted(zip(procs, dumps, strict=True), key=lambda pair: pair[0].rank):
        members.setdefault((proc.mesh, proc.uid, dump), []).append(proc)
    return [
        make_group(mesh, [p.rank for p in ps], [p.pid for p in ps], [p.hostname for p in ps], dump)
        for (mesh, _, dump), ps in sorted(members.items(), key=lambda m: (*m[0][:2], len(m[1])))
    ]


def make_group(
    mesh: str, ranks: list[int], pids: list[int], hostnames: list[str], dump: Dump
) -> StackGroup:
    if isinstance(dump, str):
        return StackGroup(mesh, ranks, pids, hostnames, (), dump)
    return StackGroup(mesh, ranks, pids, hostnames, dump)
