"""Find the subcommands, parse the command line, and turn the outcome into an exit status.

Only the subcommand that is asked for is imported, so a broken plugin spoils nothing else.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol, runtime_checkable

import monarch

GROUP = "monarch.commands"
_FROM_EXTRAS = {"debug": "debugger", "stacks": "debugger"}
# A subcommand may declare `--json` again, to describe it in its own words.
_PARSER_OPTIONS: dict[str, Any] = {"allow_abbrev": False, "conflict_handler": "resolve"}


@runtime_checkable
class Command(Protocol):
    """A subcommand: any object or module with these three names."""

    HELP: str

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Add options. `--json` and `--traceback` are there already."""

    def run(self, args: argparse.Namespace) -> int:
        """Do the work and return the exit status. An exception is shown as one message."""


def _add(subparsers: Any, entry: EntryPoint) -> None:
    parser = subparsers.add_parser(entry.name, help="", **_PARSER_OPTIONS)
    _add_common_options(parser)
    parser.set_defaults(_refuse=parser.error)
    try:
        command = load_command(entry)
    except (Exception, SystemExit) as error:
        problem = ImportError(
            f"Its plugin, {entry.value}, failed to load: {type(error).__name__}: {error}. "
            f"Repair or uninstall {entry.dist.name if entry.dist else 'its package'}."
        )
        problem.__cause__ = error
        parser.set_defaults(_broken=problem)
        summary = "(broken: run it to see why)"
    else:
        command.add_arguments(parser)
        parser.set_defaults(_run=command.run)
        summary = command.HELP
    parser.description = summary
    subparsers._choices_actions[-1].help = summary.replace("%", "%%")


def _add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")


def load_command(entry: EntryPoint) -> Command:
    """Import a subcommand and try it on a spare parser, so a failure leaves no half of it."""
    command = entry.load()
    if not isinstance(command, Command):
        raise TypeError("a command needs HELP, add_arguments(parser) and run(args)")
    command.add_arguments(argparse.ArgumentParser(**_PARSER_OPTIONS))
    return command


def _parser(only: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="monarch",
        description="Start jobs, run programs on them, and look inside running meshes.",
        epilog="`monarch COMMAND --help` explains a command.",
    )
    parser.add_argument("--version", action="version", version=f"monarch {monarch.__version__}")
    subparsers = parser.add_subparsers(dest="_name", metavar="COMMAND", title="commands")
    installed = entry_points(group=GROUP)
    for name in [only] if only and only in installed.names else sorted(installed.names):
        _add(subparsers, installed[name])
    if only in _FROM_EXTRAS and only not in installed.names:
        parser.exit(
            1,
            f"monarch {only} needs the {_FROM_EXTRAS[only]!r} extra of monarch-mesh. Install it "
            f"from a checkout with: pip install '.[{_FROM_EXTRAS[only]}]'\n",
        )
    return parser


def get_parser() -> argparse.ArgumentParser:
    """Return the parser, with every installed subcommand."""
    return _parser(None)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command line. Return if it succeeds; otherwise raise `SystemExit`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["--json"] and words[1:]:
        words[:2] = words[1], words[0]
    parser = _parser(words[0] if words else None)
    args, unknown = parser.parse_known_args(words)
    if unknown and "_broken" not in args:
        getattr(args, "_refuse", parser.error)(f"unrecognized arguments: {' '.join(unknown)}")
    if args._name is None:
        parser.print_help()
        sys.exit(1)
    if status := _run(args):
        sys.exit(status)


def _run(args: argparse.Namespace) -> int:
    try:
        if "_broken" in args:
            raise args._broken
        with _plain_warnings(args):
            status: int = args._run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        if args.traceback:
            raise
        print(f"monarch {args._name}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1


@contextmanager
def _plain_warnings(args: argparse.Namespace) -> Iterator[None]:
    """Our own file names and source lines mean nothing to the command's user."""
    usual = warnings.formatwarning
    if not args.traceback:
        warnings.formatwarning = lambda message, *_, **__: f"monarch {args._name}: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let `finally` blocks release hosts when the command is terminated or its terminal closes."""
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        fatal = []
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _reader_left() -> bool:
    """Whether stdout is a pipe that nobody reads, as after `| head`."""
    import select

    poll = select.poll()
    poll.register(1, 0)
    return bool(poll.poll(0))
