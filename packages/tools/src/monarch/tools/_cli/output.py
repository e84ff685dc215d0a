"""Print results for people, or as JSON."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence


def show(args: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(data, indent=2, default=str) if args.json else text, flush=True)


def last_line(args: argparse.Namespace, data: object) -> None:
    """Print JSON after a program's output, which may have stopped in the middle of a line."""
    if args.json:
        print(f"\n{json.dumps(data)}", flush=True)


def note(text: str) -> None:
    """Say something that is not the result."""
    print(text, file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
