"""Allocate procs on hosts that run `process_allocator`, or any other Monarch worker.

Threading: any thread. An initializer runs on an event loop of its own, in a short-lived thread.
"""

from __future__ import annotations

import asyncio
import importlib
import math
import threading
from abc import ABC, abstractmethod
from datetime import timedelta

from monarch.actor import Future, HostMesh, ProcMesh, attach_to_workers
from monarch.actor.extension import Promise, block_on
from monarch.allocator._alloc import Alloc, Allocator, AllocSpec, Setup
from monarch.transport import Address

ALLOC_LABEL_PROC_MESH_NAME = "procmesh.monarch.meta.com/name"


class RemoteAllocInitializer(ABC):
    """Tells a `RemoteAllocator` where its hosts are."""

    @abstractmethod
    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """Return the address of each host's daemon, such as `tcp!10.0.0.1:26600`."""


class StaticRemoteAllocInitializer(RemoteAllocInitializer):
    """The hosts are at `addrs`."""

    def __init__(self, *addrs: str) -> None:
        self.addrs = list(addrs)

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        return list(self.addrs)


class TorchXRemoteAllocInitializer(RemoteAllocInitializer):
    """The hosts are a mesh of a server that `monarch.tools.commands.create` started.

    If it has several, the label `ALLOC_LABEL_PROC_MESH_NAME` names one.
    """

    def __init__(
        self, server_handle: str, /, transport: str | None = None, port: int | None = None
    ) -> None:
        self.server_handle = server_handle
        self.transport = transport
        self.port = port

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        # Whoever has a handle has the tools package, which this one does not depend on.
        commands = importlib.import_module("monarch.tools.commands")
        server = await commands.server_ready(self.server_handle)
        if server is None or not server.is_running:
            raise ValueError(f"{self.server_handle} does not exist or is in a terminal state")
        name = match_labels.get(ALLOC_LABEL_PROC_MESH_NAME)
        if name is None and len(server.meshes) != 1:
            raise RuntimeError(
                f"{len(server.meshes)} proc meshes in {self.server_handle}, please specify the "
                f"mesh name as a match label `{ALLOC_LABEL_PROC_MESH_NAME}` in the AllocSpec"
            )
        mesh = server.meshes[0] if name is None else server.get_mesh_spec(name)
        return list(mesh.server_addrs(self.transport, self.port))


class RemoteAllocator(Allocator):
    """A spec's last dimension counts procs per host; the others take addresses in order.

    `heartbeat_interval` is only recorded: the `host_timeout` setting decides when a host is lost.
    """

    def __init__(
        self,
        world_id: str,
        initializer: RemoteAllocInitializer,
        heartbeat_interval: timedelta = timedelta(seconds=5),
    ) -> None:
        if not callable(getattr(initializer, "initialize_alloc", None)):
            raise TypeError(
                f"{initializer!r} is not an initializer. "
                "For a list of addresses, pass StaticRemoteAllocInitializer(*addresses)."
            )
        self.world_id = world_id
        self.initializer = initializer
        self.heartbeat_interval = heartbeat_interval

    def allocate(self, spec: AllocSpec) -> Future[Alloc]:
        promise: Promise[Alloc] = Promise()

        def run() -> None:
            try:
                addresses = self._addresses(spec)
            except Exception as error:
                promise.set_exception(error)
            else:
                promise.set_result(Alloc(lambda setup: self._spawn(spec, addresses, setup)))

        threading.Thread(target=run, name="monarch-allocate", daemon=True).start()
        return promise.future

    def _addresses(self, spec: AllocSpec) -> list[str]:
        try:
            labels = dict(spec.constraints.match_labels)
            addresses = asyncio.run(self.initializer.initialize_alloc(labels))
            if not addresses or isinstance(addresses, str):
                raise ValueError("initializer must return non-empty list of addresses")
            for address in addresses:
                Address.parse(address)
        except (Exception, asyncio.CancelledError) as error:
            raise RuntimeError(
                f"Cannot allocate {spec}: {type(error).__name__}: {error}"
            ) from error
        wanted = math.prod(list(spec.extent.values())[:-1])
        if len(addresses) < wanted:
            raise RuntimeError(
                f"{spec} needs {wanted} hosts, but the initializer gave {len(addresses)}. "
                "Every dimension but the last counts hosts."
            )
        return list(addresses)[:wanted]

    def _spawn(self, spec: AllocSpec, addresses: list[str], setup: Setup) -> ProcMesh:
        *across, (label, per_host) = spec.extent.items()
        hosts = attach_to_workers(workers=addresses, name=self.world_id)
        try:
            block_on(hosts.initialized)
        except Exception as error:
            raise RuntimeError(
                f"no process has ever been allocated for {self.world_id!r}: {error}"
            ) from error
        return _shaped(hosts, dict(across)).spawn_procs({label: per_host}, setup)


def _shaped(hosts: HostMesh, sizes: dict[str, int]) -> HostMesh:
    if not sizes:
        return hosts.slice(hosts=0)
    spare = "_".join([*sizes, "all"])  # Unlike any of the labels.
    return hosts.rename(hosts=spare).split(**{spare: tuple(sizes)}, **sizes)
