"""Find what other packages have registered in the `monarch.*` entry-point groups.

Every new proc asks, and importing `importlib.metadata` would cost each one more time and memory
than the rest of its start-up. So this reads the standard `entry_points.txt` files itself, and
remembers each directory until it changes. A template that calls `entries` answers for its forks.

Threading: any thread. Two may scan or load the same thing at once, with the same result.
"""

from __future__ import annotations

import os
import sys
import warnings
from importlib import import_module
from typing import Any, NamedTuple


class PluginError(ImportError):
    """An installed plugin could not be loaded."""


class Entry(NamedTuple):
    group: str
    name: str
    value: str
    distribution: str

    def load(self) -> Any:
        try:
            return resolve(self.value)
        except Exception as error:
            raise PluginError(
                f"The plugin {self.name!r} ({self.value}, from {self.distribution}) failed to "
                f"load: {type(error).__name__}: {error}. Repair or uninstall that package."
            ) from error


_scanned: dict[str, tuple[int, dict[str, list[Entry]]]] = {}
_members: dict[str, Any] = {}


def resolve(reference: str) -> Any:
    """Import "module" or "module:attribute"."""
    module, _, path = reference.partition(":")
    found: Any = import_module(module)
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


def _parse(text: str, distribution: str) -> list[Entry]:
    found, group = [], ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            group = line.strip("[] ")
        elif group.startswith("monarch.") and "=" in line and not line.startswith(("#", ";")):
            name, _, value = line.partition("=")
            value = value.partition("[")[0].replace(" ", "")
            found.append(Entry(group, name.strip(), value, distribution))
    return found


def _distributions(directory: str) -> dict[str, list[Entry]]:
    try:
        directory = os.path.abspath(directory)
        changed = os.stat(directory).st_mtime_ns
        if (known := _scanned.get(directory)) and known[0] == changed:
            return known[1]
        names = sorted(os.listdir(directory))
    except OSError:
        return {}
    found = {}
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            distribution = name.rpartition(".")[0].partition("-")[0].lower().replace("_", "-")
            try:
                with open(os.path.join(directory, name, "entry_points.txt"), "rb") as file:
                    text = file.read().decode(errors="replace")
            except OSError:
                continue
            found[distribution] = _parse(text, distribution) if "[monarch." in text else []
    _scanned[directory] = changed, found
    return found


def all_entries(group: str) -> list[Entry]:
    """Every entry of `group`, in `sys.path` order, whether or not names repeat."""
    installed: dict[str, list[Entry]] = {}
    for directory in list(sys.path):
        for distribution, found in _distributions(directory).items():
            installed.setdefault(distribution, found)
    return [entry for found in installed.values() for entry in found if entry.group == group]


def entries(group: str) -> dict[str, Entry]:
    """The entries of `group` by name, none of them loaded. The first on `sys.path` wins."""
    by_name: dict[str, Entry] = {}
    for entry in all_entries(group):
        by_name.setdefault(entry.name, entry)
    return by_name


def member(owner: str, name: str) -> Any:
    """Load what `monarch.api` registers as "owner.name", such as "ProcMesh.activate".

    For a class, that is a function taking the object first. Raises AttributeError if there is
    none, naming the extra that supplies it if one does.
    """
    key = f"{owner}.{name}"
    if key not in _members:
        entry = None if name.startswith("__") else entries("monarch.api").get(key)
        if entry is None:
            from monarch._core.extras import advice

            raise AttributeError(advice(key) or f"{owner!r} object has no attribute {name!r}")
        _members[key] = entry.load()
    return _members[key]


def run_proc_hooks() -> None:
    """Call each `monarch.proc_hooks` entry. One that fails is reported, and the rest run."""
    for entry in all_entries("monarch.proc_hooks"):
        try:
            entry.load()()
        except Exception as error:
            report(entry, error)


def report(entry: Entry, error: Exception) -> None:
    cause = error.__cause__ if isinstance(error, PluginError) else error
    warnings.warn(
        f"Skipping the {entry.group} plugin {entry.name!r} from {entry.distribution}: "
        f"{type(cause).__name__}: {cause}",
        RuntimeWarning,
        stacklevel=2,
    )
