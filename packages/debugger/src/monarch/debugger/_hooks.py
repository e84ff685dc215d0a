"""Prepare a process to be debugged, at almost no cost: pdb itself is not imported.

`breakpoint()` calls `pdb.set_trace`, so replacing that one function serves both,
and `PYTHONBREAKPOINT` keeps its meaning.

Threading: `prepare_proc` runs once, on a new proc's main thread. The hooks run on
the thread that hits a breakpoint or fails. One thread sleeps until stacks are asked for.
"""

from __future__ import annotations

import _thread
import faulthandler
import fcntl
import os
import signal
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

FORCE_SIGNAL = signal.SIGRTMIN + 5
STACK_FILE = "monarch-stacks:"

_installed = False


def prepare_proc() -> None:
    """The `monarch.proc_hooks` entry."""
    relay_breakpoints(in_proc=True)
    _offer_stacks()


def relay_breakpoints(*, in_proc: bool) -> None:
    """Send breakpoints to the controller: all of a proc's, or those of a client's actors."""
    global _installed
    from monarch.actor import extension

    if _installed:
        return
    _installed = True
    extension.endpoint_failed.append(_on_failure)
    if "pdb" in sys.modules:
        _replace_set_trace(sys.modules["pdb"], in_proc)
    else:
        sys.meta_path.insert(0, _PdbFinder(in_proc))


def _replace_set_trace(pdb: Any, in_proc: bool) -> None:
    def set_trace(*, header: str | None = None, **options: Any) -> None:
        from monarch.debugger import _pdb

        frame = sys._getframe(1)
        if in_proc or _pdb.in_actor(frame):
            _pdb.pause(frame, header)
        else:
            if header is not None:
                print(header)
            pdb.Pdb().set_trace(frame)

    pdb.set_trace = set_trace


class _PdbFinder:
    def __init__(self, in_proc: bool) -> None:
        self._in_proc = in_proc

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name) if name == "pdb" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_replace(module: ModuleType) -> None:
            execute(module)
            _replace_set_trace(module, self._in_proc)

        spec.loader.exec_module = execute_and_replace
        return spec  # type: ignore[no-any-return]


def _on_failure(error: BaseException) -> None:
    from monarch.actor import extension

    always = extension.setting("post_mortem_on_error")
    if always or "monarch.debugger._pdb" in sys.modules:
        from monarch.debugger import _pdb

        _pdb.post_mortem(error, always)


def _offer_stacks() -> None:
    """Write all stacks on request, with or without the GIL, to a file found through /proc."""
    root = sys._getframe()
    while root.f_back is not None:
        root = root.f_back
    requests, _ = os.pipe()  # The write end stays open, so that a read waits.
    # The main thread is written last, so its outermost frame tells a reader the dump is whole.
    file = os.memfd_create(f"{STACK_FILE}{requests}:line {root.f_lineno} in {root.f_code.co_name}")
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    faulthandler.register(FORCE_SIGNAL, file, all_threads=True)
    # Not a Python signal handler: that would wait for a collective on the main thread to
    # return, and would make a system call in the program's C code fail with EINTR.
    _thread.start_new_thread(_answer_requests, (requests, file))


def _answer_requests(requests: int, file: int) -> None:
    with suppress(OSError):  # The program closed the pipe.
        while os.read(requests, 4096):
            with suppress(Exception):  # Unanswered, the reader tries another way.
                import json

                from monarch.debugger._frames import own_stacks

                os.write(file, f"\n{json.dumps(own_stacks())}\n".encode())
