"""Turn objects into a pickle and out-of-band buffers, and back.

Threading: any thread, and re-entrant: a reducer may itself call `dumps`.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

from . import _arrays, _by_value, _stateless

Reducer = Callable[[Any], Any]

_OUT_OF_BAND_FROM = 16 << 10
_SPLIT_FROM = 128 << 10
# A body is a pickle, which starts with 0x80, or this: zero, and how many trailing buffers hold it.
_SPLIT = struct.Struct("<BI")
_MAX_KNOWN_CLASSES = 2048
_STATELESS_MODULES = {"builtins", "collections", "_collections", "dataclasses", "types", "typing"}

_CLOUD_REDUCERS: dict[type, Reducer] = cloudpickle.Pickler.dispatch_table.maps[0]
_cloud_override = cloudpickle.Pickler.reducer_override

_added: dict[type, Reducer] = {}
_known: dict[type, Reducer | None] = {}  # a cache; None leaves the class to pickle


def add_reducer(cls: type, reducer: Reducer) -> None:
    """Pickle instances of exactly `cls` with `reducer`, which returns what `__reduce__` would."""
    _added[cls] = reducer
    _known.pop(cls, None)


def _find_reducer(cls: type) -> Reducer | None:
    if cls in _added:
        return _added[cls]
    if cls is CodeType:
        return _by_value.reduce_code
    module = cls.__module__
    if module == "numpy" and cls.__name__ == "ndarray":
        return _arrays.reduce_array
    if module in ("torch", "torch.nn.parameter") and cls.__name__ in ("Tensor", "Parameter"):
        return _arrays.reduce_tensor
    return _CLOUD_REDUCERS.get(cls)


def _importable(obj: Any) -> bool:
    """Recognise the common case of cloudpickle's much slower test."""
    name = obj.__module__
    return (
        type(name) is str
        and name != "__main__"
        and getattr(sys.modules.get(name), "__dict__", {}).get(obj.__qualname__) is obj
        and not cloudpickle.list_registry_pickle_by_value()
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A reusable pickler that collects its output in `chunks` and `buffers`."""

    dispatch_table = copyreg.dispatch_table  # a real dict is much faster than cloudpickle's chain

    def __init__(self) -> None:
        # pickle hands a large bytes object to `write` as it is, so chunks are not copies.
        self.chunks: list[bytes] = []
        buffers: list[memoryview] = []
        self.buffers = buffers

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) < _OUT_OF_BAND_FROM:
                return True
            buffers.append(view)
            return False

        super().__init__(SimpleNamespace(write=self.chunks.append), 5, keep_in_band)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        try:
            reducer = _known[cls]
        except KeyError:
            if cls is FunctionType or issubclass(cls, type):
                return NotImplemented if _importable(obj) else self._reduce_definition(obj)
            if len(_known) >= _MAX_KNOWN_CLASSES:
                _known.clear()
            reducer = _known[cls] = _find_reducer(cls)
        return NotImplemented if reducer is None else reducer(obj)

    def _reduce_definition(self, obj: Any) -> Any:
        if type(obj) is not FunctionType and obj.__module__ == "__main__":
            return _stateless.reduce_once(obj, _pickle_stateless) or self._reduce_by_value(obj)
        return self._reduce_by_value(obj)

    def _reduce_by_value(self, obj: Any) -> Any:
        reduced = _cloud_override(self, obj)
        if type(obj) is not FunctionType and reduced is not NotImplemented and len(reduced) == 6:
            return _by_value.with_revision(obj, reduced)
        return reduced


class _StatelessPickler(_Pickler):
    """Pickles one class on its own, and raises `Stateful` if the result could go stale."""

    seal: _stateless.Seal

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or issubclass(cls, type):
            reduced = self._reduce_by_value(obj)
            # Built-in types such as NoneType are reduced too, but without state.
            if reduced is not NotImplemented and len(reduced) == 6:
                self.seal.include(obj)
            return reduced
        if cls.__module__.partition(".")[0] not in _STATELESS_MODULES and not isinstance(obj, Enum):
            raise _stateless.Stateful
        return super().reducer_override(obj)


def _pickle_stateless(cls: type, seal: _stateless.Seal) -> bytes:
    pickler = _StatelessPickler()
    pickler.seal = seal
    _dump(pickler, cls)
    return b"".join(pickler.chunks)


_dump = pickle.Pickler.dump
_loads = pickle.loads
_spare: list[tuple[_Pickler, list[bytes], list[memoryview], dict[int, Any]]] = []


def dumps(obj: object) -> tuple[bytes, list[memoryview] | None]:
    """Pickle `obj`. The buffers are flat byte views that may alias the caller's memory."""
    try:
        kit = _spare.pop()
    except IndexError:
        fresh = _Pickler()
        kit = fresh, fresh.chunks, fresh.buffers, fresh.globals_ref
    pickler, chunks, buffers, shared_globals = kit
    _dump(pickler, obj)
    body = chunks.pop()
    if chunks or len(body) > 4096:
        # This pickler is dropped: its memo has grown, and would be slow to clear ever after.
        return _gather([*chunks, body], buffers)
    taken = None
    if buffers:
        taken = buffers.copy()
        buffers.clear()
    if shared_globals:
        shared_globals.clear()
    pickler.clear_memo()
    _spare.append(kit)
    return body, taken


def _gather(
    chunks: list[bytes], buffers: list[memoryview]
) -> tuple[bytes, list[memoryview] | None]:
    """Move a long pickle into buffers too, so that it travels as bulk data."""
    if sum(map(len, chunks)) < _SPLIT_FROM:
        return b"".join(chunks), buffers or None
    pieces: list[bytes] = []
    start = 0
    for index, chunk in enumerate(chunks):
        if len(chunk) >= _SPLIT_FROM:
            pieces += b"".join(chunks[start:index]), chunk
            start = index + 1
    pieces.append(b"".join(chunks[start:]))
    views = [memoryview(piece) for piece in pieces if piece]
    return _SPLIT.pack(0, len(views)), buffers + views


class _Pieces(io.RawIOBase):
    """Reads several views as one file. pickle fills a large bytes object straight from it."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self._pieces = deque(pieces)

    def readinto(self, target: Any) -> int:
        target = memoryview(target)
        filled = 0
        while self._pieces and filled < len(target):
            piece = self._pieces.popleft()
            count = min(len(piece), len(target) - filled)
            target[filled : filled + count] = piece[:count]
            filled += count
            if count < len(piece):
                self._pieces.appendleft(piece[count:])
        return filled


def loads(body: bytes | bytearray | memoryview, buffers: Sequence[memoryview] | None = None) -> Any:
    """Rebuild what `dumps` produced. Tensors and arrays use the writable `buffers` in place."""
    if buffers is None:
        return _loads(body)
    if body[0]:
        return _loads(body, buffers=buffers)
    first = len(buffers) - _SPLIT.unpack(body)[1]
    return pickle.load(_Pieces(buffers[first:]), buffers=buffers[:first])
