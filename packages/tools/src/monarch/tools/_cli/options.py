"""Read the values of options. A bad one is a usage error, which exits with 2."""

import argparse
import contextlib
import math
from collections.abc import Callable


def whole_number(lowest: int, highest: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.strip().isdecimal() and lowest <= int(text) <= (highest or int(text)):
            return int(text)
        limits = f"from {lowest}" + (f" to {highest}" if highest else "")
        raise argparse.ArgumentTypeError(f"expected a whole number {limits}, got {text!r}")

    return read


port = whole_number(0, 65535)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")


def dimensions(text: str) -> dict[str, int]:
    from monarch.job import parse_options

    try:
        if found := {dim: int(value) for dim, value in parse_options(text).items()}:
            return found
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected whole numbers such as gpus=2, got {text!r}")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def add_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-e",
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="set a variable for each rank",
    )
