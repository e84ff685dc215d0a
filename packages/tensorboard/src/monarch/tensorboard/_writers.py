"""The workers' side: remote functions around this process's `SummaryWriter`s.

A value is logged on every process that holds it; those without the writer pass.

Threading: any stream's thread. `_lock` keeps a write from racing with closing.
"""

import os
import threading
from dataclasses import dataclass
from typing import Any

import torch

from monarch.actor import extension


@dataclass
class _Writer:
    summaries: Any
    written: int = 0
    problem: str | None = None


_writers: dict[str, _Writer] = {}
_lock = threading.Lock()


def open_writer(key: str, path: str, rank: torch.Tensor | int, args: Any, kwargs: Any) -> Any:
    """Return None, or the `OSError` that stood in the way."""
    from torch.utils.tensorboard import SummaryWriter

    # Each rank is a run of its own, or TensorBoard would draw one jagged line through all.
    path = os.path.join(path, f"rank_{int(rank)}") if rank else path
    try:
        if "://" not in path:
            os.makedirs(path, exist_ok=True)
        summaries = SummaryWriter(path, *args, **kwargs)
    except OSError as error:
        return type(error)(
            f"Cannot write TensorBoard events to {path!r} on {os.uname().nodename}: "
            f"{error.strerror or error}. Choose a directory that this host can write to."
        )
    with _lock:
        _writers[key] = _Writer(summaries)
        if _close_all not in extension.at_exit:
            extension.at_exit.append(_close_all)
    return None


def write(key: str, method: str, name: str, data: Any, step: Any, options: Any) -> None:
    with _lock:
        if (writer := _writers.get(key)) is None:
            return
        try:
            if isinstance(data, torch.Tensor):
                data = data.to("cpu", torch.float64)
            if method == "add_histogram" and not torch.as_tensor(data).isfinite().all():
                data = _finite_part(writer, name, torch.as_tensor(data), int(step), options)
            if data is not None:
                getattr(writer.summaries, method)(name, data, int(step), **options)
            writer.written += 1
        except Exception as error:
            writer.problem = writer.problem or f"{name!r}: {type(error).__name__}: {error}"


def _finite_part(writer: _Writer, name: str, data: torch.Tensor, step: int, options: Any) -> Any:
    """A histogram has no bucket for NaN or infinity, so their count gets a curve of its own."""
    finite = data[data.isfinite()]
    count = data.numel() - finite.numel()
    writer.summaries.add_scalar(f"{name}/not_finite", count, step, options["walltime"])
    return finite if finite.numel() else None


def flush(key: str, close: bool) -> tuple[int, str | None]:
    """Return how many values were written since the last flush, and the first problem."""
    with _lock:
        writer = _writers.pop(key, None) if close else _writers.get(key)
        if writer is None:
            return 0, None
        writer.summaries.close() if close else writer.summaries.flush()
        report = writer.written, writer.problem
        writer.written, writer.problem = 0, None
        return report


def _close_all() -> None:
    for key in list(_writers):
        flush(key, close=True)
