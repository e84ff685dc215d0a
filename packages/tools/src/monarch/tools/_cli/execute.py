"""`monarch exec`."""

import argparse
import json
import sys
import uuid
from pathlib import Path

from monarch.tools._cli import apply, contexts
from monarch.tools._cli.output import note

HELP = "run a command on the hosts of the applied job"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--one", action="store_true", help="rank 0 of the first mesh (the default)")
    where.add_argument("--all", action="store_true", help="every rank of every mesh")
    where.add_argument("--mesh", metavar="NAME", help="every rank of one mesh")
    where.add_argument("--point", metavar="DIM=I,...", help="one place in the first mesh")
    parser.add_argument("--per-host", metavar="DIM=N", help="ranks on each host (default: one)")
    parser.add_argument("-e", "--env", action="append", default=[], metavar="NAME=VALUE")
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


def _numbers(text: str | None, option: str) -> dict[str, int] | None:
    from monarch.job import parse_options

    if text is None:
        return None
    try:
        return {dim: int(value) for dim, value in parse_options(text).items()}
    except ValueError:
        raise ValueError(f"{option} takes whole numbers such as gpus=2, not {text!r}.") from None


def _variables(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair[1:]:
            raise ValueError(f"-e takes NAME=VALUE, not {pair!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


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


def run(args: argparse.Namespace) -> int:
    from monarch.job import exec_command

    command, env = _command(args), _variables(args.env)
    point, per_host = _numbers(args.point, "--point"), _numbers(args.per_host, "--per-host")
    whole = args.all or args.mesh is not None
    folder = args.output_dir
    if folder is None and whole and not args.stream:
        folder = f"/tmp/monarch-exec-{uuid.uuid4().hex[:12]}"
    meshes = apply.current_meshes()
    names = list(meshes) if args.all else [apply.named(meshes, args.mesh)]
    if folder is not None:
        note(f"Output goes to {folder}/<mesh>/<rank>/stdout.txt and stderr.txt on the hosts.")
    try:
        running = {
            name: exec_command(
                meshes[name],
                command,
                env=env,
                workdir=args.workdir,
                output_dir=folder and f"{folder}/{name}",
                rank=None if whole or point else 0,
                point=point,
                per_host=per_host,
            )
            for name in names
        }
        codes = {name: future.get() for name, future in running.items()}
    finally:
        if args.kill:
            contexts.kill()
    if args.json:
        print(json.dumps({"exit_codes": codes, "output_dir": folder}))
    return max(codes.values())
