"""`monarch debug` and `monarch stacks`, which reach a running controller from outside.

Threading: the command's main thread. Imports wait until a command runs, to keep `--help` quick.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import shlex
from contextlib import suppress
from typing import Any

_TIMEOUT = 20.0


def _add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=int, help="the controller's pid, if several are running")


def _choose(pid: int | None) -> Any:
    from monarch.actor import extension

    running = extension.live_controllers()
    chosen = [controller for controller in running if pid in (None, controller.pid)]
    if len(chosen) == 1:
        return chosen[0]
    if not running:
        raise LookupError(
            "No Monarch program of yours is running on this machine. Run this where the "
            "controller is, as the same user."
        )
    problem = "Several programs are running" if chosen else f"No controller has pid {pid}"
    choices = "".join(f"\n  --pid {c.pid}  {shlex.join(c.argv)}" for c in running)
    raise LookupError(f"{problem}. Choose from:{choices}")


class _FarHub:
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    def __getattr__(self, method: str) -> Any:
        from monarch.debugger._hub import ask

        return lambda *args: self._controller.run(ask, method, *args)


class Debug:
    HELP = "talk to ranks that are paused at a breakpoint"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_pid(parser)
        parser.add_argument("--host", default="localhost", help="only this machine is accepted")
        parser.add_argument("--port", type=int, help="ignored: the debugger opens no port")

    def run(self, args: argparse.Namespace) -> int:
        from monarch.debugger._console import Console

        if args.host not in ("localhost", "127.0.0.1", "::1", os.uname().nodename):
            raise ValueError(
                "The debugger does not listen on the network. Run it on the controller's "
                f"machine: ssh -t {shlex.quote(args.host)} monarch debug"
            )
        hub = _FarHub(_choose(args.pid))
        if args.json:
            print(json.dumps([dataclasses.asdict(info) for info in hub.paused().values()]))
            return 0
        if os.isatty(0):
            with suppress(ImportError):
                import readline  # noqa: F401 (gives `input` history and editing)
        try:
            Console(hub).run()
        except ConnectionError:
            print("The program has ended.")
        return 0


class Stacks:
    HELP = "show every rank's Python stack, grouping identical ones"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_pid(parser)
        parser.add_argument("--all", action="store_true", help="keep the runtime's own frames")
        parser.add_argument(
            "--timeout", type=float, default=_TIMEOUT, help="seconds to wait for one process"
        )

    def run(self, args: argparse.Namespace) -> int:
        from monarch.debugger import _dump, _frames, _stacks

        controller = _choose(args.pid)
        near, far = _stacks.split(controller.procs(timeout=args.timeout))
        dumps = _dump.dump_all([proc.pid for proc in near], args.all, args.timeout)
        stuck = "the controller does not answer"
        try:
            threads = controller.run(_frames.own_stacks, timeout=args.timeout)
        except TimeoutError:
            threads = _dump.by_py_spy(controller.pid, args.timeout)
            dumps += [f"{stuck}, and other hosts are reached through it"] * len(far)
        else:
            dumps += controller.run(_stacks.dump_far, far, args.all, args.timeout)
        own = _frames.tidy(threads, args.all) if threads else f"{stuck}; py-spy could read it"
        groups = _stacks.group(near + far, dumps)
        groups.append(_stacks.make_group("controller", [], [controller.pid], [os.uname()[1]], own))
        if args.json:
            print(json.dumps([_as_json(group) for group in groups], indent=2))
        else:
            print(*groups, sep="\n\n")
        return int(any(group.error for group in groups))


def _as_json(group: Any) -> dict[str, Any]:
    return {**vars(group), "threads": [[f._asdict() for f in stack] for stack in group.threads]}


debug = Debug()
stacks = Stacks()
