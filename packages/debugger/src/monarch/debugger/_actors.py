"""The actors through which ranks and programs reach the hub, in the controller's process.

Threading: no endpoint blocks. Those that answer later keep their port, and a
console gets a thread of its own.
"""

from __future__ import annotations

import linecache
import os
import select
import sys
import threading
from functools import partial
from importlib.util import find_spec
from typing import Any

from monarch.actor import Actor, Port, endpoint, extension, get_or_spawn_controller
from monarch.debugger._console import Console, table
from monarch.debugger._hooks import relay_breakpoints
from monarch.debugger._hub import DebugSessionInfo, hub

_CAST_PATIENCE = 30.0  # Ctrl-C cannot reach a console that is off the main thread.
_terminal = threading.Lock()  # one reader of the controller's stdin at a time


def debug_controller() -> Any:
    """Return the program's one `DebugController`, from the controller or any actor."""
    return _singleton("debug_controller", DebugController)


def debug_client() -> Any:
    """Return the program's one `DebugClient`, the 2025 form of `debug_controller`."""
    debug_controller()
    return _singleton("debug_client", DebugClient)


async def init_debugging(actor_mesh: object) -> Any:
    """Return `debug_client()`. No mesh needs preparing: every proc is ready to pause."""
    return debug_client()


def _singleton(name: str, actor: type[Actor]) -> Any:
    return extension.block_on(get_or_spawn_controller(name, actor))


class _Front(Actor):
    _leave_on_continue = False

    @endpoint(explicit_response_port=True)
    def wait_pending_session(self, port: Port[None]) -> None:
        """Answer once some rank is paused."""
        hub.answer_once_paused(port)

    @endpoint(explicit_response_port=True)
    def enter(self, port: Port[None]) -> None:
        """Run the `monarch_dbg>` prompt on the controller's stdin, and answer when it is left."""
        console = Console(hub, leave_on_continue=self._leave_on_continue, patience=_CAST_PATIENCE)

        def run() -> None:
            try:
                with _terminal:
                    console.run()
            except Exception as error:
                port.exception(error)
            else:
                port.send(None)

        threading.Thread(target=run, name="monarch-debugger", daemon=True).start()


class DebugClient(_Front):
    """The debugger of 2025, where `continue` also leaves the prompt."""

    _leave_on_continue = True

    @endpoint
    def list(self) -> Any:
        """Print and return (rank, coords, hostname, actor, function, line) of each paused rank."""
        sessions = hub.paused().values()
        print(table(sessions), flush=True)
        return [
            (s.rank, s.coords, s.hostname, s.actor_name, s.function, s.lineno) for s in sessions
        ]


class DebugController(_Front):
    """Holds the paused ranks. Endpoints with a leading underscore are the ranks' side."""

    def __init__(self) -> None:
        relay_breakpoints(in_proc=False)
        extension.proc_lost.append(hub.proc_lost)
        extension.at_exit.append(hub.release_all)

    @endpoint(explicit_response_port=True)
    def _paused(
        self,
        port: Port[str | None],
        id: str,
        info: DebugSessionInfo,
        address: Any,
        take_terminal: bool,
        text: str,
    ) -> None:
        first = not hub.paused()
        if not hub.pause(id, info, address, text, port):
            return
        if take_terminal:
            threading.Thread(
                target=_take_terminal, args=(id, info), name="monarch-debugger", daemon=True
            ).start()
        elif first:
            _announce(info)

    @endpoint
    def _resumed(self, id: str, text: str) -> None:
        hub.update(id, "running", text)

    @endpoint
    def _ended(self, id: str) -> None:
        hub.update(id, "ended", "")

    @endpoint
    def _source(self, filename: str) -> Any:
        return linecache.getlines(filename)

    @endpoint
    def list(self, print_output: bool = True) -> Any:
        """Return a `DebugSessionInfo` for each paused rank, by actor name and rank."""
        sessions = [*hub.paused().values()]
        if print_output:
            print(table(sessions), flush=True)
        return sessions


def _announce(info: DebugSessionInfo) -> None:
    try:
        find_spec("monarch.tools.cli")
        command = "monarch"
    except ImportError:
        command = "python -m monarch.debugger"
    print(
        f"{info.actor_name} rank {info.rank} is paused in {info.function}, line {info.lineno}. "
        f"To attach, run: {command} debug --pid {os.getpid()}",
        file=sys.stderr,
        flush=True,
    )


def _take_terminal(id: str, info: DebugSessionInfo) -> None:
    """Give a paused remote function the controller's terminal, when its turn comes."""
    with _terminal:
        try:
            if id in hub.paused():
                Console(hub, partial(_read_while_paused, id)).attach(id, info, to_end_of_call=False)
        except (EOFError, OSError):
            pass
    if id in hub.paused():
        _announce(info)


def _read_while_paused(id: str, prompt: str) -> str:
    """Act as `input`, but give stdin back if another console resumes the rank."""
    if sys.stdin is None or sys.stdin is not sys.__stdin__ or "ipykernel" in sys.modules:
        return input(prompt)
    print(prompt, end="", flush=True)
    line = b""
    while not line.endswith(b"\n"):
        if id not in hub.paused():
            raise EOFError
        if select.select([0], [], [], 0.2)[0]:
            if not (byte := os.read(0, 1)):
                raise EOFError
            line += byte
    return line.decode(errors="replace").rstrip("\r\n")
