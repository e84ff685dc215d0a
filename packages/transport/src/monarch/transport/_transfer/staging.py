"""Stream pieces of memory through functions that take host memory only.

GPU memory passes through two pinned blocks: one is on the wire while the other is being copied.

Threading: any thread; each call has its own blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby

from .._memory import address_of, view_at
from . import cuda
from .spans import HOST, IOV_MAX, Piece, divide

BLOCK_BYTES = 8 << 20
_CALL_BYTES = 64 << 20  # few, long system calls, as each must win back the GIL from a busy actor

Mover = Callable[[list[memoryview]], None]


class _Block:
    def __init__(self) -> None:
        self._memory: memoryview | None = None
        self._events: list[cuda.Event] = []

    def part(self, batch: list[Piece]) -> memoryview:
        """Return room for `batch`, once the last copy has finished with this block."""
        self.settle()
        if self._memory is None:
            self._memory = cuda.driver.pinned(BLOCK_BYTES)
        return self._memory[: sum(piece[3] for piece in batch)]

    def start_copy(self, batch: list[Piece], to_device: bool) -> None:
        address = address_of(self.part(batch))
        pairs = []
        for piece in batch:
            run = piece[2:]
            staged = address, run[1], HOST
            pairs.append((run, staged) if to_device else (staged, run))
            address += run[1]
        self._events = cuda.driver.copy(pairs)

    def settle(self) -> None:
        events, self._events = self._events, []
        cuda.wait_for(events)


def send_pieces(pieces: Iterable[Piece], send: Mover) -> None:
    _stream(pieces, send, _download)


def receive_pieces(pieces: Iterable[Piece], receive: Mover) -> None:
    """Fill `pieces` in order. GPU copies have finished on return, also after an error."""
    _stream(pieces, receive, _upload)


def _stream(
    pieces: Iterable[Piece],
    move: Mover,
    stage: Callable[[list[list[Piece]], tuple[_Block, _Block], Mover], None],
) -> None:
    blocks = _Block(), _Block()
    try:
        for on_host, group in groupby(pieces, lambda piece: piece[4] == HOST):
            if on_host:
                for batch in divide(group, _CALL_BYTES, IOV_MAX):
                    move([view_at(address, nbytes, None) for _, _, address, nbytes, _ in batch])
            elif chunks := list(divide(group, BLOCK_BYTES)):
                stage(chunks, blocks, move)
    finally:
        for block in blocks:
            block.settle()


def _download(chunks: list[list[Piece]], blocks: tuple[_Block, _Block], send: Mover) -> None:
    blocks[0].start_copy(chunks[0], to_device=False)
    for index, chunk in enumerate(chunks):
        if index + 1 < len(chunks):
            blocks[(index + 1) % 2].start_copy(chunks[index + 1], to_device=False)
        send([blocks[index % 2].part(chunk)])


def _upload(chunks: list[list[Piece]], blocks: tuple[_Block, _Block], receive: Mover) -> None:
    for index, chunk in enumerate(chunks):
        receive([blocks[index % 2].part(chunk)])
        blocks[index % 2].start_copy(chunk, to_device=True)
