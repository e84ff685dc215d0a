"""Copy through NIXL, which drives InfiniBand, RoCE and GPUDirect.

NIXL is loaded, and memory registered with it, only when a transfer takes this path.

Threading: any thread. Calls into NIXL are serialised by one lock, released while waiting.
"""

from __future__ import annotations

import functools
import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, repeat
from typing import Any

from .job import Transfer
from .polling import poll
from .regions import Exposure, TransferError
from .spans import HOST, Run
from .stream import PathUnavailable, Stream


def has_rdma_hardware() -> bool:
    """Return whether this host has an InfiniBand or RoCE device."""
    try:
        return bool(os.listdir("/sys/class/infiniband"))
    except OSError:
        return False


@functools.cache
def nixl_package() -> str | None:
    """Return the name of the installed NIXL package, without importing it."""
    return next((name for name in ("nixl", "nixl_cu13", "nixl_cu12") if find_spec(name)), None)


def _kind(device: int) -> str:
    return "DRAM" if device == HOST else "VRAM"


def _descriptor(run: Run) -> Run:
    return run[0], run[1], max(run[2], 0)


class Nixl:
    priority = 20

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._agent: Any = None
        self._users: Counter[str] = Counter()  # transfers under way, by remote agent
        self._terms: dict[str, bytes] = {}
        self._idle = threading.Condition(self._lock)
        self._abandoned: list[object] = []

    def suits(self, transfer: Transfer) -> bool:
        return nixl_package() is not None and not transfer.region.is_local()

    def _start(self) -> Any:
        if self._agent is None:
            if nixl_package() is None:
                raise PathUnavailable("NIXL is not installed; install monarch-mesh[nixl]")
            os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
            try:
                api = import_module(f"{nixl_package()}._api")
                self._agent = api.nixl_agent(os.urandom(16).hex(), api.nixl_agent_config())
            except Exception as error:
                raise PathUnavailable(f"NIXL failed to start: {error!r}") from None
        return self._agent

    def _register(self, runs: Sequence[Run]) -> list[Any]:
        agent, done = self._start(), []
        try:
            for kind in {_kind(run[2]) for run in runs}:
                entries = {(*_descriptor(run), "") for run in runs if _kind(run[2]) == kind}
                done.append(agent.register_memory(sorted(entries), kind))
        except Exception as error:
            self._deregister(done)
            raise PathUnavailable(f"NIXL cannot register the memory: {error!r}") from None
        return done

    def _deregister(self, registrations: list[Any]) -> None:
        with self._lock:
            for registration in registrations:
                self._agent.deregister_memory(registration)

    def lend(self, exposure: Exposure) -> bytes:
        with self._lock:
            if "nixl" not in exposure.cleanups:
                runs = [span[:3] for span in exposure.spans if span.nbytes]
                exposure.cleanups["nixl"] = functools.partial(
                    self._deregister, self._register(runs)
                )
            devices = [span.device for span in exposure.spans]
            return pickle.dumps((self._start().name, self._agent.get_agent_metadata(), devices))

    @contextmanager
    def _knowing(self, name: str, metadata: bytes, deadline: float) -> Iterator[None]:
        """Load an owner's keys. Older ones may name a reused address, so they are replaced."""
        with self._lock:
            while self._users[name] and self._terms.get(name) != metadata:
                if not self._idle.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
                    raise TimeoutError
            if self._terms.get(name) != metadata:
                try:
                    if self._terms.pop(name, None):
                        self._agent.remove_remote_agent(name)
                    self._agent.add_remote_agent(metadata)
                except Exception as error:
                    raise PathUnavailable(f"NIXL cannot reach the owner: {error!r}") from None
                self._terms[name] = metadata
            self._users[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._users[name] -= 1
                self._idle.notify_all()

    def run(self, transfer: Transfer) -> str:
        with self._lock:
            registrations = self._register([piece[2:] for piece in transfer.pieces])
        in_flight = False
        try:
            with transfer.borrow("nixl") as (terms, stream):
                name, metadata, devices = pickle.loads(terms)
                # One request joins one kind of local memory to one kind of remote memory.
                groups: dict[tuple[str, str], list[tuple[Run, Run]]] = {}
                for segment, offset, address, nbytes, device in transfer.pieces:
                    there = transfer.region.addresses[segment] + offset, nbytes, devices[segment]
                    groups.setdefault((_kind(device), _kind(there[2])), []).append(
                        (_descriptor((address, nbytes, device)), _descriptor(there))
                    )
                with self._knowing(name, metadata, transfer.deadline):
                    for kinds, pairs in groups.items():
                        request = self._prepare(transfer, name, kinds, pairs)
                        in_flight = True
                        self._complete(transfer, request, stream)
                        in_flight = False
        finally:
            if in_flight:  # the adapter may still write here
                self._abandoned.append((transfer.spans, registrations))
            else:
                self._deregister(registrations)
        return "nixl"

    def _prepare(
        self, transfer: Transfer, name: str, kinds: tuple[str, str], pairs: list[tuple[Run, Run]]
    ) -> Any:
        with self._lock:
            try:
                here, there = (
                    self._agent.get_xfer_descs([pair[side] for pair in pairs], kinds[side])
                    for side in (0, 1)
                )
                operation = "WRITE" if transfer.writing else "READ"
                return self._agent.initialize_xfer(operation, here, there, name)
            except Exception as error:
                raise PathUnavailable(f"NIXL cannot make this copy: {error!r}") from None

    def _complete(self, transfer: Transfer, request: Any, stream: Stream) -> None:
        steps = chain([self._agent.transfer], repeat(self._agent.check_xfer_state))

        def done() -> bool:
            with self._lock:
                try:
                    state: str = next(steps)(request)
                except Exception as error:
                    state = repr(error)
            if state not in ("DONE", "PROC"):
                raise TransferError(f"NIXL failed ({state}). The owner may have ended.")
            if state == "PROC" and not stream.is_quiet():
                raise ConnectionResetError("the connection was closed")
            return state == "DONE"

        try:
            poll(done, transfer.deadline)
        finally:
            with self._lock, suppress(Exception):
                request.release()


PATH = Nixl()
