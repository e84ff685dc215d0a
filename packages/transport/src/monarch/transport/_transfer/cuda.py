"""Every call to a GPU, behind a seam narrow enough to imitate on a CPU.

Nothing here runs, or imports torch, until a CUDA tensor is met. Copies use streams of their own
and are ordered by events, so the device is never synchronised as a whole.

Threading: any thread.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from .._memory import view_at
from .spans import HOST, Run, Span


class Event(Protocol):
    def query(self) -> bool: ...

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
        """Return a picklable ticket with which processes of this host can `open` the span."""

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
            with ExitStack() as stack:
                # torch runs a copy between two GPUs on the source's stream, and joins the target's.
                for device in {target[2], source[2]} - {HOST}:
                    if device not in self._streams:
                        self._streams[device] = torch.cuda.Stream(device)
                    used[device] = self._streams[device]
                    # The device first: leaving a stream alone would make a context on GPU 0.
                    stack.enter_context(torch.cuda.device(device))
                    stack.enter_context(torch.cuda.stream(used[device]))
                _bytes_at(target).copy_(_bytes_at(source), non_blocking=True)
        return [stream.record_event() for stream in used.values()]

    def export(self, span: Span) -> Any:
        import torch

        # Sharing rewires a storage for good, so an alias is shared. The owner's pin and fence stand
        # in for torch's count of users and its event, which makes the ticket reusable.
        base = span.owner.data_ptr()
        alias = _storage_at((base, span.owner.nbytes(), span.device))
        with self._lock:
            _, *memory, counter, slot, event, _ = alias._share_cuda_()
            torch.UntypedStorage._release_ipc_counter_cuda(counter, slot)
        handle = *memory, counter, slot, event, False
        return os.getpid(), _uuid(span.device), handle, span.address - base, span[:3]

    def open(self, ticket: Any) -> Span | None:
        import torch

        pid, uuid, handle, offset, (address, nbytes, device) = ticket
        if pid == os.getpid():  # CUDA refuses to open a process's own handle
            return Span(address, nbytes, device, True, None)
        visible = [_uuid(index) for index in range(torch.cuda.device_count())]
        if uuid not in visible:
            return None
        device = visible.index(uuid)  # CUDA_VISIBLE_DEVICES numbers devices per process
        with self._lock:
            storage = torch.UntypedStorage._new_shared_cuda(device, *handle)
        return Span(storage.data_ptr() + offset, nbytes, device, True, storage)


@functools.cache
def _uuid(device: int) -> str:
    import torch

    return str(torch.cuda.get_device_properties(device).uuid)


def _storage_at(run: Run) -> Any:
    """Return a storage over memory that something else owns."""
    import torch

    address, nbytes, index = run
    device = torch.device("cpu") if index == HOST else torch.device("cuda", index)
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def _bytes_at(run: Run) -> Any:
    import torch

    storage = _storage_at(run)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


driver: Driver = TorchDriver()


def current_streams(devices: Iterable[int]) -> list[Any]:
    return [driver.current_stream(device) for device in set(devices) if device != HOST]


def fences(streams: Iterable[Any]) -> list[Event]:
    return [driver.fence(stream) for stream in streams]


def wait_for(events: Iterable[Event]) -> None:
    for event in events:
        event.synchronize()
