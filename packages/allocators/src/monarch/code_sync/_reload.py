"""Re-import, in place, the loaded modules whose source has changed.

No import hook runs, so that procs which never sync pay nothing. A module's state
is noted just before a sync. One that was edited earlier than that is recognised
by its bytecode no longer matching.

Threading: one service thread a proc. Actors keep running meanwhile.
"""

import importlib
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType

_Stamp = tuple[int, int, int]

_loaded_from: dict[str, _Stamp | None] = {}  # None: from some earlier state of the file


def _sources() -> Iterator[tuple[str, ModuleType, os.stat_result]]:
    # sys.modules lists a module after those it imports, which is the order to reload in.
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("monarch", "__main__"):
            continue
        # A lazy module would import its whole package on any attribute access.
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if spec is not None and spec.name == name and (spec.origin or "").endswith(".py"):
            try:
                status = os.stat(spec.origin)
            except OSError:
                continue
            yield name, module, status


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_mtime_ns, status.st_size, status.st_ino


def _process_start() -> float:
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _bytecode(module: ModuleType) -> str:
    return (module.__spec__ and module.__spec__.cached) or ""


def _compiled_from(module: ModuleType, source: os.stat_result) -> bool:
    try:
        with open(_bytecode(module), "rb") as file:
            seconds, size = struct.unpack("<8xII", file.read(16))
            newer = os.fstat(file.fileno()).st_mtime_ns >= source.st_mtime_ns
    except (OSError, struct.error):
        return False
    return newer and (seconds, size) == (int(source.st_mtime) % 2**32, source.st_size % 2**32)


def note_modules() -> None:
    """Remember the state of each module not seen before."""
    started = _process_start()
    for name, module, status in _sources():
        if name not in _loaded_from:
            current = status.st_mtime < started or _compiled_from(module, status)
            _loaded_from[name] = _stamp(status) if current else None


def reload_changed() -> list[str]:
    """Reload what changed, and return the names. A module that raises is tried again next time."""
    importlib.invalidate_caches()
    note_modules()
    reloaded = []
    for name, module, status in list(_sources()):
        if _loaded_from.get(name, _stamp(status)) != _stamp(status):
            with suppress(OSError):
                os.unlink(_bytecode(module))
            importlib.reload(module)
            _loaded_from[name] = _stamp(status)
            reloaded.append(name)
    return reloaded
