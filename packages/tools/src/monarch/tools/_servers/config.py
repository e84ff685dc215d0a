"""The options of `commands.create`, and their defaults.

Threading: plain values.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from monarch.code_sync import Workspace
from monarch.tools._servers.component import proc_mesh
from monarch.tools._servers.torchx import scheduler_factories

__all__ = ["NOT_SET", "Config", "UnnamedAppDef", "component_fn", "config", "scheduler_factories"]

NOT_SET = "__NOT_SET__"


@dataclass
class UnnamedAppDef:
    """A TorchX app without its name, which `create` supplies."""

    roles: list[Any] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass
class Config:
    """`scheduler_args` are TorchX's run options, and `appdef` is what a component returned."""

    scheduler: str = NOT_SET
    scheduler_args: dict[str, Any] = field(default_factory=dict)
    workspace: Workspace | str | None = None
    dryrun: bool = False
    appdef: Any = field(default_factory=UnnamedAppDef)


def config(scheduler: str, workspace: Workspace | str | None = None) -> Config:
    """Return a configuration for `scheduler`, to be filled in."""
    return Config(scheduler=scheduler, workspace=workspace)


def component_fn(scheduler: str) -> Callable[..., Any]:
    """Return the component that describes a server on `scheduler`."""
    return proc_mesh
