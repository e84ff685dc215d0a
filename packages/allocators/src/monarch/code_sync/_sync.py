"""Drive a sync from the controller: list, compare, send, reload.

Threading: coroutines for any event loop. The disk is read on the loop's executor,
and one batch of file contents is in flight at a time.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monarch.code_sync._listing import listing
from monarch.code_sync._mirror import Piece, checked
from monarch.code_sync._workspace import RemoteWorkspace, StrPath, Workspace, WorkspaceLocation

_BATCH_BYTES = 8 << 20

Location = WorkspaceLocation | RemoteWorkspace


@dataclass
class SyncReport:
    """What a sync changed on at least one host. Paths are relative to the workspace."""

    sent: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)
    reloaded: set[str] = field(default_factory=set)


async def sync_workspace(
    mesh: Any,
    workspace: Workspace | StrPath | bool | None = None,
    conda: bool = False,
    auto_reload: bool = False,
    *,
    remote_dir: StrPath | Location | None = None,
) -> SyncReport:
    """Mirror `workspace` into `$WORKSPACE_DIR`, or `remote_dir`, on each host of `mesh`.

    This is the `sync_workspace` method of host meshes and proc meshes. A plain
    directory, by default the current one, is mirrored onto the workspace itself.
    With `auto_reload`, the procs then re-import the modules that changed.
    """
    from monarch.actor import HostMesh, extension
    from monarch.code_sync._service import Receiver

    if isinstance(workspace, bool):  # July 2025's only parameter.
        auto_reload = workspace
        workspace = None
    if conda:
        raise NotImplementedError(
            "Conda environments are not synced. Install the same packages on each host, and "
            "leave conda=False."
        )
    if isinstance(mesh, HostMesh) and extension.is_slice(mesh):
        raise RuntimeError(
            "cannot call sync_workspace on a sliced host mesh. Call it on the whole mesh, or on "
            "procs spawned on the slice."
        )
    dirs = _directories(workspace)
    if remote_dir is None:
        remote_dir = WorkspaceLocation.FromEnvVar("WORKSPACE_DIR")
    elif not isinstance(remote_dir, Location):
        remote_dir = WorkspaceLocation.Constant(remote_dir)
    listings = [await asyncio.to_thread(listing, local) for local in dirs.values()]

    report = SyncReport()
    async with AsyncExitStack() as stack:

        def serve(procs: Any) -> Any:
            service = extension.spawn_service(procs, "code_sync", Receiver)
            stack.push_async_callback(_stop, service)
            return service

        if isinstance(mesh, HostMesh):
            live = await extension.live_proc_meshes() if auto_reload else []
            helpers = mesh.spawn_procs(name="code_sync")
            stack.push_async_callback(_stop, helpers)
            receivers = serve(helpers)
            hosts = {host for host, _ in extension.addresses_of(helpers)}
            reloaders = [serve(part) for procs in live for part in _on_hosts(procs, hosts)]
        else:
            receivers = serve(mesh)
            reloaders = [receivers] if auto_reload else []

        await asyncio.gather(*(reloader.note_modules.call() for reloader in reloaders))
        roots = (await receivers.locate.call(remote_dir)).values()
        writers = {
            (host, root): one
            for (host, _), root, one in zip(
                extension.addresses_of(receivers), roots, _each(receivers), strict=True
            )
        }
        for (prefix, local), wanted in zip(dirs.items(), listings, strict=True):
            await _mirror(list(writers.values()), local, prefix, wanted, report)
        for replies in await asyncio.gather(*(r.reload_changed.call() for r in reloaders)):
            report.reloaded.update(*replies.values())
    return report


async def _stop(mesh: Any) -> None:
    await mesh.stop()


def _directories(workspace: Workspace | StrPath | None) -> dict[str, Path]:
    if workspace is None or isinstance(workspace, str | os.PathLike):
        workspace = Workspace({workspace or os.getcwd(): ""})
    if not isinstance(workspace, Workspace):
        raise TypeError(
            f"sync_workspace() takes a Workspace or a directory, not {workspace!r}. For several "
            "directories, write Workspace(dirs=[...])."
        )
    dirs: dict[str, Path] = {}
    for local, remote in workspace.dirs.items():
        prefix, local = str(checked(remote)), local.expanduser()
        if dirs.setdefault(prefix, local) != local:
            raise ValueError(
                f"Both {str(dirs[prefix])!r} and {str(local)!r} would be synced to {remote!r}. "
                "Give each its own place with Workspace(dirs={local: remote, ...})."
            )
    return dirs


def _each(mesh: Any) -> Iterator[Any]:
    from monarch.actor import Point

    return (mesh.slice(**Point(rank, mesh.extent)) for rank in range(len(mesh)))


def _on_hosts(procs: Any, hosts: set[str]) -> list[Any]:
    from monarch.actor import extension

    inside = [host in hosts for host, _ in extension.addresses_of(procs)]
    if all(inside):
        return [procs]
    return [one for one, wanted in zip(_each(procs), inside, strict=True) if wanted]


async def _mirror(
    writers: list[Any], local: Path, prefix: str, wanted: Any, report: SyncReport
) -> None:
    plans = await asyncio.gather(*(writer.prepare.call_one(prefix, wanted) for writer in writers))
    needs = [set(needed) for needed, _ in plans]
    names = sorted(set().union(*needs))
    batches = _batches(local, names)
    while batch := await asyncio.to_thread(next, batches, None):
        shares = [[piece for piece in batch if piece.name in need] for need in needs]
        await asyncio.gather(
            *(w.write.call_one(share) for w, share in zip(writers, shares, strict=True) if share)
        )
    report.sent.update(str(Path(prefix, name)) for name in names)
    report.deleted.update(str(Path(prefix, name)) for _, deleted in plans for name in deleted)


def _batches(root: Path, names: list[str]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    room = _BATCH_BYTES
    for name in names:
        with (root / name).open("rb") as file:
            last = False
            while not last:
                data = file.read(room)
                last = len(data) < room
                batch.append(Piece(name, data, last))
                room -= len(data)
                if not room:
                    yield batch
                    batch, room = [], _BATCH_BYTES
    if batch:
        yield batch


@dataclass(frozen=True)
class RsyncMeshClient:
    """The June 2025 form: a proc mesh and two directories, to be synced again and again."""

    proc_mesh: Any
    local_workspace: StrPath
    remote_workspace: StrPath | Location

    @classmethod
    def spawn_blocking(
        cls,
        proc_mesh: Any,
        shape: object,
        local_workspace: StrPath,
        remote_workspace: StrPath | Location,
    ) -> RsyncMeshClient:
        """`shape` is not needed: each distinct directory of a host is written once."""
        return cls(proc_mesh, local_workspace, remote_workspace)

    async def sync_workspace(self, auto_reload: bool = False) -> SyncReport:
        return await sync_workspace(
            self.proc_mesh,
            self.local_workspace,
            auto_reload=auto_reload,
            remote_dir=self.remote_workspace,
        )
