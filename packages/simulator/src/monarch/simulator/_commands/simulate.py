"""`monarch simulate`: replay a recorded history on chosen hardware. Threading: main thread."""

from __future__ import annotations

import argparse
import json
import sys
import warnings

HELP = "Replay a simulator's command history on other hardware"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("history", help='a file from Simulator(simulate_mode="command_history")')
    parser.add_argument(
        "--hardware", default="h100", help="a100, h100 (the default), a TOML file or a profile"
    )
    parser.add_argument("--html", metavar="PATH", help="write the timeline as a page")
    parser.add_argument("--trace", metavar="PATH", help="write a Perfetto trace")
    parser.add_argument("--memory", metavar="PATH", help="write a PyTorch memory snapshot")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from monarch.simulator import HardwareError, HistoryError, OutOfMemoryWarning, Simulator

    try:
        prediction = Simulator.replay(args.history, hardware=args.hardware)
        if args.html:
            prediction.display().save(args.html)
        if args.trace:
            prediction.save_trace(args.trace)
        if args.memory:
            prediction.save_memory_snapshot(args.memory)
    except (HardwareError, HistoryError, OSError) as error:
        print(f"monarch simulate: {error}", file=sys.stderr)
        return 1
    # The printed report carries the same warning.
    with warnings.catch_warnings(action="ignore", category=OutOfMemoryWarning):
        report = prediction.report()
    print(json.dumps(report.to_dict()) if args.json else report)
    return 0
