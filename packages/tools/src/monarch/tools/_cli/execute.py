"""`monarch exec`."""

import argparse
import sys
import uuid
from pathlib import Path

from monarch.tools._cli import apply, contexts, options
from monarch.tools._cli.frame import unwinding_on_signals
from monarch.tools._cli.output import last_line, note

HELP = "run a command on the hosts of the applied job"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--one", action="store_true", help="rank 0 of the first mesh (the default)")
    where.add_argument("--all", action="store_true", help="every rank of every mesh")
    where.add_argument("--mesh", metavar="NAME", help="every rank of one mesh")
    where.add_argument(
        "--point", type=options.dimensions, metavar="DIM=I,...", help="one place in the first mesh"
    )
    parser.add_argument(
        "--per-host",
        type=options.dimensions,
        metavar="DIM=N",
        help="ranks on each host (default: one)",
    )
    options.add_env(parser)
    parser.add_argument("--workdir", help="the directory to run in")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--output-dir", help="write stdout.txt and stderr.txt here, on the hosts")
    output.add_argument("--stream", action="store_true", help="print output of --all or --mesh")
    parser.add_argument("--kill", action="store_true", help="kill the job afterwards")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--script", metavar="FILE", help="run this local bash script; - is stdin")
    what.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a Python module, with arguments"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")


def _command(args: argparse.Namespace) -> str | list[str]:
    words: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if args.script is not None:
        text = sys.stdin.read() if args.script == "-" else Path(args.script).read_text("utf-8-sig")
        return ["bash", "-c", text.replace("\r\n", "\n"), args.script, *words]
    if args.module:
        return ["-m", *args.module, *words]
    if not words:
        raise ValueError("Give a command, as in: monarch exec hostname")
    # As with ssh, one quoted argument is a line for the shell.
    return words[0] if len(words) == 1 and not words[0].endswith(".py") else words


def _execute(
    args: argparse.Namespace, command: str | list[str], folder: str | None
) -> dict[str, int]:
    from monarch.job import exec_command

    meshes = apply.current_meshes()
    names = list(meshes) if args.all else [apply.named(meshes, args.mesh)]
    if folder is not None:
        note(f"Output goes to {folder}/<mesh>/<rank>/stdout.txt and stderr.txt on the hosts.")
    running = {
        name: exec_command(
            meshes[name],
            command,
            env=dict(args.env),
            workdir=args.workdir,
            output_dir=folder and f"{folder}/{name}",
            rank=None if args.all or args.mesh is not None or args.point else 0,
            point=args.point,
            per_host=args.per_host,
        )
        for name in names
    }
    return {name: future.get() for name, future in running.items()}


def run(args: argparse.Namespace) -> int:
    command, folder = _command(args), args.output_dir
    if folder is None and (args.all or args.mesh is not None) and not args.stream:
        folder = f"/tmp/monarch-exec-{uuid.uuid4().hex[:12]}"
    with unwinding_on_signals():
        try:
            codes = _execute(args, command, folder)
        finally:
            if args.kill:
                contexts.kill()
    last_line(args, {"exit_codes": codes, "output_dir": folder})
    return max(codes.values())
