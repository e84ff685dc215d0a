"""Mirror local directories onto the hosts of a mesh, and reload what changed.

Most programs call `await hosts.sync_workspace(Workspace(dirs=[...]))`.
"""

from monarch.code_sync._sync import RsyncMeshClient, SyncReport, sync_workspace
from monarch.code_sync._workspace import (
    RemoteWorkspace,
    Workspace,
    WorkspaceLocation,
    WorkspaceShape,
)

__all__ = [
    "RemoteWorkspace",
    "RsyncMeshClient",
    "SyncReport",
    "Workspace",
    "WorkspaceLocation",
    "WorkspaceShape",
    "sync_workspace",
]
