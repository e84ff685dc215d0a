"""Start and end the runtime of the program's main process."""

from __future__ import annotations

import atexit
import ctypes
import os
import socket
import sys
import threading
from collections.abc import Callable
from threading import RLock, Thread
from time import monotonic
from typing import Any

from monarch._core import settings
from monarch._core.actors.context import RootInstance
from monarch._core.futures.future import (
    Future,
    Promise,
    completed,
    log_unread_errors,
    wake_blocked_threads,
)
from monarch._core.host.launch import LocalAgent, start_local_agent
from monarch._core.logs.printer import Printer
from monarch._core.logs.records import name_actors_in_records
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import hooks, slot
from monarch._core.runtime.link import Loss
from monarch._core.runtime.runtime import Runtime
from monarch._core.shape import Shape
from monarch._core.supervision import faults

EXIT_PATIENCE = 1.0
"""How long actors may go on with their messages once the script has ended."""

_INTERRUPTED_PATIENCE = 0.3


class Client:
    """What only the main process has: the local agent and the printer of procs' output."""

    def __init__(self) -> None:
        address = (f"local-{os.urandom(6).hex()}", "client")
        self.pid = os.getpid()
        self.agent: LocalAgent | None = None
        self.ended: Promise[None] | None = None
        self.runtime = runtime = Runtime(address, address, self._start_agent, self._agent_lost)
        runtime.root = RootInstance(runtime, "client", Placement.at(address), Shape.of({}), 0)
        runtime.bootstrapped.set_result(None)
        self.printer = Printer(address[0], runtime.control.send)
        runtime.control.on("output", self.printer.take)
        runtime.control.on("log_options", self.printer.configure)
        runtime.control.on("run", self._run_for_guest)
        name_actors_in_records()

    def _run_for_guest(self, *request: Any) -> None:
        from monarch._core.meshes.live import run_for_guest

        run_for_guest(*request)

    def _start_agent(self) -> socket.socket:
        self.agent = start_local_agent(self.runtime.address[0])
        return self.agent.socket

    def _agent_lost(self, reason: str) -> None:
        if self.ended is not None:
            loss = Loss("the program called shutdown_context() or is ending", True)
        else:
            loss = Loss(f"The host agent is gone ({reason}), and its procs with it.", False)
        self.runtime.supervisor.on_all_lost(loss)
        self.runtime.links.end_all(loss)
        self.runtime.casts.end_all(loss)

    def end(self, patience: float, timeout: float) -> None:
        assert self.ended is not None
        try:
            deadline = monotonic() + timeout
            _wait_quietly(
                self.runtime.supervisor.stop_children(self.runtime.root, patience), timeout
            )
            self.printer.flush(max(deadline - monotonic(), _INTERRUPTED_PATIENCE))
        finally:
            self.runtime.control.connection.close()
            if self.agent is not None:
                self.agent.wait(max(patience, 1.0))
            self.ended.set_result(None)


client: Client | None = None
_starting = RLock()


def start() -> Runtime:
    """Make this process a client, unless it already has a runtime."""
    global client
    with _starting:
        if slot.current is None:
            client = Client()
            client.runtime.poller.start()
            slot.current = client.runtime
            faults.allow_interrupts()
            atexit.unregister(_at_exit)
            atexit.register(_at_exit)
            _before_threads_are_joined(_after_interrupt)
        return slot.current


def running_client() -> Client | None:
    """Return the client, if this process is one."""
    return client if client is not None and client.runtime is slot.current else None


def check_running() -> None:
    if client is not None and client.ended is not None and client.runtime is slot.current:
        raise RuntimeError(
            "shutdown_context() has ended this program's runtime, so nothing more can be spawned."
        )


def stop_children() -> None:
    """Stop every mesh that the client owns, and wait. The runtime stays usable."""
    if (running := running_client()) is not None:
        runtime = running.runtime
        runtime.supervisor.stop_children(runtime.root, 0.0)._block(None)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Start stopping this program's actors and procs for good. It also happens at exit."""
    running = running_client()
    if running is None:
        return completed(None)
    patience = settings.get("stop_actor_timeout")
    timeout = host_timeout or patience + 2 * settings.get("cleanup_timeout")

    def in_background(end: Callable[..., None], *args: Any) -> None:
        Thread(target=end, args=args, name="monarch-shutdown", daemon=True).start()

    return _begin_end(running, in_background, patience, timeout)


def _begin_end(
    running: Client, run: Callable[..., None], patience: float, timeout: float
) -> Future[None]:
    if running.ended is None:
        hooks.run_all(hooks.at_exit)
        log_unread_errors()
        running.ended = Promise("the runtime to shut down")
        slot.ending = True
        run(running.end, patience, timeout)
    return running.ended.future


def _before_threads_are_joined(callback: Callable[[], None]) -> None:
    try:
        threading._register_atexit(callback)  # type: ignore[attr-defined]
    except RuntimeError:
        pass  # The interpreter is already shutting down.


def _was_interrupted() -> bool:
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def _after_interrupt() -> None:
    """After Ctrl-C, end now: Python would first join threads that may wait for ever on us."""
    if _was_interrupted() and running_client() is not None:
        slot.interrupted = True
        wake_blocked_threads()
        _at_exit()


def _at_exit() -> None:
    running = running_client()
    if running is None:
        return
    interrupted = _was_interrupted()
    patience = _INTERRUPTED_PATIENCE if interrupted else EXIT_PATIENCE
    timeout = 3 * patience + (0 if interrupted else 2 * settings.get("cleanup_timeout"))
    try:
        if faults.report_pending():
            _fail_the_exit()
        _wait_quietly(
            _begin_end(running, lambda end, *args: end(*args), patience, timeout), timeout
        )
    except KeyboardInterrupt:
        pass  # The agent ends the procs when this process is gone.


def _fail_the_exit() -> None:
    # Python's exit hooks cannot set the status, and `os._exit` would skip the remaining ones.
    # C's run after Python has finished, the last registered first.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
    libc.__cxa_atexit(libc.fflush, None, None)


def _wait_quietly(future: Future[Any], timeout: float) -> None:
    try:
        future._block(timeout)
    except TimeoutError:
        pass  # What is left is killed by the agent.
