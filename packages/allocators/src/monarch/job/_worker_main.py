"""Run a worker on this host, in the ways that launchers need.

`serve` and `check` take an address. The other commands read one line of JSON from stdin, which
keeps the secret out of argv, and answer with one line that starts with `ANSWER`, so that a login
script's output cannot be mistaken for it.

Threading: the main thread serves; under `tied`, one more thread watches stdin.
"""

import argparse
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from monarch.job import _processes
from monarch.job._worker_job import tail, tcp_address
from monarch.transport import listen

ANSWER = "monarch-worker: "
KEEP = "keep\n"
PROTOCOL = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m monarch.job.worker", description="Run a job's worker on this host."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in [
        ("serve", "serve this host until it is shut down"),
        ("check", "exit with 0 if `serve` could listen"),
    ]:
        command = commands.add_parser(name, help=purpose)
        command.add_argument("address", help="an address, or a port on every interface")
    for name in _REQUESTS:
        commands.add_parser(name)
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "serve":
            _serve(listening_address(arguments.address), None, None)
        elif arguments.command == "check":
            listen(listening_address(arguments.address))[0].close()
        else:
            request = json.loads(sys.stdin.readline())
            if request["protocol"] != PROTOCOL:
                raise ValueError("install the same version of monarch-mesh here as on the client")
            return _REQUESTS[arguments.command](request)
    except (OSError, ValueError) as error:
        print(f"monarch worker on {socket.gethostname()}: {error}", file=sys.stderr)
        return 1
    return 0


def listening_address(text: str) -> str:
    """Turn a bare port into an address on every interface, IPv6 included where it exists."""
    return tcp_address("::", int(text)) if text.isdigit() else text


def _serve(address: str, secret: bytes | None, on_ready: Callable[[str], None] | None) -> None:
    from monarch.actor import run_worker_loop_forever

    run_worker_loop_forever(address=address, secret=secret, on_ready=on_ready)


def _serve_request(request: dict[str, Any], on_ready: Callable[[str], None]) -> None:
    _serve(listening_address(request["address"]), request["secret"].encode(), on_ready)


def _answer(**fields: object) -> None:
    print(f"\n{ANSWER}{json.dumps(fields)}", flush=True)


def _start(request: dict[str, Any]) -> int:
    """Start a detached worker, which is ended again unless the launcher then says `KEEP`."""
    if os.path.isdir(request["cwd"]):
        os.chdir(request["cwd"])
    log, log_path = tempfile.mkstemp(prefix="monarch-worker-", suffix=".log", dir=request["logs"])
    ready, report = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(ready)
        _be_detached_worker(request, log, report)
    os.close(report)
    worker, kept = _processes.identify(pid), False
    try:
        with open(ready) as pipe:
            address = pipe.readline().strip()
        if not address:
            print(tail(log_path) or "The worker exited without a message.", file=sys.stderr)
            return 1
        _answer(address=address, process=worker, log=log_path)
        kept = sys.stdin.readline() == KEEP
        return 0 if kept else 1
    finally:
        if not kept:
            _processes.end([worker])
            os.unlink(log_path)


def _be_detached_worker(request: dict[str, Any], log: int, report: int) -> NoReturn:
    code = 1
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)

        def on_ready(address: str) -> None:
            with open(report, "w") as pipe:
                print(address, file=pipe)

        _serve_request(request, on_ready)
        code = 0
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)  # Never return into the launcher's frames.


def _tied(request: dict[str, Any]) -> int:
    """Serve until stdin closes, which it does however the launcher ends."""

    def watch(lifeline: int) -> None:
        while os.read(lifeline, 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    def on_ready(address: str) -> None:
        _answer(address=address)
        os.dup2(2, 1)  # Nobody reads the answer's pipe from here on.

    threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()
    _serve_request(request, on_ready)
    return 0


def _status(request: dict[str, Any]) -> int:
    _answer(alive=_processes.is_alive(request["process"]))
    return 0


def _stop(request: dict[str, Any]) -> int:
    _processes.end([request["process"]])
    Path(request["log"]).unlink(missing_ok=True)
    _answer()
    return 0


_REQUESTS: dict[str, Callable[[dict[str, Any]], int]] = {
    "start": _start,
    "tied": _tied,
    "status": _status,
    "stop": _stop,
}
