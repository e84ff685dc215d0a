"""Run the command stream on the procs of a proc mesh.

Threading: one thread for each engine reads the workers' events, and ends with the last worker.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import traceback
from typing import Any, NamedTuple

from monarch.actor import Channel, Future, ProcMesh, SupervisionError, extension
from monarch.tensor_engine._errors import DeviceException
from monarch.tensor_engine._worker import service
from monarch.tensor_engine._worker.hub import Hub
from monarch.tensor_engine._worker.messages import Notice, Packed

# Above this many receivers, one cast to the whole mesh costs less than a message to each.
_DIRECT_NOTICES = 8

_local = threading.local()


def is_reading_events() -> bool:
    """Whether this thread serves the workers, and so must never wait for them."""
    return getattr(_local, "reading", False)


class _Gone(NamedTuple):
    rank: int
    cause: str


class ProcBackend(Hub):
    """Workers on every proc of `procs`, a whole mesh.

    `dedicated` procs run nothing else, so the workers may set up their logging and default group.
    """

    def __init__(self, procs: ProcMesh, dedicated: bool = False) -> None:
        super().__init__(extension.shape_of(procs))
        self.procs = procs
        addresses = extension.addresses_of(procs)
        runs = [(host, len(list(run))) for host, run in itertools.groupby(a[0] for a in addresses)]
        even = len({length for _, length in runs}) == 1
        self._token = os.urandom(8)
        plan = service.Plan(
            self._token,
            self.shape,
            tuple(host for host, _ in (runs if even else addresses)),
            len(set(addresses)) < len(addresses),
            dedicated,
            service.network_identity(),
        )
        self._port, self._events = Channel[Any].open()
        service.controlled_here.add(self._token)
        self._workers = extension.spawn_service(
            procs, "tensor_worker", service.TensorWorker, plan, self._port
        )
        self._each = [
            self._workers.slice(**self.shape.coordinates(rank)) for rank in range(len(self.shape))
        ]
        self._reader = threading.Thread(
            target=self._read, name="monarch-tensor-events", daemon=True
        )
        self._reader.start()

    def _read(self) -> None:
        _local.reading = True
        try:
            # From this thread, so that the callbacks do not belong to a caller's event loop.
            for rank, worker in enumerate(self._each):
                worker.watch.call_one().add_done_callback(functools.partial(self._ended, rank))
            while len(self._lost) < len(self.shape):
                self._handle(extension.block_on(self._events.recv()))
        except Exception:
            for rank in range(len(self.shape)):
                self.on_loss(rank, f"The controller stopped hearing it:\n{traceback.format_exc()}")
        finally:
            service.controlled_here.discard(self._token)

    def _handle(self, event: Any) -> None:
        if isinstance(event, _Gone):
            self.on_loss(event.rank, event.cause, expected="has status: stopped" in event.cause)
        elif event is not None:
            self.on_event(event)

    def _ended(self, rank: int, watch: Future[None]) -> None:
        # Through the port, so that what the rank sent before its end is read first.
        cause = str(watch.exception())
        with contextlib.suppress(RuntimeError):  # the runtime has shut down
            self._port.send(_Gone(rank, cause))

    def _error(self, key: int) -> Exception:
        error = super()._error(key)
        if isinstance(error, DeviceException) and not self._closed:
            extension.acknowledge(self.procs)
        return error

    def _send(self, batch: Packed, start: int | None) -> None:
        if not self._lost:
            self._workers.run_commands.broadcast(batch, start)
            return
        for rank, worker in enumerate(self._each):
            if rank not in self._lost:
                worker.run_commands.broadcast(batch, start)

    def _notify(self, ranks: tuple[int, ...], notice: Notice) -> None:
        if len(ranks) > max(_DIRECT_NOTICES, len(self.shape) // 2) and not self._lost:
            self._workers.notice.broadcast(ranks, notice)
            return
        for rank in ranks:
            self._each[rank].notice.broadcast(None, notice)

    def _release(self) -> None:
        if len(self._lost) < len(self.shape):
            with contextlib.suppress(SupervisionError):
                extension.block_on(self._workers.stop())

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._reader.is_alive():
                self._port.send(None)
                self._reader.join()
