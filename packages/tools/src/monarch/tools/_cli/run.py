"""`monarch run`: torchrun's job, on a mesh.

Each rank is a real interpreter started by its proc, so the script owns its main
thread, its signals and `__main__`, as it does under torchrun.
"""

from __future__ import annotations

import argparse
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from monarch.tools._cli import apply
from monarch.tools._cli.output import note

if TYPE_CHECKING:
    from monarch.actor import HostMesh

HELP = "run an unchanged torchrun script on N procs of each host"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        dest="count",
        type=_positive,
        default=1,
        metavar="N",
        help="ranks on each host (default: 1)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--job", action="store_true", help="use the applied job's first mesh")
    where.add_argument("--mesh", metavar="NAME", help="use this mesh of the applied job")
    where.add_argument(
        "--workers", action="append", help="use running `monarch worker`s: 'a:26600,b:26600'"
    )
    apply.add_ssh_arguments(parser, where)
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module")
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
    elif args.module or os.path.exists(args.script):
        yield this_host()
    else:
        raise FileNotFoundError(f"There is no script {args.script!r}. For a module, add -m.")


def _rank_class() -> Any:
    """Made here so that it travels by value, to hosts that lack this package."""
    import subprocess
    import sys
    import threading

    from monarch.actor import Actor, Port, current_rank, endpoint

    class Rank(Actor):
        child: subprocess.Popen[bytes] | None = None

        @endpoint(explicit_response_port=True)
        def launch(self, port: Port[Any], words: list[str], cwd: str, env: dict[str, str]) -> None:
            rank = current_rank().rank
            port.return_undeliverable = False
            try:
                child = self.child = subprocess.Popen(
                    [sys.executable, "-u", *words],
                    cwd=cwd if os.path.isdir(cwd) else None,
                    env=os.environ | env,
                )
            except OSError as error:
                port.exception(error)
                return
            threading.Thread(target=lambda: port.send((rank, child.wait())), daemon=True).start()

        def __cleanup__(self, error: Exception | None) -> None:
            if self.child is not None:
                self.child.terminate()
                try:
                    self.child.wait(2)
                except subprocess.TimeoutExpired:
                    self.child.kill()

    return Rank


def run(args: argparse.Namespace) -> int:
    from monarch.actor import extension
    from monarch.spmd import setup_torch_elastic_env

    words = ["-m"] * args.module + [args.script, *args.arguments]
    env = {
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
    rank, code = None, 0
    with _hosts(args) as hosts:
        procs = hosts.spawn_procs({"gpus": args.count}, name="run")
        try:
            setup_torch_elastic_env(procs)
            ranks = extension.spawn_service(procs, "run", _rank_class())
            for reply in ranks.launch.stream(words, os.getcwd(), env):
                rank, code = reply.get()
                if code:
                    break  # Its peers may be waiting for it in a collective.
        finally:
            procs.stop().get()
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        note(f"monarch run: rank {rank} {how}, so the others were stopped.")
    code = 128 - code if code < 0 else code
    if args.json:
        failed = rank if code else None
        print(json.dumps({"ranks": len(procs), "exit_code": code, "failed": failed}))
    return code
