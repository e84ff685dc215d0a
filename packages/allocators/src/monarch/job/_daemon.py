"""The `process_allocator` command: serve this host to a `RemoteAllocator`.

Threading: the main thread serves.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

from monarch.bootstrap_main import FAIL_FOR_TESTING
from monarch.job._worker_main import listening_address

_BOOTSTRAP = "monarch_bootstrap"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="process_allocator",
        description="Serve this host to one client at a time; a new one displaces the last. "
        "Clients must know the secret in $MONARCH_SECRET, $MONARCH_SECRET_FILE or "
        "~/.monarch/secret.",
    )
    parser.add_argument("--port", type=int, default=26600, help="default: %(default)s")
    parser.add_argument("--addr", help="listen here instead of on --port of every interface")
    parser.add_argument("--program", default=_BOOTSTRAP, help="what to run for each proc")
    parser.add_argument("--timeout-sec", type=float, help="exit after this long with no client")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.port < 65536:
        parser.error(f"--port must be from 0 to 65535, not {arguments.port}")
    if arguments.timeout_sec is not None and not arguments.timeout_sec > 0:
        parser.error(f"--timeout-sec must be positive, not {arguments.timeout_sec:g}")
    command: tuple[str, list[str], dict[str, str]] | None = None
    if arguments.program != _BOOTSTRAP:
        if (program := shutil.which(arguments.program)) is None:
            parser.error(f"--program {arguments.program!r} is not an executable")
        command = program, [], {}
    elif os.environ.get(FAIL_FOR_TESTING) == "1":
        # Apart from this, the default program does what a forked proc does, only slower.
        command = sys.executable, ["-m", "monarch.bootstrap_main"], {}

    from monarch.actor import run_worker_loop_forever

    try:
        run_worker_loop_forever(
            address=arguments.addr or listening_address(str(arguments.port)),
            exclusive=True,
            idle_timeout=arguments.timeout_sec,
            command=command,
            on_ready=lambda address: print(f"listening on {address}", flush=True),
        )
    except (OSError, ValueError) as error:
        print(f"process_allocator: {error}", file=sys.stderr)
        return 1
    return 0
