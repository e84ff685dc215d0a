"""`monarch worker`."""

import argparse
import json
import socket

from monarch.tools._cli import options

HELP = "serve this machine as a host for a controller to attach to"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--address", help="tcp://HOST:PORT, tls://HOST:PORT or ipc://PATH")
    where.add_argument(
        "--port",
        type=options.port,
        default=26600,
        help="listen on every interface (default: %(default)s)",
    )
    parser.add_argument(
        "--trust-all-connections",
        action="store_true",
        help="ask for no secret: whoever reaches the port can run code here",
    )


def run(args: argparse.Namespace) -> int:
    from monarch.actor import run_worker_loop_forever

    def announce(address: str) -> None:
        print(json.dumps({"address": address}) if args.json else f"Serving {address}", flush=True)

    everywhere = f"tcp://{socket.gethostname()}:{args.port}@tcp://[::]:{args.port}"
    run_worker_loop_forever(
        address=args.address or everywhere,
        ca="trust_all_connections" if args.trust_all_connections else None,
        on_ready=announce,
    )
