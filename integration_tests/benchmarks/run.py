"""Measure monarch-mesh against torchmonarch, Ray and the floors, interleaved in one run.

Each case runs in its own process and environment, is warmed up, and checks every timed result.
A figure is the median of its rounds. "Advantage" is how many times better ours is.
The exit status is 1 if a case failed; a missed target is only reported.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import groups  # noqa: F401
from harness import report
from harness.driver import measure
from harness.model import ROWS
from harness.systems import ROOT, SYSTEMS

EFFORTS = {"full": (1.0, 99), "quick": (0.1, 3), "smoke": (0.0, 1)}


def some_of(known):
    def parse(text):
        names = text.replace(",", " ").split()
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown}; choose from {', '.join(known)}")
        return names

    return parse


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=some_of(ROWS), default=list(ROWS), help=f"some of: {', '.join(ROWS)}")
    add("--systems", type=some_of(SYSTEMS), default=SYSTEMS, help=f"some of: {', '.join(SYSTEMS)}")
    add(
        "--peers", type=Path, default=ROOT / ".nox/peers", help="where peers' environments are kept"
    )
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--chart", metavar="FILE", help="also draw a chart, as .svg or .png")
    effort = {"dest": "effort", "action": "store_const", "default": "full"}
    add("--quick", const="quick", help="a tenth of each count, and 3 rounds", **effort)
    add("--smoke", const="smoke", help="only show that each case works", **effort)
    args = parser.parse_args()
    if args.chart and Path(args.chart).suffix not in (".svg", ".png"):
        parser.error("--chart needs a file name ending in .svg or .png")
    return args


def main():
    args = arguments()
    results = []
    # Under /tmp, because Ray puts sockets here and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="b", dir="/tmp") as scratch:
        for name in args.rows:
            start = time.monotonic()
            scale, rounds = EFFORTS[args.effort]
            peers = args.peers.resolve()
            result = measure(ROWS[name], args.systems, scale, rounds, peers, Path(scratch))
            results.append(result)
            print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
            for label, why in result.skipped.items():
                print(f"  {label} was skipped: {why}", file=sys.stderr)
            for label, why in result.failed.items():
                print(f"  {label} failed:\n{why}", file=sys.stderr)
    cores, python = len(os.sched_getaffinity(0)), platform.python_version()
    print(f"A {args.effort} run on {cores} {platform.machine()} cores, Python {python}")
    print(f"\n{report.table(results, args.markdown)}")
    if args.chart:
        report.chart(results, args.chart)
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
