"""Gather commands into batches and hand them to a backend.

Threading: any thread, and any finaliser, may append to `Engine.queue` with no lock. One lock keeps
batches in order on their way to the backend. While commands are flowing, a thread sends what is
waiting after a millisecond of quiet, or a few of steady work; it ends when the program is idle.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from monarch.tensor_engine._commands import Backend, Command, Fetch, Label
from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._errors import DeviceException

if TYPE_CHECKING:
    from monarch.actor.extension import Shape
    from monarch.tensor_engine._controller.handles import Handle
    from monarch.tensor_engine._controller.mesh import DeviceMesh

T = TypeVar("T")
_BATCH = 1024
_PRIMING_OPS = 4
_QUIET = 0.001
_LINGER = 0.5
# A batch costs as much as tens of ops, for each rank. Idle workers get the first one soon, and
# each later one may gather for twice as long, up to this many `_QUIET` periods.
_LONGEST_WAIT = 8

refs = itertools.count(1)
live: weakref.WeakSet[Engine] = weakref.WeakSet()
labels: list[str] = []


class _Thread(threading.local):
    sending = False  # inside a backend, with its engine's lock


_thread = _Thread()


def new_refs(count: int = 1) -> int:
    """Reserve consecutive refs, in one step that no other thread can split. Return the first."""
    count = max(count, 1)
    return next(itertools.islice(refs, count - 1, None)) - count + 1


class Batch(Protocol):
    """Takes a thread's commands inside `coalescing` or `compile`."""

    records: bool

    def add(
        self,
        engine: Engine,
        command: Command,
        what: object,
        reads: Sequence[Handle],
        writes: Sequence[Handle],
        made: Sequence[Handle],
        keep: object,
    ) -> None:
        """`what` equals that of the same command in another run; `keep` must outlive it."""


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.queue: list[Command] = []
        self.closed = False
        self.after_close: list[Callable[[], object]] = []
        #: A fetch leaves the workers idle. This counts down the first large ops after one.
        self.starved = 0
        self.holds = 0  # open `coalescing` blocks
        self.meshes: weakref.WeakValueDictionary[Shape, DeviceMesh] = weakref.WeakValueDictionary()
        self._computes = backend.computes
        self._size: int = getattr(backend, "batch_size", _BATCH)
        #: Whoever grows the queue to this length calls `attend`.
        self.limit = 0 if self._computes else self._size
        self._cuda: bool | None = None
        self._lock = threading.RLock()
        self._wait = 1  # periods that the next partial batch may gather for
        self._waited = 0
        self._wake = threading.Event()
        self._flusher: threading.Thread | None = None
        self._lost: Exception | None = None
        if labels:
            self.queue.append(Label(tuple(labels)))
        live.add(self)

    new_refs = staticmethod(new_refs)

    @property
    def recording(self) -> bool:
        return state.local.context.batch is not None

    def uses_cuda(self) -> bool:
        if self._cuda is None:
            self._cuda = self.backend.cuda
            if self._cuda:
                from monarch.tensor_engine._controller import cuda

                cuda.install()
        return self._cuda

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(
                "This mesh's tensor engine has exited, and its tensors are gone. Fetch what you "
                "need before mesh.exit() or the end of the local_mesh block."
            )
        if self._lost is not None:
            raise DeviceException(self._lost, message="The mesh can take no more commands.")

    def emit(
        self,
        command: Command,
        what: object = None,
        reads: Sequence[Handle] = (),
        writes: Sequence[Handle] = (),
        made: Sequence[Handle] = (),
        keep: object = None,
    ) -> None:
        """Issue a command. The other arguments tell a recording what it touches."""
        self.require_open()
        batch = state.local.context.batch
        if batch is None:
            self.post(command)
        else:
            batch.add(self, command, what, reads, writes, made, keep)

    def post(self, command: Command) -> None:
        self.queue.append(command)
        if len(self.queue) >= self.limit:
            self.attend()

    def attend(self) -> None:
        """Send a full batch, or see that a partial one goes out soon."""
        self.require_open()
        if len(self.queue) >= self._size:
            if not self.holds:
                self.flush()
            return
        with self._lock:
            self.limit = self._size
            if self._flusher is None:
                self._flusher = threading.Thread(
                    target=self._flush_when_quiet, name="monarch-tensor-flush", daemon=True
                )
                self._flusher.start()
            self._wake.set()

    def hold(self, change: int) -> None:
        """Count a `coalescing` block in or out. While one is open, no batch leaves by itself."""
        with self._lock:
            self.holds += change

    def feed(self) -> None:
        """Send the first large op at once, and enough behind it to last until the next batch."""
        self.starved = max(self.starved - 1, 0)
        if self.starved in (_PRIMING_OPS - 1, 0) and not self.holds:
            self.flush()

    def _take(self) -> list[Command]:
        # The list is never replaced, so an append from a finaliser cannot be lost.
        batch = self.queue[:]
        del self.queue[: len(batch)]
        return batch

    def _hand_over(self, method: Callable[..., T], *args: Any) -> T:
        self._waited = 0
        try:
            _thread.sending = True
            with torch_private.local_torch():
                return method(self._take(), *args)
        except Exception as error:
            # A batch is missing from the stream, so nothing after it can be trusted.
            self._lost, self.limit = error, 0
            raise
        finally:
            _thread.sending = False

    def flush(self) -> None:
        """Send what is queued."""
        # A backend's own actor messages come back here, through `before_send`, for every engine.
        # Two engines that each waited for the other's lock would never go on.
        if _thread.sending:
            return
        with self._lock:
            if self.queue and not self.closed:
                self.require_open()
                self._hand_over(self.backend.submit)

    def flush_quietly(self) -> None:
        """Flush for a caller that is not the tensor program, which hears of a loss later."""
        if self.queue and self._lost is None:
            try:
                self.flush()
            except Exception:
                if self._lost is None:
                    raise

    def _flush_when_quiet(self) -> None:
        while True:
            seen = len(self.queue)
            time.sleep(_QUIET)
            self._waited += 1
            if len(self.queue) != seen and self._waited < self._wait:
                continue
            with self._lock:
                if self.queue and not (self.holds or self.closed or self._lost):
                    self._wait = min(2 * self._wait, _LONGEST_WAIT)
                    self.flush_quietly()
                    continue
                self._wait = 1
                self._wake.clear()
                self.limit = 0
                if self.closed or self._lost:
                    self._flusher = None
                    return
            if (self.queue and not self.holds) or self._wake.wait(_LINGER):
                continue
            with self._lock:
                if not self._wake.is_set() and (self.holds or not self.queue):
                    self._flusher = None
                    return

    def fetch(self, fetch: Fetch) -> concurrent.futures.Future[list[Any]] | None:
        """Ask for values. A backend that computes nothing gives no future."""
        if self.recording:
            raise NotImplementedError(
                "Fetching a value is not implemented inside coalescing() or a compiled function, "
                "whose commands run later. Return the tensor and fetch it outside."
            )
        with self._lock:
            self.require_open()
            if not self._computes:
                self.queue.append(fetch)
                self.flush()
                return None
            self.starved, self._wait = _PRIMING_OPS, 1
            return self._hand_over(self.backend.fetch, fetch)

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.flush_quietly()
            self.closed, self.limit = True, 0
            self.queue.clear()
            live.discard(self)
            flusher = self._flusher
            self._wake.set()
        if flusher is not None:
            flusher.join()
        try:
            with torch_private.local_torch():
                self.backend.close()
        finally:
            for release in self.after_close:
                release()
