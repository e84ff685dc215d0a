"""Describe a server and its meshes, and carry that in a TorchX app's metadata.

Threading: plain values. `server_addrs` blocks on name resolution.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from monarch.tools._servers.torchx import app_state, load
from monarch.tools.network import get_sockaddr

DEFAULT_REMOTE_ALLOCATOR_PORT = 26600
UNSET = "__UNSET__"


@dataclass
class MeshSpec:
    """A group of like hosts. `hostnames` and `state` are filled in by `commands.info`."""

    name: str
    num_hosts: int
    host_type: str = UNSET
    gpus: int = -1
    transport: str = "tcp"
    port: int = DEFAULT_REMOTE_ALLOCATOR_PORT
    hostnames: list[str] = field(default_factory=list)
    state: Any = field(default_factory=lambda: app_state("UNSUBMITTED"))

    def server_addrs(self, transport: str | None = None, port: int | None = None) -> list[str]:
        """Return the address of each host's daemon."""
        transport, port = transport or self.transport, port or self.port
        if transport == "tcp":
            return [f"tcp!{get_sockaddr(host, port)}" for host in self.hostnames]
        if transport in ("tls", "metatls"):  # A certificate names a host, not its address.
            return [f"{transport}!{host}:{port}" for host in self.hostnames]
        raise ValueError(f"Unsupported transport: {transport}. Use tcp or tls.")


@dataclass
class ServerSpec:
    """A server as its scheduler reports it. `state` is a TorchX `AppState`."""

    name: str
    state: Any
    meshes: list[MeshSpec]
    scheduler: str = UNSET
    namespace: str = ""

    @property
    def server_handle(self) -> str:
        return f"{self.scheduler}://{self.namespace}/{self.name}"

    @property
    def is_running(self) -> bool:
        return bool(self.state.name == "RUNNING")

    def get_mesh_names(self) -> list[str]:
        return [mesh.name for mesh in self.meshes]

    def get_mesh_spec(self, mesh_name: str) -> MeshSpec:
        for mesh in self.meshes:
            if mesh.name == mesh_name:
                return mesh
        raise ValueError(
            f"Mesh: '{mesh_name}' not found in job: {self.name}. "
            f"Try one of: {self.get_mesh_names()}"
        )

    def host0(self, mesh_name: str) -> str:
        """Return the name of the mesh's first host."""
        mesh = self.get_mesh_spec(mesh_name)
        if not self.is_running or not mesh.hostnames:
            raise RuntimeError(
                f"{self.server_handle} is {self.state.name}, and {mesh_name} has no running host. "
                "Wait for it with `await commands.server_ready(handle)`."
            )
        return mesh.hostnames[0]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "server_handle": self.server_handle,
            "state": self.state.name,
            "meshes": {
                mesh.name: {
                    "host_type": mesh.host_type,
                    "hosts": mesh.num_hosts,
                    "gpus": mesh.gpus,
                    "hostnames": mesh.hostnames,
                }
                for mesh in self.meshes
            },
        }


class MeshSpecError(ValueError, AssertionError):
    """A malformed mesh. Monarch raises `AssertionError` here, so this is one too."""


def mesh_spec_from_str(mesh_spec_str: str) -> MeshSpec:
    """Read `name:hosts:type`, as in `trainer:2:gpu.small`."""
    parts = [part.strip() for part in mesh_spec_str.split(":")]
    # TorchX writes the name into a batch script unquoted.
    if len(parts) != 3 or not re.fullmatch(r"\w[\w.-]*", parts[0], re.ASCII) or not parts[2]:
        raise MeshSpecError(
            f"`{mesh_spec_str}` is not of the form 'NAME:NUM_HOSTS:HOST_TYPE', "
            "with a name of letters, digits, '_', '.' and '-'"
        )
    name, hosts, host_type = parts
    if not hosts.isdecimal() or int(hosts) < 1:
        raise MeshSpecError(f"`{hosts}` is not a number of hosts from 1 in: {mesh_spec_str}")
    return MeshSpec(name, int(hosts), host_type, _gpus_of(host_type))


def tag_as_metadata(mesh_spec: MeshSpec, appdef: Any) -> None:
    """Record in `appdef.metadata` what a role cannot say about its mesh."""
    for key in ("host_type", "gpus", "transport"):
        appdef.metadata[f"monarch/meshes/{mesh_spec.name}/{key}"] = str(getattr(mesh_spec, key))


def mesh_spec_from_metadata(appdef: Any, mesh_name: str) -> MeshSpec | None:
    """Return the mesh that is `appdef`'s role `mesh_name`, if it has one."""
    prefix = f"monarch/meshes/{mesh_name}/"
    for role in appdef.roles:
        if role.name == mesh_name:
            return MeshSpec(
                mesh_name,
                role.num_replicas,
                appdef.metadata.get(prefix + "host_type", UNSET),
                int(appdef.metadata.get(prefix + "gpus", -1)),
                appdef.metadata.get(prefix + "transport", "tcp"),
                role.port_map.get("mesh", DEFAULT_REMOTE_ALLOCATOR_PORT),
            )
    return None


def _gpus_of(host_type: str) -> int:
    try:
        return int(load("specs").resource(h=host_type).gpu)
    except (ImportError, KeyError):
        return -1  # The component that needs the type reports an unknown one.
