"""Serve Monarch's other import paths from tables, so that our tree need not mirror them.

A table maps a module's name to its rows, `{"Actor": "monarch.actor:Actor"}`. The row `"*"` names
a module that supplies every other name. Tables come from the `monarch.aliases` entry points and
merge per module; parents are made up as needed. A real file always wins over a table.

Threading: the import system's locks cover creation. An alias module caches nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module, util
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from monarch._core import extras, plugins
from monarch._core.alias_table import ALIASES

Table = Mapping[str, Mapping[str, str]]

_loaded: dict[plugins.Entry, Table] = {}


def _read(entry: plugins.Entry) -> Table:
    """Run a table's module without the packages around it, which may import torch."""
    module_name, _, attribute = entry.value.partition(":")
    top, *parts = module_name.split(".")
    package = sys.modules.get(top)
    spec = util.find_spec(top)
    path = getattr(package, "__path__", None) or (spec and spec.submodule_search_locations)
    for part in parts:
        spec = PathFinder.find_spec(part, path) if path else None
        path = spec and spec.submodule_search_locations
    if not parts or spec is None or spec.loader is None:
        table: Table = entry.load()
    else:
        module = ModuleType(module_name)
        module.__package__ = module_name.rpartition(".")[0]
        exec(spec.loader.get_code(spec.name), vars(module))  # type: ignore[attr-defined]
        table = getattr(module, attribute)
    return table


def _tables() -> list[Table]:
    tables: list[Table] = [ALIASES]
    for entry in plugins.all_entries("monarch.aliases"):
        if entry not in _loaded:
            try:
                _loaded[entry] = {name: dict(rows) for name, rows in _read(entry).items()}
            except Exception as error:
                _loaded[entry] = {}
                plugins.report(entry, error)
        tables.append(_loaded[entry])
    return tables


def rows_of(module: str) -> list[tuple[str, str]]:
    return [row for table in _tables() for row in table.get(module, {}).items()]


def module_names() -> set[str]:
    """Every module that some table lists."""
    return {name for table in _tables() for name in table}


def _serves(name: str) -> bool:
    return any(listed == name or listed.startswith(f"{name}.") for listed in module_names())


class AliasModule(ModuleType):
    """Forwards reads, writes and deletes to the real home of each name."""

    __rows__: list[tuple[str, str]]

    def _home(self, name: str) -> tuple[Any, str] | None:
        if name.startswith("__"):
            return None
        for alias, target in self.__rows__:
            if alias == name:
                module, _, path = target.partition(":")
                if not path:
                    import_module(module)
                    module, _, path = module.rpartition(".")
                holder, _, attribute = path.rpartition(".")
                return plugins.resolve(f"{module}:{holder}"), attribute
        sources = [import_module(target) for alias, target in self.__rows__ if alias == "*"]
        having = [source for source in sources if hasattr(source, name)]
        return ((having or sources)[0], name) if sources else None

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            names = {alias for alias, _ in self.__rows__}
            for alias, target in self.__rows__:
                if alias == "*":
                    names.update(getattr(import_module(target), "__all__", ()))
            return sorted(name for name in names if not name.startswith(("_", "*")))
        home = self._home(name)
        if home and hasattr(*home):
            return getattr(*home)
        if not name.startswith("__") and _serves(f"{self.__name__}.{name}"):
            return import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, AliasModule) and value.__name__ == f"{self.__name__}.{name}":
            # The import system is binding a child, which must not hide a row of the same name.
            if name not in dict(self.__rows__):
                super().__setattr__(name, value)
        elif home := self._home(name):
            setattr(*home, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in vars(self) and (home := self._home(name)):
            delattr(*home)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.__name__,)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = AliasModule(spec.name, "An import path of Monarch's, served from an alias table.")
        module.__rows__ = rows_of(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code to run."""


def find_spec(name: str) -> ModuleSpec | None:
    """Called for a `monarch.*` module that has no file."""
    if _serves(name):
        loader: Any = _Loader()
        return ModuleSpec(name, loader, origin="alias", is_package=True)
    # A top-level name that a plugin supplies is installed; it just is no module.
    installed = name.removeprefix("monarch.") in plugins.entries("monarch.api")
    if not installed and (advice := extras.advice(name)):
        raise ModuleNotFoundError(advice, name=name)
    return None
