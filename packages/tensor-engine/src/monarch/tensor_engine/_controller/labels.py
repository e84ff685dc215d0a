"""Label commands, for the simulator's traces.

Threading: the labels belong to the process, and apply to every engine.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from monarch.tensor_engine._commands import Label
from monarch.tensor_engine._controller import engine


def _announce() -> None:
    for each in list(engine.live):
        if not each.backend.computes:
            each.emit(Label(tuple(engine.labels)), tuple(engine.labels))


@contextlib.contextmanager
def set_meta(text: str) -> Iterator[None]:
    """Add `text` to the names of the simulated events issued inside the block. Blocks nest."""
    engine.labels.append(str(text))
    try:
        _announce()
        yield
    finally:
        engine.labels.pop()
        _announce()
