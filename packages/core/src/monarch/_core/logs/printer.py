"""The client's side of logging: print what procs wrote, in whole lines.

Lines from other hosts, and from meshes that asked for streaming, carry their mesh and rank.
The stderr of a local proc passes through unchanged, progress bars included.

Threading: `take` runs on the I/O thread and only queues. Writing can block, and can run user
code (a notebook's stream), so it happens on a thread that starts with the first output.
"""

from __future__ import annotations

import codecs
import re
import sys
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from time import monotonic
from typing import Any

from .capture import Piece, Source, cost

_ACKNOWLEDGE_EVERY = 128 << 10
_LONGEST_LINE = 1 << 20
_MOST_GROUPS = 10_000
_PLAIN_PAUSE = 0.05
_REDRAW_PAUSE = 2.0
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


def _write(stream: int, text: str) -> None:
    file = sys.stdout if stream == 1 else sys.stderr
    try:
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode("ascii", "backslashreplace").decode())
        file.flush()
    except (OSError, ValueError, AttributeError):
        pass  # The stream is closed, so there is nowhere to say so.


def _ranges(ranks: set[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


class _Group:
    def __init__(self, line: str) -> None:
        self.line = line
        self.count = 0
        self.ranks: set[int] = set()


class _Window:
    """The lines of one mesh, merged where they differ only in numbers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.groups: dict[tuple[int, str], _Group] = {}

    def add(self, stream: int, rank: int, line: str) -> None:
        key = (stream, _NUMBER.sub("0", line))
        group = self.groups.get(key) or self.groups.setdefault(key, _Group(line))
        group.count += 1
        group.ranks.add(rank)
        if len(self.groups) >= _MOST_GROUPS or len(line) > _LONGEST_LINE // 256:
            self.print()

    def print(self) -> None:
        groups, self.groups = self.groups, {}
        for (stream, _), group in groups.items():
            count = f"[{group.count} similar log lines] " if group.count > 1 else ""
            _write(stream, f"[{self.name} {_ranges(group.ranks)}] {count}{group.line}\n")


class _Stream:
    def __init__(self, source: Source) -> None:
        self.uid, name, self.rank, self.number = source
        self.name = name or "procs"
        self.label = f"[{self.name} {self.rank}] "
        self.labelled = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.partial = ""
        self.dropped = 0


class Printer:
    """`send` gives a message to the agent of `host`, which is the client's own."""

    def __init__(self, host: str, send: Callable[[tuple[Any, ...]], object]) -> None:
        self._host = host
        self._send = send
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._starting = Lock()
        self._thread: Thread | None = None
        self._streams: dict[Source, _Stream] = {}
        self._labelled: dict[str, bool] = {}
        self._periods: dict[str, float | None] = {}
        self._windows: dict[str, _Window] = {}
        self._due: dict[object, tuple[float, Callable[[], object]]] = {}
        self._printed: dict[str, int] = {}

    def take(self, host: str, piece: Piece) -> None:
        self._work.put(partial(self._print, host, piece))
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    thread = Thread(target=self._run, name="monarch-printer", daemon=True)
                    try:
                        thread.start()
                    except RuntimeError:
                        return  # Python is exiting, or has no threads left: `flush` prints.
                    self._thread = thread

    def configure(self, uid: str, streamed: bool, window: float | None) -> None:
        """Say whether the lines of a proc mesh are labelled, and over what time they merge."""

        def apply() -> None:
            self._close_window(uid)
            self._labelled[uid] = streamed
            self._periods[uid] = window if streamed else None

        self._work.put(apply)

    def flush(self, timeout: float) -> None:
        """Print all that has arrived, waiting at most `timeout` for a blocked stream."""
        done = Event()
        self._work.put(self._print_held)
        self._work.put(done.set)
        with self._starting:
            while self._thread is None and not done.is_set():
                self._work.get()()
        done.wait(timeout)

    def _run(self) -> None:
        while True:
            soonest = min((when for when, _ in self._due.values()), default=None)
            try:
                wait = None if soonest is None else max(soonest - monotonic(), 0)
                self._work.get(timeout=wait)()
            except Empty:
                pass
            if soonest is not None and soonest <= (now := monotonic()):
                for key in [key for key, (when, _) in self._due.items() if when <= now]:
                    self._due.pop(key)[1]()

    def _later(self, key: object, delay: float, action: Callable[[], object]) -> None:
        self._due.setdefault(key, (monotonic() + delay, action))

    def _print(self, host: str, piece: Piece) -> None:
        source, dropped, data, last = piece
        stream = self._streams.get(source) or self._streams.setdefault(source, _Stream(source))
        stream.labelled = host != self._host or self._labelled.get(stream.uid, stream.number == 1)
        if dropped:
            stream.partial = ""
            stream.decoder.reset()
            stream.dropped += dropped
            self._later((stream, "dropped"), 1, partial(self._confess, stream))
        text = stream.partial + stream.decoder.decode(data, last)
        end = text.rfind("\n") + 1
        if end:
            self._due.pop(stream, None)
            self._emit(stream, text[:end])
        stream.partial = text[end:]
        if last or len(stream.partial) > _LONGEST_LINE:
            self._emit_partial(stream)
        elif stream.partial and not stream.labelled:
            self._later(stream, _PLAIN_PAUSE, partial(self._emit_partial, stream))
        elif "\r" in stream.partial:
            self._later(stream, _REDRAW_PAUSE, partial(self._emit_partial, stream))
        if last:
            self._confess(stream)
            del self._streams[source]
        self._printed[host] = self._printed.get(host, 0) + cost(piece)
        if self._printed[host] >= _ACKNOWLEDGE_EVERY:
            self._send(("to_host", host, ("printed", self._printed.pop(host))))

    def _emit_partial(self, stream: _Stream) -> None:
        text, stream.partial = stream.partial, ""
        if text:
            self._emit(stream, text + "\n" if stream.labelled else text)

    def _emit(self, stream: _Stream, text: str) -> None:
        if not stream.labelled:
            _write(stream.number, text)
            return
        lines = text[:-1].split("\n")
        if "\r" in text:
            # A progress bar: show what a terminal would be left with.
            lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        if seconds := self._periods.get(stream.uid):
            window = self._windows.setdefault(stream.uid, _Window(stream.name))
            for line in lines:
                window.add(stream.number, stream.rank, line)
            self._later(stream.uid, seconds, partial(self._close_window, stream.uid))
        else:
            _write(stream.number, stream.label + f"\n{stream.label}".join(lines) + "\n")

    def _confess(self, stream: _Stream) -> None:
        dropped, stream.dropped = stream.dropped, 0
        if dropped:
            name = "stdout" if stream.number == 1 else "stderr"
            _write(
                2,
                f"{stream.label}monarch dropped {dropped:,} bytes of {name}: the proc wrote "
                "faster than the controller could print.\n",
            )

    def _close_window(self, uid: str) -> None:
        if window := self._windows.pop(uid, None):
            window.print()

    def _print_held(self) -> None:
        self._due.clear()
        for stream in self._streams.values():
            self._emit_partial(stream)
            self._confess(stream)
        for uid in list(self._windows):
            self._close_window(uid)
