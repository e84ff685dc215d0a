"""Drive a mesh of processes from one Python program.

Start with `monarch.actor`. Importing this package loads nothing else: its names, and those that
plugins add, are imported on first use.
"""

from __future__ import annotations

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from pkgutil import extend_path as _extend_path
from types import ModuleType as _ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

    from monarch._core.shape import Shape
    from monarch._core.shape import Slice as NDSlice
    from monarch.actor import Future as ActorFuture
    from monarch.config import (
        clear_runtime_config,
        configure,
        configured,
        get_global_config,
        get_runtime_config,
    )
    from monarch.tracing import trace

__version__ = "0.1.0"
__all__ = [
    "ActorFuture",
    "NDSlice",
    "Shape",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "trace",
]

_HOMES = {name: f"monarch.config:{name}" for name in __all__} | {
    "ActorFuture": "monarch.actor:Future",
    "NDSlice": "monarch._core.shape:Slice",
    "Shape": "monarch._core.shape:Shape",
    "trace": "monarch.tracing:trace",
}


def _without_torchmonarch(portions: list[str]) -> list[str]:
    """Warn if Meta's package shares our name here, and keep its files out where we can."""
    kept = []
    for portion in portions:
        site = _os.path.dirname(portion)
        clash = _os.path.isdir(_os.path.join(portion, "_src")) and any(
            name.startswith("torchmonarch") for name in _os.listdir(site)
        )
        if clash:
            import warnings

            warnings.warn(
                f"torchmonarch is installed in {site}, and both it and monarch-mesh provide "
                "`import monarch`. Uninstall both and reinstall one, or give each its own "
                "environment.",
                RuntimeWarning,
                stacklevel=2,
            )
        if not clash or portion == portions[0]:
            kept.append(portion)
    return kept


# Each distribution ships its own part of this package.
__path__ = _without_torchmonarch(list(_extend_path(__path__, __name__)))


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        plugins = _import_module("monarch._core.plugins")
        if name in _HOMES:
            return globals().setdefault(name, plugins.resolve(_HOMES[name]))
        if entry := plugins.entries("monarch.api").get(name):
            return globals().setdefault(name, entry.load())
        from importlib.util import find_spec

        # For a name whose package is absent, this raises an error that names the extra.
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _plugin_names() -> list[str]:
    entries = _import_module("monarch._core.plugins").entries("monarch.api")
    return [name for name in entries if "." not in name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_plugin_names()} - {"TYPE_CHECKING", "annotations"})


class _Package(_ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Some top-level functions share a name with a module; importing it must not hide them.
        is_child = isinstance(value, _ModuleType) and value.__name__ == f"{__name__}.{name}"
        if not (is_child and type(value) is not _ModuleType and name in _plugin_names()):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_module, (__name__,)


class _AliasFinder:
    """Last on `sys.meta_path`, so it hears only of modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("monarch.") or name.startswith("monarch._core."):
            return None
        from monarch._core.aliases import find_spec

        return find_spec(name)


_sys.modules[__name__].__class__ = _Package
_sys.meta_path.append(_AliasFinder())
