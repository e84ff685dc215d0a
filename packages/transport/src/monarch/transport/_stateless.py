"""Pickle a script's plain data classes once, not in every message.

Sending a dataclass, enum or named tuple by value costs several round trips' worth of time. When
such a class uses no variable of the script, its pickle cannot differ until an attribute is
rebound, so the bytes are kept, and a receiver that has seen them does not read them again.

Threading: any thread. A race only repeats work.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from enum import Enum
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from ._by_value import ATOMS, names_in

_MAX_CLASSES = 512
_ABSENT = object()
# Descriptions that the standard library attaches to a class and does not change afterwards.
_METADATA = frozenset(
    """__annotations__ __dataclass_fields__ __dataclass_params__ __orig_bases__ __parameters__
    __slots__ __slotnames__ __type_params__ _abc_impl _field_defaults _member_map_ _member_names_
    _unhashable_values_ _unhashable_values_map_ _hashable_values_ _value2member_map_""".split()  # noqa: SIM905
)
_GENERATED = ("__create_fn__.", "_recursive_repr.", "recursive_repr.", "namedtuple.")
_DESCRIPTORS = frozenset(
    {"_tuplegetter", "getset_descriptor", "member_descriptor", "method_descriptor"}
    | {"builtin_function_or_method", "wrapper_descriptor", "classmethod", "staticmethod"}
    | {"property"}
)


class Stateful(Exception):
    """The class holds or uses something that can change, or that has an identity."""


class Seal:
    """A class's pickle, and the bindings that must stay as they were for it to be current."""

    def __init__(self) -> None:
        self._classes: list[tuple[Any, list[Any]]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self.reduced: tuple[Any, ...] = ()

    def include(self, definition: Any) -> None:
        """Note a class or function that goes into the pickle by value."""
        if type(definition) is not FunctionType:
            attributes = vars(definition)
            for name, value in list(attributes.items()):
                if name not in _METADATA:
                    _require_constant(value)
            self._classes.append((attributes, list(attributes.values())))
            return
        scope, code = definition.__globals__, definition.__code__
        if code.co_qualname.startswith(_GENERATED) or "_tuple_new" in scope:
            return  # written by dataclasses or namedtuple
        for name in names_in(code):
            value = scope.get(name, _ABSENT)
            if value is not _ABSENT and not isinstance(value, ModuleType | type | FunctionType):
                raise Stateful
            self._globals.append((scope, name, value))
        if set(code.co_freevars) - {"__class__"} or definition.__dict__:
            raise Stateful
        _require_constant((definition.__defaults__, *(definition.__kwdefaults__ or {}).values()))

    def is_current(self) -> bool:
        for attributes, values in self._classes:
            now = list(attributes.values())
            if len(now) != len(values) or not all(map(is_, now, values)):
                return False
        return all(scope.get(name, _ABSENT) is value for scope, name, value in self._globals)


def _require_constant(value: Any) -> None:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        for item in value:
            _require_constant(item)
    elif issubclass(kind, Enum):
        _require_constant(value._value_)
    elif not (
        kind in ATOMS
        or kind is FunctionType
        or issubclass(kind, type)
        or kind.__name__ in _DESCRIPTORS
    ):
        raise Stateful


_seals: dict[type, Seal | None] = {}
_opened: dict[bytes, type] = {}


def reduce_once(cls: type, pickle_into: Callable[[type, Seal], bytes]) -> tuple[Any, ...] | None:
    """Return a reduction that reuses the class's pickle, or None if the class is stateful."""
    if cls in _seals:
        seal = _seals[cls]
        if seal is None or seal.is_current():
            return None if seal is None else seal.reduced
    if len(_seals) >= _MAX_CLASSES:
        _seals.clear()
    seal = Seal()
    try:
        seal.reduced = _open, (os.urandom(12), pickle_into(cls, seal))
    except Exception:  # if it cannot be pickled at all, the ordinary route will say why
        _seals[cls] = None
        return None
    _seals[cls] = seal
    return seal.reduced


def _open(token: bytes, data: bytes) -> type:
    cls = _opened.get(token)
    if cls is None:
        if len(_opened) >= _MAX_CLASSES:
            _opened.clear()
        cls = _opened[token] = pickle.loads(data)
    return cls
