"""Convert between raw addresses and memoryviews, and copy without holding the GIL.

Threading: everything here may be called from any thread.
"""

from __future__ import annotations

import ctypes
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)

# Below this, giving up the GIL costs more than holding it for the copy.
_LONG_COPY = 4 << 20


class _Window(ctypes.Array[ctypes.c_char]):
    """All memory from some address on. One type serves every size, as types are slow to make."""

    _type_ = ctypes.c_char
    _length_ = 1 << 62
    owner: object


class _PyBuffer(ctypes.Structure):
    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 10))


# Prototypes of our own: setting argtypes on ctypes.pythonapi would affect other libraries.
_get_buffer = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.py_object, ctypes.POINTER(_PyBuffer), ctypes.c_int
)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(
    ("PyBuffer_Release", ctypes.pythonapi)
)


def view_at(address: int, nbytes: int, owner: object) -> memoryview:
    """Return writable bytes at `address`. `owner` lives as long as any view derived from them."""
    window = _Window.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:nbytes]


def address_of(buffer: Any) -> int:
    """Return where a contiguous buffer starts. It may be read-only."""
    exported = _PyBuffer()
    _get_buffer(buffer, exported, 0)
    address: int = exported.buf or 0
    _release_buffer(exported)
    return address


def copy_into(target: memoryview, source: memoryview) -> None:
    """Copy one flat byte view over another of the same length."""
    nbytes = len(source)
    if nbytes < _LONG_COPY or nbytes != len(target) or target.readonly:
        target[:] = source
    else:
        ctypes.memmove(address_of(target), address_of(source), nbytes)


def size_class(nbytes: int) -> int:
    """Round up by at most a quarter, so that similar sizes can reuse one block."""
    step = 1 << max(nbytes.bit_length() - 3, 16)
    return max(-(-nbytes // step), 1) * step
