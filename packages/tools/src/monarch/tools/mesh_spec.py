"""Descriptions of a server and of its meshes of hosts."""

from monarch.tools._servers.specs import (
    DEFAULT_REMOTE_ALLOCATOR_PORT,
    UNSET,
    MeshSpec,
    ServerSpec,
    mesh_spec_from_metadata,
    mesh_spec_from_str,
    tag_as_metadata,
)

__all__ = [
    "DEFAULT_REMOTE_ALLOCATOR_PORT",
    "UNSET",
    "MeshSpec",
    "ServerSpec",
    "mesh_spec_from_metadata",
    "mesh_spec_from_str",
    "tag_as_metadata",
]
