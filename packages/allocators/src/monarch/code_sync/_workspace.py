"""Describe what to sync and where it goes. Plain values, safe on any thread."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]


class Workspace:
    """Local directories, and the place of each under a host's `$WORKSPACE_DIR`.

    A list puts each directory under its own name. A dict gives the subpaths, where
    "" is the workspace itself. `env` is kept for launchers; it is never synced.
    """

    def __init__(
        self,
        dirs: Iterable[StrPath] | Mapping[Any, StrPath] | StrPath | None = None,
        env: Any = None,
    ) -> None:
        if isinstance(dirs, str | os.PathLike):
            dirs = [dirs]
        self.dirs: dict[Path, str] = (
            {Path(local): os.fspath(remote) for local, remote in dirs.items()}
            if isinstance(dirs, Mapping)
            else {Path(local): os.path.basename(os.path.abspath(local)) for local in dirs or ()}
        )
        self.env = env

    @classmethod
    def null(cls) -> Workspace:
        """Return a workspace with nothing in it."""
        return cls()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workspace) and (self.dirs, self.env) == (other.dirs, other.env)

    def __repr__(self) -> str:
        return f"Workspace(dirs={ {str(k): v for k, v in self.dirs.items()}!r}, env={self.env!r})"


@dataclass(frozen=True)
class WorkspaceLocation:
    """The workspace's directory on a host: a fixed path, or one named by a variable there."""

    path: str | None = None
    variable: str | None = None

    @staticmethod
    def Constant(path: StrPath) -> WorkspaceLocation:
        return WorkspaceLocation(path=os.fspath(path))

    @staticmethod
    def FromEnvVar(var: str) -> WorkspaceLocation:
        return WorkspaceLocation(variable=var)

    def resolve(self) -> Path:
        """Return the directory as this process sees it."""
        path = self.path or os.environ.get(self.variable or "")
        if not path:
            raise RuntimeError(
                f"${self.variable} is not set on {os.uname().nodename}, so there is nowhere to "
                "sync to. Set it in the worker's environment, or pass remote_dir=."
            )
        return Path(path).expanduser().resolve()


@dataclass(frozen=True)
class WorkspaceShape:
    """Which ranks share a directory. Accepted only: the ranks' own paths decide that."""

    dimension: str | None = None

    @staticmethod
    def shared(label: str) -> WorkspaceShape:
        return WorkspaceShape(label)

    @staticmethod
    def exclusive() -> WorkspaceShape:
        return WorkspaceShape()


@dataclass(frozen=True)
class RemoteWorkspace:
    """A location together with the shape that shares it."""

    location: WorkspaceLocation
    shape: WorkspaceShape = WorkspaceShape()

    Constant = staticmethod(WorkspaceLocation.Constant)
    FromEnvVar = staticmethod(WorkspaceLocation.FromEnvVar)

    def resolve(self) -> Path:
        return self.location.resolve()
