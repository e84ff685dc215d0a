"""Lend warm private memory for incoming payloads.

Touching a fresh page costs ten times as much as copying over a used one, so blocks are reused.

Threading: any thread. Blocks come back from finalisers, which can interrupt any code, so the
pool takes no lock and relies on single list and dict operations being atomic.
"""

from __future__ import annotations

import mmap
from contextlib import suppress

from ._memory import address_of, size_class, view_at

_POOLED_FROM = 128 << 10  # malloc already recycles anything smaller
_MAX_IDLE_BYTES = 512 << 20
_MAX_IDLE_PER_SIZE = 256

_idle: dict[int, list[tuple[mmap.mmap, int]]] = {}


class _Loan:
    __slots__ = ("block", "size")

    def __init__(self, size: int, block: tuple[mmap.mmap, int]) -> None:
        self.size = size
        self.block = block

    def __del__(self) -> None:
        # Module globals may be gone when the interpreter is exiting.
        if _idle is not None and _give_back is not None:
            _give_back(self.size, self.block)


def _give_back(size: int, block: tuple[mmap.mmap, int]) -> None:
    if size > _MAX_IDLE_BYTES:
        return
    # Reinserting keeps the sizes in order of last use, so the stalest are evicted first.
    blocks = _idle[size] = _idle.pop(size, [])
    if len(blocks) < _MAX_IDLE_PER_SIZE:
        blocks.append(block)
    shelves = _idle.copy().items()
    excess = sum(each * len(shelf) for each, shelf in shelves) - _MAX_IDLE_BYTES
    for each, shelf in shelves:
        while excess > 0 and shelf:
            del shelf[:1]
            excess -= each


def take_buffer(nbytes: int) -> memoryview:
    """Return writable memory with arbitrary contents.

    It is reused once the last reference to it, through slices and tensors too, is gone.
    """
    if nbytes < _POOLED_FROM:
        return memoryview(bytearray(nbytes))
    size = size_class(nbytes)
    try:
        block = _idle[size].pop()
    except LookupError:
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes for a message: {error}") from None
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        block = memory, address_of(memory)
    return view_at(block[1], nbytes, _Loan(size, block))
