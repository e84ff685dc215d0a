"""The controller's side: each logged value is one remote call in the tensor engine's stream.

Threading: the thread that issues the program's tensor operations.
"""

from __future__ import annotations

import operator
import os
import time
import uuid
from contextlib import nullcontext
from typing import Any, Self

import numpy
import torch

import monarch
from monarch.tensorboard import _writers

_write = monarch.remote(_writers.write, propagate="inspect")
_open = monarch.remote(_writers.open_writer, propagate="inspect")
_flush = monarch.remote(_writers.flush, propagate="inspect")


def _nothing() -> None:
    """Its reply shows that a stream has run everything before it."""


class Tensorboard:
    """A `SummaryWriter` in `path` on each process of `coordinator`, usually a single one.

    Further arguments go to `SummaryWriter`. The first process writes to `path`, and
    any other to `path/rank_<n>`. Writers are closed when their process stops.
    """

    def __init__(
        self, coordinator: Any, path: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        self.coordinator = coordinator
        self.path = self.url = os.fspath(path)
        if self.path.startswith("manifold://"):
            raise RuntimeError("manifold:// paths are not supported. Give a directory.")
        if not self.path:
            raise ValueError("Tensorboard needs the path of a directory, not an empty string.")
        self._key = uuid.uuid4().hex
        self._unflushed = 0
        self._streams: list[Any] = []
        self._closed = False
        with coordinator.activate():
            mesh = self._mesh = monarch.get_active_mesh()
            rank = mesh.rank(mesh.names) if mesh.size() > 1 else 0
            opened = _open.call(self._key, os.path.expanduser(self.path), rank, args, kwargs)
            if error := next(filter(None, opened.get().values()), None):
                _flush.call(self._key, True).get()
                raise error

    def log(self, name: str, data: Any, step: Any) -> None:
        """Log a number, or a plain or distributed tensor of one element. Does not wait."""
        values = self._as_argument(name, data)
        if tuple(values.shape).count(1) != len(values.shape):
            raise ValueError(
                f"log({name!r}) takes one number, not the shape {tuple(values.shape)}. Reduce it "
                "first, or use log_histogram."
            )
        self._send("add_scalar", name, values, step)

    def log_histogram(self, name: str, data: Any, step: Any, bins: Any = "tensorflow") -> None:
        """Log the distribution of a tensor's values. NaNs and infinities are counted apart."""
        values = self._as_argument(name, data)
        if 0 in values.shape:
            raise ValueError(f"log_histogram({name!r}) needs at least one value.")
        self._send("add_histogram", name, values, step, bins=bins)

    def flush(self) -> None:
        """Wait until all that was logged is in the files. Raise if any of it could not be."""
        if not self._closed:
            self._sync(close=False)

    def close(self) -> None:
        """Flush, and close the files. Repeatable."""
        if not self._closed:
            self._closed = True
            self._sync(close=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _as_argument(self, name: str, data: Any) -> Any:
        if isinstance(data, monarch.Tensor):
            return data
        if isinstance(data, torch.Tensor):
            with monarch.no_mesh.activate():
                data = data.detach().to("cpu", torch.float64).numpy()
        values = numpy.array(data)  # A copy: the command is sent later.
        if values.dtype.kind not in "biuf":
            raise TypeError(f"The value of {name!r} must be numeric, not {type(data).__name__}.")
        return values.astype(numpy.float64)

    def _send(self, method: str, name: str, values: Any, step: Any, **options: Any) -> None:
        if self._closed:
            raise RuntimeError(f"The Tensorboard for {self.path!r} is closed. Make a new one.")
        if not isinstance(name, str):
            raise TypeError(f"The first argument is the value's name, a string, not {name!r}.")
        if not isinstance(step, monarch.Tensor):
            with monarch.no_mesh.activate():
                step = operator.index(step)
        tensor = next((t for t in (values, step) if isinstance(t, monarch.Tensor)), None)
        with (
            self._mesh.activate(),
            nullcontext() if tensor is None else tensor.stream.activate(),
            torch.no_grad(),
        ):
            _write(self._key, method, name, values, step, {**options, "walltime": time.time()})
            if (stream := monarch.get_active_stream()) not in self._streams:
                self._streams.append(stream)
        self._unflushed += 1

    def _sync(self, close: bool) -> None:
        logged, self._unflushed = self._unflushed, 0
        with self._mesh.activate():
            for stream in self._streams:
                with stream.activate():
                    monarch.remote(_nothing).call().get()
            reports = _flush.call(self._key, close).get().values()
        written, problem = min(reports, key=lambda report: report[0])
        if written < logged:
            raise RuntimeError(
                f"{logged - written} of {logged} values were not written to {self.path!r}: "
                + (
                    problem
                    or "either computing them failed, which fetching one will show, or their "
                    "mesh does not include the coordinator, which to_mesh() repairs."
                )
            )
