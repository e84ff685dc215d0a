"""`monarch calibrate`: write a hardware profile of this machine. Threading: main thread."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

HELP = "Measure this machine's ops and collectives, for the simulator"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", default="profile.toml", help="the file to write (default: %(default)s)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument(
        "--procs",
        type=int,
        nargs="+",
        metavar="N",
        help="how many procs share the machine in each run (default: 1 and 2, or one a GPU)",
    )
    parser.add_argument(
        "--dtypes", nargs="+", metavar="DTYPE", help="default: float32, and bfloat16 on cuda"
    )
    parser.add_argument("--quick", action="store_true", help="a few small samples, as a trial")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    from monarch.simulator import calibrate, save_hardware

    path = Path(args.output)
    try:
        # Found out now, not after a minute of measuring.
        if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
            raise ValueError(f"Cannot write {path}. Give --output a file in a writable folder.")
        hardware = calibrate(
            args.device,
            procs=args.procs,
            dtypes=args.dtypes,
            quick=args.quick,
            progress=lambda text: print(text, file=sys.stderr),
        )
        save_hardware(hardware, path)
    except (ValueError, OSError) as error:
        print(f"monarch calibrate: {error}", file=sys.stderr)
        return 1
    device = hardware.device
    timings = sum(len(m.ops) + len(m.transfers) for m in hardware.measurements)
    if args.json:
        rates = {"flops": device.flops, "memory_bandwidth": device.memory_bandwidth}
        print(json.dumps({"path": str(path), "name": hardware.name, "timings": timings, **rates}))
    else:
        flops = ", ".join(f"{r / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, r in device.flops.items())
        print(f"{hardware.name}: {flops}; memory {device.memory_bandwidth / 1e9:,.1f} GB/s")
        print(f"Wrote {timings} timings. Use Simulator(..., hardware={str(path)!r}).")
    return 0
