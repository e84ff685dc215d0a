"""Run pdb on a rank, with the controller's hub as its terminal.

A session lasts as long as the call. While it runs freely nothing traces it: the
`Session` sits in the `f_trace` slot of the call's outermost frame, where a later
breakpoint or the traceback of a failure finds it, and whose death ends it.

Threading: everything runs on the paused thread. The proc's other threads, and so
its messaging, carry on.
"""

from __future__ import annotations

import _thread
import bdb
import ctypes
import dis
import linecache
import os
import pdb
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from monarch.actor import ActorError, context, extension, this_proc
from monarch.debugger._actors import debug_controller
from monarch.debugger._hub import DebugSessionInfo

_SUSPENSIONS = (dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"])
_fetched: set[str] = set()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_actor(frame: FrameType) -> bool:
    return any(_module(f).startswith("monarch._core.actors") for f in _outwards(frame))


def _is_caller(frame: FrameType) -> bool:
    name = _module(frame)
    return name.partition(".")[0] in ("monarch", "asyncio") and "._core.tracing" not in name


def _entry(frame: FrameType) -> FrameType:
    """Return the outermost frame of the endpoint, remote function or task that `frame` is in."""
    return next(f for f in _outwards(frame) if f.f_back is None or _is_caller(f.f_back))


class Session:
    """One call's conversation with the hub, and the file that pdb reads and writes."""

    def __init__(self, entry: FrameType) -> None:
        self._hub = debug_controller()
        self._id = uuid.uuid4().hex
        self._output: list[str] = []
        self._tensor = entry.f_back is not None and "tensor_engine" in _module(entry.f_back)
        instance = context().actor_instance
        self._name = "remote" if self._tensor else instance.name
        self._point = instance.rank
        self.place = ("", 0)
        self.released = False

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        """Ignore events, should another tool start tracing this thread."""

    def __del__(self) -> None:
        # The collector may run this while the runtime holds a lock, so another thread sends.
        with suppress(RuntimeError, AttributeError):
            _thread.start_new_thread(_tell, (self._hub._ended, self._id))

    def write(self, text: str) -> int:
        self._output.append(text)
        return len(text)

    def flush(self) -> None:
        """Output leaves with the next prompt."""

    def _take(self) -> str:
        text, self._output = "".join(self._output), []
        return text

    def readline(self) -> str:
        info = DebugSessionInfo(
            self._name, self._point.rank, dict(self._point), os.uname().nodename, *self.place
        )
        address = extension.addresses_of(this_proc())[0]
        try:
            call = self._hub._paused.call_one(self._id, info, address, self._tensor, self._take())
            line = extension.block_on(call)
        except (RuntimeError, ActorError):
            line = None  # The controller is going, and nobody is left to resume us.
        self.released = line is None
        return f"{'continue' if line is None else line}\n"

    def resumed(self) -> None:
        _tell(self._hub._resumed, self._id, self._take())

    def fetch_source(self, frame: FrameType) -> None:
        """Get source that is missing here, or that came by value from the controller's script."""
        name = frame.f_code.co_filename
        if name in _fetched or (_module(frame) != "__main__" and os.path.exists(name)):
            return
        _fetched.add(name)
        with suppress(RuntimeError):
            if lines := extension.block_on(self._hub._source.call_one(name)):
                for key in (name, os.path.abspath(name)):
                    linecache.cache[key] = (sum(map(len, lines)), None, lines, name)


def _tell(endpoint: Any, *args: object) -> None:
    with suppress(RuntimeError):  # The runtime has shut down.
        endpoint.call_one(*args)


class RankPdb(pdb.Pdb):
    """pdb that sees only one call, and never stops in the runtime, which may be holding a lock."""

    def __init__(self, session: Session, entry: FrameType) -> None:
        terminal: Any = session
        super().__init__(
            stdin=terminal, stdout=terminal, skip=["monarch.*"], nosigint=True, readrc=False
        )
        self.breaks = {}  # bdb would share those of other actors in this process.
        self.session = session
        self.entry = entry

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        first = next((i for i, (frame, _) in enumerate(stack) if frame is self.entry), 0)
        for frame, _ in stack[first:]:
            self.session.fetch_source(frame)
        frame, line = stack[index]
        self.session.place = (f"{_module(frame)}.{frame.f_code.co_name}", line)
        return stack[first:], max(index - first, 0)

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and _entry(frame) is self.entry

    def precmd(self, line: str) -> str:
        if self.session.released:
            self._clear_breaks()
        return super().precmd(line)

    def do_clear(self, arg: str) -> Any:
        """cl(ear) [filename:lineno | bpnumber...]: with no argument, clear all breakpoints."""
        # pdb would ask for confirmation on the proc's own stdin.
        return super().do_clear(arg) if arg else self._clear_breaks()

    do_cl = do_clear

    def do_interact(self, arg: str) -> None:
        """Not available: it would use the proc's own stdin. Enter statements at this prompt."""
        self.error("`interact` is not available on a rank. Enter statements at this prompt.")

    def do_run(self, arg: str) -> None:
        """Not available: a call cannot be restarted."""
        self.error("A call cannot be restarted. Use `continue`, and call the endpoint again.")

    do_restart = do_run

    def default(self, line: str) -> None:
        super().default(line)
        if sys.version_info < (3, 13) and (frame := self.curframe) is not None:
            # Otherwise `where`, `up` or `ll` would undo an assignment, by reading `f_locals`.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            self.curframe_locals = frame.f_locals

    def _clear_breaks(self) -> None:
        for name, lines in list(self.breaks.items()):
            for line in list(lines):
                self.clear_break(name, line)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if "entry" not in vars(self):
            return None
        returning = (
            event == "return"
            and frame is self.entry
            and frame.f_code.co_code[frame.f_lasti] not in _SUSPENSIONS
        )
        try:
            result = super().trace_dispatch(frame, event, arg)
        except bdb.BdbQuit:
            self.let_go(frame)
            raise
        if returning or sys.gettrace() is None:
            self.let_go(frame)
            return None
        return result

    def let_go(self, frame: FrameType | None) -> None:
        """Stop tracing, and drop every reference that would outlive the call."""
        sys.settrace(None)
        self._clear_breaks()
        for outer in _outwards(frame):
            if getattr(outer.f_trace, "__self__", None) is self:
                outer.f_trace = None
                if "__exception__" in outer.f_locals:  # Python 3.13.0 cannot delete from it.
                    outer.f_locals["__exception__"] = None
        self.entry.f_trace = self.session
        self.session.resumed()
        vars(self).clear()


def _session(found: object, entry: FrameType) -> Session | None:
    try:
        return found if isinstance(found, Session) else Session(entry)
    except RuntimeError as error:
        # The program is ending, so nobody could resume a pause.
        print(f"Not pausing in {entry.f_code.co_name}: {error}", file=sys.stderr)
        return None


def pause(frame: FrameType, header: str | None) -> None:
    entry = _entry(frame)
    found: Any = entry.f_trace
    debugger = getattr(found, "__self__", None)
    if not isinstance(debugger, RankPdb):
        if (session := _session(found, entry)) is None:
            return
        debugger = RankPdb(session, entry)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)


def post_mortem(error: BaseException, always: bool) -> None:
    """Open the failed frame if this call has hit a breakpoint, or if `always`."""
    if not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
        return
    trace = error.__traceback__
    while trace is not None and _is_caller(trace.tb_frame):
        trace = trace.tb_next
    if trace is None:
        return
    entry = trace.tb_frame
    marked = [f for f, _ in traceback.walk_tb(trace) if isinstance(f.f_trace, Session)]
    if not marked and not always:
        return
    if (session := _session(marked and marked[0].f_trace, entry)) is None:
        return
    debugger = RankPdb(session, entry)
    try:
        debugger.message("".join(traceback.format_exception_only(error)) + "Post-mortem:")
        debugger.reset()
        debugger.interaction(None, trace)
    finally:
        debugger.let_go(None)
        # The traceback outlives the call, so the frames must not keep the session open.
        for frame in (entry, *marked):
            frame.f_trace = None
