"""`monarch ps`."""

from __future__ import annotations

import argparse
import shlex
import time
from typing import Any

from monarch.tools._cli import options
from monarch.tools._cli.output import note, show, size, table

HELP = "list running programs: their meshes, ranks, memory, queues and current endpoints"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=int, help="only the controller with this pid")
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        default=5.0,
        help="seconds to wait for procs (default: 5)",
    )


def _activity(timeout: float) -> dict[Any, list[Any]]:
    """Ask each proc what its actors are doing. Runs in the controller."""
    from monarch.actor import Actor, endpoint, extension, this_proc

    class Reporter(Actor):  # travels by value, to hosts that lack this package
        @endpoint
        def report(self) -> tuple[Any, list[Any]]:
            return extension.addresses_of(this_proc())[0], extension.local_actors()

    meshes = extension.live_proc_meshes().get(timeout)
    reporters = [extension.spawn_service(mesh, "ps", Reporter) for mesh in meshes]
    replies = [reply for reporter in reporters for reply in reporter.report.stream()]
    deadline = time.monotonic() + timeout
    found = {}
    for reply in replies:
        try:
            address, actors = reply.get(max(deadline - time.monotonic(), 0))
        except (TimeoutError, RuntimeError):
            continue  # It holds its GIL or has just ended; its row says it did not answer.
        found[address] = actors
    for reporter in reporters:
        reporter.stop()
    return found


def _describe(controller: Any, timeout: float) -> dict[str, Any]:
    procs = controller.procs(timeout=max(timeout, 10))
    try:
        activity = controller.run(_activity, timeout, timeout=2 * timeout + 1)
    except TimeoutError:
        activity = {}
    return {
        "pid": controller.pid,
        "argv": list(controller.argv),
        "cwd": controller.cwd,
        "procs": [
            {
                "mesh": proc.mesh,
                "rank": proc.rank,
                "coords": proc.coords,
                "hostname": proc.hostname,
                "pid": proc.pid,
                "memory_bytes": proc.memory,
                "answered": proc.address in activity,
                "actors": [
                    {"name": name, "queued": queued, "endpoint": method}
                    for name, _, queued, method in activity.get(proc.address, [])
                ],
            }
            for proc in sorted(procs, key=lambda proc: (proc.mesh, proc.uid, proc.rank))
        ],
    }


def _text(program: dict[str, Any]) -> str:
    rows: list[tuple[object, ...]] = [
        ("MESH", "RANK", "HOST", "PID", "MEMORY", "ACTOR", "QUEUED", "ENDPOINT")
    ]
    for proc in program["procs"]:
        place = (proc["mesh"], proc["rank"], proc["hostname"], proc["pid"])
        actors = [(a["name"], a["queued"], a["endpoint"] or "-") for a in proc["actors"]]
        nobody = ("-", "-", "-" if proc["answered"] else "(no answer)")
        rows += [(*place, size(proc["memory_bytes"]), *actor) for actor in actors or [nobody]]
    title = f"controller {program['pid']}: {shlex.join(program['argv'])}"
    return f"{title}\n{table(rows) if program['procs'] else 'no procs'}"


def run(args: argparse.Namespace) -> int:
    from monarch.actor import extension

    programs, status = [], 0
    for controller in extension.live_controllers():
        if args.pid in (None, controller.pid):
            try:
                programs.append(_describe(controller, args.timeout))
            except ConnectionError:
                continue  # It ended as we asked.
            except (TimeoutError, PermissionError) as error:
                note(f"monarch ps: {error}")
                status = 1
    if args.pid is not None and not programs and not status:
        raise LookupError(f"No controller of yours has pid {args.pid}. `monarch ps` lists them.")
    text = "\n\n".join(map(_text, programs))
    if not text and not status:
        text = "No Monarch program of yours is running on this machine."
    show(args, programs, text)
    return status
