"""`monarch run`: torchrun's command line, on a mesh."""

from __future__ import annotations

import argparse
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from monarch.tools._cli import apply, options
from monarch.tools._cli.frame import unwinding_on_signals
from monarch.tools._cli.output import last_line, note

if TYPE_CHECKING:
    from monarch.actor import HostMesh

HELP = "run an unchanged torchrun script on N procs of each host"

_ONCE = (
    "Run this command once, not on each host, and name the hosts with --hosts, --workers or --job."
)


def _count(text: str) -> int | str:
    return text if text in ("gpu", "cpu", "auto") else options.whole_number(1)(text)


def _host_range(text: str) -> range:
    if not (match := re.fullmatch(r"([0-9]+)(?::([0-9]+))?", text)):
        raise argparse.ArgumentTypeError(f"expected N or MIN:MAX, got {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _node_rank(text: str) -> int:
    if text.strip() != "0":
        raise argparse.ArgumentTypeError(f"expected 0, got {text!r}. {_ONCE}")
    return 0


def _spellings(name: str) -> list[str]:
    return [f"--{name}", f"--{name.replace('-', '_')}"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        *_spellings("nproc-per-node"),
        dest="count",
        type=_count,
        default=1,
        metavar="N",
        help="ranks on each host: a number (default: 1), gpu, cpu or auto",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--job", action="store_true", help="use the applied job's first mesh")
    where.add_argument("--mesh", metavar="NAME", help="use this mesh of the applied job")
    where.add_argument(
        "--workers", action="append", help="use running `monarch worker`s: 'a:26600,b:26600'"
    )
    apply.add_ssh_arguments(parser, where)
    options.add_env(parser)
    group = parser.add_argument_group("as in torchrun")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module")
    kind.add_argument(*_spellings("no-python"), action="store_true", help="SCRIPT is a program")
    group.add_argument(
        *_spellings("max-restarts"),
        type=options.whole_number(0),
        default=0,
        metavar="N",
        help="start all ranks again after one fails, at most N times",
    )
    group.add_argument(*_spellings("master-addr"), metavar="HOST", help="default: the first host")
    group.add_argument(
        *_spellings("master-port"), type=options.port, metavar="PORT", help="default: a free one"
    )
    group.add_argument("--nnodes", type=_host_range, metavar="N", help="insist on N hosts")
    group.add_argument(*_spellings("rdzv-id"), metavar="ID", help="becomes TORCHELASTIC_RUN_ID")
    group.add_argument("--standalone", action="store_true", help="has no effect")
    for name in ("rdzv-backend", "rdzv-endpoint", "rdzv-conf", "monitor-interval", "tee"):
        group.add_argument(*_spellings(name), metavar="X", help="has no effect")
    group.add_argument(*_spellings("node-rank"), type=_node_rank, metavar="0", help="only 0")
    parser.add_argument("script", metavar="SCRIPT", help="a path that every host can read")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def _addresses(lists: list[str]) -> list[str]:
    from monarch.job import parse_hosts

    found = []
    for text in lists:
        if "://" in text:
            found += text.replace(",", " ").split()
            continue
        for host in parse_hosts(text):
            if host.count(":") > 1 and "[" not in host:
                host = f"[{host}]"
            found.append(f"tcp://{host}" + ("" if ":" in host.rpartition("]")[2] else ":26600"))
    return found


@contextmanager
def _hosts(args: argparse.Namespace) -> Iterator[HostMesh]:
    from monarch.actor import attach_to_workers, this_host

    if job := apply.ssh_job(args):
        try:
            yield job.state(None).hosts
        finally:
            job.kill()
    elif args.workers:
        hosts = attach_to_workers(workers=_addresses(args.workers))
        hosts.initialized.get()
        yield hosts
    elif args.job or args.mesh:
        meshes = apply.current_meshes()
        yield meshes[apply.named(meshes, args.mesh)]
    elif args.module or args.no_python or os.path.exists(args.script):
        yield this_host()
    else:
        raise FileNotFoundError(f"There is no script {args.script!r}. For a module, add -m.")


def _environment(args: argparse.Namespace) -> dict[str, str]:
    chosen = {"MASTER_ADDR": args.master_addr, "MASTER_PORT": args.master_port}
    return {
        "TORCHELASTIC_RUN_ID": args.rdzv_id or uuid.uuid4().hex,
        "TORCHELASTIC_MAX_RESTARTS": str(args.max_restarts),
        **{name: str(value) for name, value in chosen.items() if value},
        **dict(args.env),
    }


def run(args: argparse.Namespace) -> int:
    from monarch.tools._cli import ranks

    words, env = ["-m"] * args.module + [args.script, *args.arguments], _environment(args)
    with unwinding_on_signals(), _hosts(args) as hosts:
        if args.nnodes is not None and len(hosts) not in args.nnodes:
            raise ValueError(
                f"--nnodes does not allow the {len(hosts)} host(s) of this run. {_ONCE}"
            )
        count = ranks.count_devices(hosts, args.count) if type(args.count) is str else args.count
        for restarts in range(args.max_restarts + 1):
            env["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
            procs = hosts.spawn_procs({"gpus": count}, name="run")
            try:
                failure = ranks.first_failure(procs, not args.no_python, words, env)
            finally:
                procs.stop().get()
            if failure is None:
                break
            rank, code = failure
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            then = "starting all again" if restarts < args.max_restarts else "the run was stopped"
            note(f"monarch run: rank {rank} {how}; {then}.")
    status = 0 if failure is None else 128 - failure.code if failure.code < 0 else failure.code
    failed = None if failure is None else failure.rank
    last_line(
        args, {"ranks": len(procs), "exit_code": status, "failed": failed, "restarts": restarts}
    )
    return status
