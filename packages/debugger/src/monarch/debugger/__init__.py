"""pdb and stack dumps across the ranks of a mesh.

Every proc imports this package for its start-up hook, so the names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monarch.debugger._actors import (
        DebugClient,
        DebugController,
        debug_client,
        debug_controller,
        init_debugging,
    )
    from monarch.debugger._hub import DebugSessionInfo
    from monarch.debugger._stacks import StackGroup, stacks

__all__ = [
    "DebugClient",
    "DebugController",
    "DebugSessionInfo",
    "StackGroup",
    "debug_client",
    "debug_controller",
    "init_debugging",
    "stacks",
]

_HOMES = {"DebugSessionInfo": "_hub", "StackGroup": "_stacks", "stacks": "_stacks"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_actors')}"), name)
