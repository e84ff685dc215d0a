"""The agent's side of logging: read procs' pipes and pass the bytes to the client.

Pipes are always drained, so a proc never waits for a reader. The client acknowledges what it
has printed; while it is behind, each stream keeps its newest bytes and counts the rest.

Threading: the agent's loop.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from monarch._core.host.session import Reply, Session

Source: TypeAlias = tuple[str, str, int, int]
"""The proc mesh's uid and name, the rank, and 1 for stdout or 2 for stderr."""

Piece: TypeAlias = tuple[Source, int, bytes, bool]
"""A source, how many bytes were dropped before these, the bytes, and whether they are its last."""

_READ_SIZE = 64 << 10
_WINDOW = 1 << 20
_BACKLOG = 16 << 20
_TAIL_BYTES = 16 << 10
_TAIL_LINES = 10
_LINE_WIDTH = 300


class Capture:
    """One pipe from a proc."""

    def __init__(self, output: Output, fd: int, source: Source) -> None:
        self.source = source
        self.pending = bytearray()
        self.dropped = 0
        self.closed = False
        self._output = output
        self._fd = fd
        self._tail = b""
        os.set_blocking(fd, False)
        output.session.poller.watch(fd, self.read)

    def read(self) -> bool:
        """Take one helping from the pipe. Return whether there may be more."""
        if self.closed:
            return False
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._release()
            return False
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self.pending += data
        self._output.offer(self)
        return True

    def drain(self) -> None:
        # Bounded, because a proc that lives, or its child, may write as fast as we read.
        for _ in range(17):
            if not self.read():
                break

    def close(self) -> None:
        self.drain()
        self._release()

    def last_lines(self) -> list[str]:
        text = self._tail.decode(errors="replace").replace("\r\n", "\n")
        lines = [line.rpartition("\r")[2] for line in text.split("\n")]
        lines = [line for line in lines if line.strip() and not line.startswith("Extension mod")]
        start = max(len(lines) - _TAIL_LINES, 0)
        for index, line in enumerate(lines):
            if line.startswith("Fatal Python error"):
                # That dump puts the innermost frame first, so its start is what matters.
                start = max(index - _TAIL_LINES // 2, 0)
        return [line[:_LINE_WIDTH] for line in lines[start : start + _TAIL_LINES]]

    def _release(self) -> None:
        if not self.closed:
            self.closed = True
            self._output.session.poller.unwatch(self._fd)
            os.close(self._fd)
            if self._tail:
                self._output.offer(self)


class Output:
    """What the procs of one session on this host have printed and the client has not."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._waiting: dict[Capture, None] = {}
        self._unacknowledged = 0
        session.host_handlers["printed"] = self._on_printed
        session.answerers.update(flush=self._drain_all, stream=self._stream_stdout)

    def offer(self, capture: Capture) -> None:
        self._waiting[capture] = None
        # Each stream has its own share, so one flood costs no other rank its lines.
        excess = len(capture.pending) - max(_BACKLOG // len(self._waiting), _READ_SIZE)
        if excess > 0:
            excess = capture.pending.find(b"\n", excess, excess + _READ_SIZE // 2) + 1 or excess
            del capture.pending[:excess]
            capture.dropped += excess
        self._send(_WINDOW)

    def flush(self) -> None:
        """Send what is held, so that it comes before whatever this agent says next."""
        self._send(_WINDOW + 3 * _BACKLOG)

    def _send(self, window: int) -> None:
        while self._waiting and self._unacknowledged < window:
            capture = next(iter(self._waiting))
            del self._waiting[capture]
            data = bytes(capture.pending[: 4 * _READ_SIZE])
            del capture.pending[: len(data)]
            last = capture.closed and not capture.pending
            piece: Piece = (capture.source, capture.dropped, data, last)
            capture.dropped = 0
            if capture.pending:
                self._waiting[capture] = None
            self._unacknowledged += cost(piece)
            self.session.tell_client(("output", self.session.host, piece))

    def _on_printed(self, sender: str, amount: int) -> None:
        self._unacknowledged = max(self._unacknowledged - amount, 0)
        self._send(_WINDOW)

    def _drain_all(self, reply: Reply) -> None:
        for proc in self.session.procs.living():
            for capture in proc.captures.values():
                capture.drain()
        self.flush()
        reply(None)

    def _stream_stdout(self, reply: Reply, uid: str) -> None:
        """Have the procs of a mesh that print straight to the client's stdout print to us."""
        if mesh := self.session.procs.meshes.get(uid):
            mesh.streams_stdout = True
            for proc in mesh.procs.values():
                if 2 in proc.captures and 1 not in proc.captures:
                    try:
                        writer = proc.capture(1)
                    except OSError:
                        break  # Out of descriptors: the lines still arrive, without labels.
                    proc.send(("redirect_stdout",), writer)
                    os.close(writer)
        reply(None)


def cost(piece: Piece) -> int:
    """Return what a piece counts against the window. Short ones take memory too."""
    return len(piece[2]) + 256
