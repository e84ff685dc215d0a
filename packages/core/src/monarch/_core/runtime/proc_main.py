"""The life of a proc: bootstrap, host actors, and exit when the agent says so.

Templates import this module before they fork, so importing it starts no thread.
Threading: the main thread runs the bootstrap and then only waits for the end.
"""

from __future__ import annotations

import atexit
import os
import pickle
import socket
import sys
from queue import SimpleQueue
from threading import Timer
from typing import Any, NoReturn

import monarch.actor  # noqa: F401 - loaded once, in the template
from monarch._core import plugins, settings
from monarch._core.actors.context import RootInstance
from monarch._core.actors.errors import pack_error
from monarch._core.futures.future import log_unread_errors
from monarch._core.logs import records
from monarch._core.meshes.bootstrap import run_bootstrap
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import hooks, slot
from monarch._core.runtime.runtime import Runtime
from monarch._core.runtime.wire import ProcAddress
from monarch._core.shape import Shape

_FLUSH_PATIENCE = 5.0


def serve(
    control: socket.socket, address: ProcAddress, incarnation: int, rank: int, order: dict[str, Any]
) -> NoReturn:
    """Be the proc of root rank `rank` in the mesh that `order` describes."""
    settings.adopt(order["settings"])
    client, classic, bootstrap = pickle.loads(order["payload"])
    runtime = Runtime(address, client, lambda: control, lambda reason: os._exit(1))
    placement = Placement(order["uid"], order["name"], tuple(order["hosts"]), order["per_host"])
    shape = Shape.of(dict(zip(order["labels"], order["sizes"], strict=True)))
    runtime.root = RootInstance(runtime, order["name"], placement, shape, rank, classic)
    exits: SimpleQueue[str] = SimpleQueue()

    def on_exit(reason: str) -> None:
        exits.put(reason)
        if not runtime.bootstrapped.future.done():
            # No actor has started, so there is nothing to clean up after a stuck bootstrap.
            runtime.poller.call_later(1.0, lambda: runtime.bootstrapped.future.done() or _exit())

    runtime.control.on("exit", on_exit)
    runtime.control.on("redirect_stdout", records.redirect_stdout, with_fd=True)
    runtime.control.send(("booted", os.getpid()))
    records.name_actors_in_records()
    slot.current = runtime
    plugins.run_proc_hooks()
    runtime.control.open()
    runtime.poller.start()
    try:
        run_bootstrap(bootstrap)
    except BaseException as error:
        runtime.bootstrapped.set_result(pack_error(error))
    else:
        runtime.bootstrapped.set_result(None)
    _end(runtime, exits.get())


def _end(runtime: Runtime, reason: str) -> NoReturn:
    try:
        patience = settings.get("stop_actor_timeout")
        for services in (False, True):
            runtime.directory.stop_all(reason, patience, services=services)._block(None)
        runtime.supervisor.stop_children(runtime.root, 1.0)._block(None)
        hooks.run_all(hooks.at_exit)
        log_unread_errors()
        slot.ending = True
        runtime.flush(_FLUSH_PATIENCE)
        watchdog = Timer(settings.get("cleanup_timeout"), _exit)
        watchdog.daemon = True
        watchdog.start()
        atexit._run_exitfuncs()
    finally:
        _exit()


def _exit() -> NoReturn:
    # Users' threads and abandoned endpoints must not keep a stopped proc alive.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)
