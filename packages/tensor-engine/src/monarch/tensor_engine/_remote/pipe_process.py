"""Run a pipe's producer in a process beside a worker, and carry messages both ways.

Run as a module, this is that process.

Threading: each end has a thread that only reads, so a write never waits on the other side's
program. Back-pressure is by count: a sender waits once `limit` messages are untaken.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

_MESSAGE, _TAKEN, _ENDED = b"m", b"t", b"e"


class _End:
    def __init__(self, fd: int, limit: int, on_close: Callable[[], str]) -> None:
        self._connection = Connection(fd)
        self._limit = limit
        self._on_close = on_close
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._changed = threading.Condition()
        self._untaken = 0
        self._ended: str | None = None
        self.reader = threading.Thread(target=self._read, name="monarch-pipe", daemon=True)
        self.reader.start()

    def _read(self) -> None:
        why = None
        with contextlib.suppress(EOFError, OSError):
            while (frame := self._connection.recv_bytes())[:1] != _ENDED:
                if frame[:1] == _MESSAGE:
                    self._inbox.put(frame)
                else:
                    with self._changed:
                        self._untaken -= 1
                        self._changed.notify_all()
            why = frame[1:].decode()
        why = why or self._on_close()
        with self._changed:
            self._ended = why
            self._changed.notify_all()
        self._inbox.put(None)

    def write(self, frame: bytes) -> None:
        # If the other end has gone, the reader finds out why.
        with self._writing, contextlib.suppress(OSError):
            self._connection.send_bytes(frame)

    def send(self, value: Any) -> None:
        frame = _MESSAGE + cloudpickle.dumps(value)
        with self._changed:
            self._changed.wait_for(lambda: self._untaken < self._limit or self._ended)
            if self._ended:
                raise BrokenPipeError(f"Cannot send on the pipe: {self._ended}")
            self._untaken += 1
        self.write(frame)

    def recv(self) -> Any:
        frame = self._inbox.get()
        if frame is None:
            self._inbox.put(None)
            raise EOFError(f"Cannot receive from the pipe: {self._ended}")
        self.write(_TAKEN)
        return pickle.loads(memoryview(frame)[1:])

    def close(self) -> None:
        self._connection.close()


class ProducerPipe:
    """What a producer is given: blocking `send` and `recv`, and its place in the mesh."""

    def __init__(self, end: _End, ranks: dict[str, int], sizes: dict[str, int]) -> None:
        self.ranks, self.sizes = ranks, sizes
        self.send, self.recv = end.send, end.recv


def _stop(process: subprocess.Popen[bytes], line: socket.socket, end: _End) -> None:
    line.shutdown(socket.SHUT_RDWR)  # wakes our reader, and ends the producer through its own
    try:
        process.wait(1.0)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    end.reader.join()
    end.close()
    line.close()


class SideProcess:
    """The worker's end of a pipe. The producer ends when this object is collected."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        limit: int,
        ranks: dict[str, int],
        sizes: dict[str, int],
    ) -> None:
        order = cloudpickle.dumps((function, args, kwargs, ranks, sizes))
        line, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), str(limit)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )

        def exited() -> str:
            return f"its producer exited with code {process.wait()}."

        end = _End(os.dup(line.fileno()), limit, exited)
        self.send, self.recv = end.send, end.recv
        weakref.finalize(self, _stop, process, line, end)
        end.send(order)


def _produce(fd: int, limit: int) -> None:
    end = _End(fd, limit, lambda: os._exit(0))
    try:
        function, args, kwargs, ranks, sizes = pickle.loads(end.recv())
        function(ProducerPipe(end, ranks, sizes), *args, **kwargs)
        why = "its producer has returned."
    except BaseException:
        why = f"its producer failed:\n{traceback.format_exc()}"
    end.write(_ENDED + why.encode(errors="replace"))
    sys.stdout.flush()


if __name__ == "__main__":
    _produce(int(sys.argv[1]), int(sys.argv[2]))
