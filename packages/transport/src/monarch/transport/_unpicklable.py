"""Find the part of an object that cannot be pickled, for error messages. Any thread."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from ._serialize import dumps

_MAX_DEPTH = 30


def unpicklable_part(obj: object, name: str = "") -> str | None:
    """Return a path such as "config['db'].lock (a _thread.lock)", or None if `obj` pickles.

    `name` is what to call `obj` itself at the start of the path.
    """
    if _pickles(obj):
        return None
    path, culprit = _descend(obj, name, {id(obj): obj}, _MAX_DEPTH) or (name, obj)
    kind = type(culprit)
    label = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        label = f"{kind.__module__}.{label}"
    return f"{path} (a {label})" if path else f"a {label}"


def _pickles(obj: object) -> bool:
    try:
        dumps(obj)
    except Exception:
        return False
    return True


def _descend(
    obj: object, path: str, seen: dict[int, object], depth: int
) -> tuple[str, object] | None:
    """Return the culprit under `obj`, or None if `obj` fails only through a part already seen."""
    children: list[tuple[str, object]] = []
    if depth:
        with suppress(Exception):  # a user's container may raise anything
            children.extend(_children(obj))
    cyclic = False
    for step, child in children:
        if _pickles(child):
            continue
        if id(child) not in seen:
            seen[id(child)] = child
            if found := _descend(child, path + step, seen, depth - 1):
                return found
        cyclic = True
    return None if cyclic else (path, obj)


def _children(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, Mapping):
        for key, value in obj.items():
            yield f"[{key!r}]", value
            yield ".<a key>", key
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(obj))
    elif isinstance(obj, set | frozenset):
        yield from ((".<an element>", item) for item in obj)
    elif isinstance(obj, MethodType):
        yield ".__self__", obj.__self__
        yield "", obj.__func__
    elif isinstance(obj, classmethod | staticmethod):
        yield "", obj.__func__
    elif isinstance(obj, property):
        yield from (("", accessor) for accessor in (obj.fget, obj.fset, obj.fdel))
    elif isinstance(obj, partial):
        yield from ((f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif isinstance(obj, FunctionType):
        for name in _globals_in(obj.__code__):
            yield f".<global {name}>", obj.__globals__.get(name)
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield f".<closure variable {name}>", cell.cell_contents
        yield ".__defaults__", obj.__defaults__
        yield ".__kwdefaults__", obj.__kwdefaults__
    if isinstance(obj, type):
        yield from ((f".{k}", v) for k, v in vars(obj).items() if k != "_abc_impl")
        yield from (("", base) for base in obj.__bases__)
        return
    state = object.__getstate__(obj) if hasattr(obj, "__slots__") else getattr(obj, "__dict__", {})
    for attributes in state if isinstance(state, tuple) else (state,):
        yield from ((f".{name}", value) for name, value in (attributes or {}).items())
    yield ".__class__", type(obj)


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)
