"""Run a command on the hosts of a mesh.

Threading: `exec_command` returns at once; a thread relays the output and resolves its future.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monarch.actor import Future, HostMesh


def exec_command(
    host_mesh: HostMesh,
    cmd: str | Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Run `cmd` once a host, or once for each point of `per_host`; give the highest exit code.

    A string is a shell command, and a list is run as it is, except that one starting with `-m`
    or a `.py` file is given to the worker's Python. `rank` or `point` picks some of the ranks.
    Each gets `MONARCH_RANK_<dim>` and `MONARCH_SIZE_<dim>`. Output comes to this process line
    by line, or with `output_dir` goes to `<output_dir>/<rank>/std{out,err}.txt` on the workers.
    """
    from monarch.actor.extension import Promise
    from monarch.job._exec_actor import Runner

    if not cmd:
        raise ValueError("exec_command needs a command to run.")
    if rank is not None and point is not None:
        raise ValueError("Give rank or point, not both.")
    words = ["sh", "-c", cmd] if isinstance(cmd, str) else [os.fspath(word) for word in cmd]
    procs = host_mesh.spawn_procs(per_host=dict(per_host) if per_host else None)
    try:
        folders = [None if path is None else os.fspath(path) for path in (workdir, output_dir)]
        runners = procs.spawn("exec", Runner, dict(env or {}), *folders)
        chosen = runners.slice(**point) if point else runners
        if rank is not None:
            chosen = runners.flatten("rank").slice(rank=rank)
    except BaseException:
        procs.stop()
        raise
    promise: Promise[int] = Promise()

    def run() -> None:
        try:
            try:
                code = _relay(chosen, words)
            finally:
                procs.stop().get()
        except Exception as error:
            promise.set_exception(error)
        else:
            promise.set_result(code)

    threading.Thread(target=run, name="monarch-exec", daemon=True).start()
    return promise.future


def _relay(runners: Any, words: list[str]) -> int:
    from monarch.actor import Channel, send

    port: Any
    port, events = Channel.open()
    # Failures arrive on the same port as the output, so one wait covers both.
    send(runners.run, (words, port), {}, port=port)
    codes: list[int] = []
    replies = 0
    while min(len(codes), replies) < len(runners):
        match events.recv().get():
            case None:
                replies += 1
            case int(code):
                codes.append(code)
            case name, text:
                print(text, end="", file=getattr(sys, name), flush=True)
    return max(codes)
