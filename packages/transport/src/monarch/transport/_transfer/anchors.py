"""Keep torch from moving an exposed storage, which would free the memory that others write to.

A reference keeps a storage alive but not in place. Arrays and buffers need none of this.

Threading: `anchor` and `release` run under the lock of the table of regions.
"""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import suppress
from typing import Any, NoReturn

from .._arrays import plainly
from .spans import HOST, Span, lies_within

_SHARERS = ("_share_fd_cpu_", "_share_filename_cpu_")  # behind share_memory_ and multiprocessing
_anchors: Counter[int] = Counter()  # by the id of a storage


def _storage(span: Span) -> Any:
    torch = sys.modules.get("torch")
    return span.owner if torch and isinstance(span.owner, torch.UntypedStorage) else None


def _refuse(*args: object) -> NoReturn:
    raise RuntimeError(
        "This tensor is exposed to one-sided transfers, so its storage cannot be resized or moved "
        "to shared memory. Do that before exposing it, or drop() its handle first."
    )


def anchor(span: Span) -> None:
    if (storage := _storage(span)) is None:
        return
    _anchors[id(storage)] += 1
    # A storage has one Python object, so these hide its methods from every caller.
    movers = ("resize_",) if storage.is_shared() else ("resize_", *_SHARERS)
    vars(storage).update(dict.fromkeys(movers, _refuse))
    if span.device == HOST:
        # Operators resize in C++. Exporting to numpy, if installed, is the only switch for that.
        torch = sys.modules["torch"]
        with suppress(RuntimeError):
            plainly(lambda: torch.empty(0, dtype=torch.uint8).set_(storage).numpy())


def release(span: Span) -> None:
    if (storage := _storage(span)) is None:
        return
    _anchors[id(storage)] -= 1
    if not _anchors[id(storage)]:
        del _anchors[id(storage)]
        for name in ("resize_", *_SHARERS):
            vars(storage).pop(name, None)


def has_moved(span: Span) -> bool:
    """Return whether an operator has moved the storage all the same, as it can on a GPU."""
    storage = _storage(span)
    return storage is not None and not lies_within(storage, span.address, span.nbytes)
