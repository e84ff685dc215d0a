"""Keep classes and code that travel by value well behaved.

cloudpickle gives a class one identity in each process, but overwrites its attributes and its
methods' globals every time it arrives: a reply that mentions a class from the script would cut
that class off from the script's globals, and each message would reset a worker's class state.
Here the defining process numbers the class's revisions, and only a newer one is applied.

Threading: any thread. Two threads may apply the same revision at once, which is harmless.
"""

from __future__ import annotations

import linecache
import marshal
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

_defined_here: WeakKeyDictionary[type, tuple[int, int]] = WeakKeyDictionary()  # print, revision
_received: WeakKeyDictionary[type, int] = WeakKeyDictionary()  # revision

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAX_PARTS = 20_000
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def with_revision(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap cloudpickle's reduction of a class so that its state is applied only when new."""
    make, args, state, _, _, set_state = reduced
    revision = _received.get(cls)
    if revision is None:
        fingerprint = _fingerprint(state, cls.__module__)
        last, revision = _defined_here.get(cls, (fingerprint, 0))
        revision += fingerprint != last
        _defined_here[cls] = fingerprint, revision
    return make, args, (state, revision, set_state), None, None, _apply_revision


def _apply_revision(cls: type, packed: tuple[Any, int, Callable[[type, Any], object]]) -> None:
    state, revision, set_state = packed
    if cls not in _defined_here and revision > _received.get(cls, -1):
        set_state(cls, state)
        _received[cls] = revision


def _fingerprint(state: object, module: str) -> int:
    """Hash a class's attributes and the globals and closures that its methods use."""
    marks: list[object] = []
    seen: set[int] = set()
    parts: list[Any] = [state]
    for part in parts:  # grows as we go
        kind = type(part)
        if kind in ATOMS:
            # Numbers as text, because 1, 1.0 and True hash alike, and so do -1 and -2.
            marks.append(part if kind in (str, bytes) else hex(part) if kind is int else repr(part))
        elif id(part) not in seen and len(parts) < _MAX_PARTS:
            seen.add(id(part))
            inner = _parts_of(part, module)
            marks.append((id(kind), len(inner)) if inner else _stamp(part))
            parts += inner
    return hash(tuple(marks))


def _stamp(part: Any) -> object:
    kind = type(part)
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return id(kind)
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray" and part.nbytes <= 1 << 20:
        return part.tobytes()
    if kind.__module__.startswith("torch") and hasattr(kind, "_version"):
        return id(part), part.is_inference() or part._version
    return id(part)


def _parts_of(part: Any, module: str) -> list[Any]:
    kind = type(part)
    if issubclass(kind, dict):
        # copyreg caches __slotnames__ on a class when an instance is first pickled.
        pairs = list(dict.items(part))
        return [
            x for k, v in pairs if not (type(k) is str and k == "__slotnames__") for x in (k, v)
        ]
    if issubclass(kind, list | tuple | set | frozenset):
        return list(part)
    if kind is FunctionType:
        inner = [part.__code__, part.__defaults__, part.__kwdefaults__, *(part.__closure__ or ())]
        if part.__globals__.get("__name__") == module:
            inner += [part.__globals__.get(name) for name in names_in(part.__code__)]
        return inner
    if kind is CellType:
        try:
            return [part.cell_contents]
        except ValueError:
            return []
    if kind is property:
        return [part.fget, part.fset, part.fdel]
    if kind is classmethod or kind is staticmethod:
        return [part.__func__]
    if issubclass(kind, type):
        return []
    try:
        attributes = list(object.__getattribute__(part, "__dict__").values())
    except AttributeError:
        return []
    if kind.__module__ in (module, "argparse", "types"):
        return attributes
    # A library's object has changing internals; follow only a function that it wraps.
    return [x for x in attributes if type(x) is FunctionType and x.__module__ == module]


def names_in(code: CodeType) -> list[str]:
    nested = (const for const in code.co_consts if type(const) is CodeType)
    return [*code.co_names, *(name for inner in nested for name in names_in(inner))]


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    """Keep what remote tracebacks need: the file's name, and source that is only in memory.

    Some releases of cloudpickle drop the name, and Jupyter and the REPL have no file.
    """
    filename = code.co_filename
    entry: Any = linecache.cache.get(filename)
    if entry is None:  # the REPL of Python 3.13 has a cache of its own
        key = filename, code.co_qualname, code.co_firstlineno
        entry = getattr(linecache, "_interactive_cache", {}).get(key)
    in_memory = entry and len(entry) == 4 and entry[1] is None and filename != "<string>"
    constants = None
    try:
        data = marshal.dumps(code)
    except ValueError:  # generated code can hold any object as a constant
        data, constants = marshal.dumps(code.replace(co_consts=())), code.co_consts
    return _rebuild_code, (_PYTHON, data, constants, entry[2] if in_memory else None)


def _rebuild_code(
    python: str, data: bytes, constants: tuple[Any, ...] | None, lines: list[str] | None
) -> CodeType:
    if python != _PYTHON:
        raise RuntimeError(
            f"Code sent from Python {python} cannot run on Python {_PYTHON}. Use one version on "
            "every host, or move the code to a module that both sides can import."
        )
    code: CodeType = marshal.loads(data)
    if lines is not None:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code if constants is None else code.replace(co_consts=constants)
