"""`python -m monarch.debugger debug|stacks`, for where the `monarch` command is not installed."""

import argparse
import sys

from monarch.debugger._commands import debug, stacks

parser = argparse.ArgumentParser(prog="python -m monarch.debugger")
subparsers = parser.add_subparsers(required=True)
for name, command in (("debug", debug), ("stacks", stacks)):
    subparser = subparsers.add_parser(name, help=command.HELP)
    subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    subparser.set_defaults(run=command.run)
    command.add_arguments(subparser)
args = parser.parse_args()
try:
    sys.exit(args.run(args))
except (LookupError, OSError, ValueError) as error:
    sys.exit(f"error: {error}")
