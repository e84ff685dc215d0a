"""`monarch.trace`: run a recording on every proc and write the timeline.

Threading: entering and leaving the block wait on the caller's thread. Only one
trace runs at a time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from monarch._core.tracing import recording


@contextmanager
def trace(path: str | os.PathLike[str], *, timeout: float = 30.0) -> Iterator[None]:
    """Write what all procs do during the block to `path`, for https://ui.perfetto.dev.

    The timeline holds endpoint calls with an arrow from each send, tensor commands
    and `span` blocks. It is written even if the block raises. A proc that does not
    answer within `timeout` seconds is named in a warning.
    """
    import json

    from monarch._core.tracing.collector import Collector

    if recording.active is not None:
        raise RuntimeError("A trace is already running. Leave its `with` block to start another.")
    # Opened first, so that a bad path fails before the work rather than after it.
    with open(path, "w", encoding="utf-8") as file:
        _settle()
        collector = Collector(timeout)
        try:
            collector.start()
            yield
            _settle()
        finally:
            json.dump({"traceEvents": collector.finish(), "displayTimeUnit": "ms"}, file)


def _settle() -> None:
    for settle in list(recording.settle_hooks):
        settle()
