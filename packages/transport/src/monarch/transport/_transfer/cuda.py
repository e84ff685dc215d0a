"""Every call to a GPU, behind a seam narrow enough to imitate on a CPU.

Nothing here runs, or imports torch, until a CUDA tensor is met. Copies use streams of their own
and are ordered by events, so the device is never synchronised as a whole.

Threading: any thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

from .._memory import view_at
from .spans import HOST, Run, Span


class Event(Protocol):
    def synchronize(self) -> None: ...


class Driver(Protocol):
    def current_stream(self, device: int) -> Any:
        """Return the calling thread's stream."""

    def fence(self, stream: Any) -> Event:
        """Return an event that follows the work queued on `stream` so far."""

    def pinned(self, nbytes: int) -> memoryview:
        """Return page-locked host memory."""

    def copy(self, pairs: Sequence[tuple[Run, Run]]) -> list[Event]:
        """Start copying each (target, source). At least one of each pair is on a device."""

    def export(self, span: Span) -> Any:
        """Return a picklable ticket with which one process of this host can `open` the span."""

    def open(self, ticket: Any) -> Span | None:
        """Map exported memory, or return None if its device is not visible here."""


class TorchDriver:
    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}
        self._lock = threading.Lock()  # torch's cache of IPC handles is not documented as safe

    def current_stream(self, device: int) -> Any:
        import torch

        return torch.cuda.current_stream(device)

    def fence(self, stream: Any) -> Event:
        event: Event = stream.record_event()
        return event

    def pinned(self, nbytes: int) -> memoryview:
        import torch

        block = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return view_at(block.data_ptr(), nbytes, block)

    def copy(self, pairs: Sequence[tuple[Run, Run]]) -> list[Event]:
        import torch

        used: dict[int, Any] = {}
        for target, source in pairs:
            # torch runs a copy between two GPUs on the source's stream, and joins the target's.
            devices = [run[2] for run in (target, source) if run[2] != HOST]
            for device in devices:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                used[device] = self._streams[device]
            with torch.cuda.stream(used[devices[0]]), torch.cuda.stream(used[devices[-1]]):
                self._bytes(target).copy_(self._bytes(source), non_blocking=True)
        return [stream.record_event() for stream in used.values()]

    def _bytes(self, run: Run) -> Any:
        import torch

        address, nbytes, device = run
        if device == HOST:
            return torch.frombuffer(view_at(address, nbytes, None), dtype=torch.uint8)
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))

    def _uuid(self, device: int) -> str:
        import torch

        return str(torch.cuda.get_device_properties(device).uuid)

    def export(self, span: Span) -> Any:
        with self._lock:
            _, *handle = span.owner._share_cuda_()
        offset = span.address - span.owner.data_ptr()
        return os.getpid(), self._uuid(span.device), handle, offset, span[:3]

    def open(self, ticket: Any) -> Span | None:
        import torch

        pid, uuid, handle, offset, (address, nbytes, device) = ticket
        visible = [self._uuid(index) for index in range(torch.cuda.device_count())]
        if pid == os.getpid() or uuid not in visible:
            torch.UntypedStorage._release_ipc_counter_cuda(handle[3], handle[4])
            return Span(address, nbytes, device, True, None) if pid == os.getpid() else None
        device = visible.index(uuid)  # CUDA_VISIBLE_DEVICES numbers devices per process
        torch.cuda.init()
        with self._lock:
            storage = torch.UntypedStorage._new_shared_cuda(device, *handle)
        return Span(storage.data_ptr() + offset, nbytes, device, True, storage)


driver: Driver = TorchDriver()


def current_streams(devices: Iterable[int]) -> list[Any]:
    return [driver.current_stream(device) for device in set(devices) if device != HOST]


def fences(streams: Iterable[Any]) -> list[Event]:
    return [driver.fence(stream) for stream in streams]


def wait_for(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()
