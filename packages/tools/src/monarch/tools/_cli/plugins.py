"""`monarch plugins`."""

import argparse
from importlib.metadata import EntryPoint, entry_points

from monarch.tools._cli import frame
from monarch.tools._cli.output import show, table

HELP = "list the installed plugins, and check that each loads"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", nargs="?", help="only this group, such as allocators")


def survey(only: str | None = None) -> list[dict[str, str | None]]:
    installed = entry_points()
    groups = sorted(group for group in installed.groups if group.startswith("monarch."))
    if only is not None:
        chosen = f"monarch.{only.removeprefix('monarch.')}"
        if chosen not in groups:
            raise LookupError(f"No plugin is in the group {only!r}. Choose from {groups}.")
        groups = [chosen]
    return [
        {
            "group": group,
            "name": entry.name,
            "value": entry.value,
            "package": entry.dist.name if entry.dist else None,
            "error": _error(entry),
        }
        for group in groups
        for entry in sorted(installed.select(group=group), key=lambda entry: entry.name)
    ]


def _error(entry: EntryPoint) -> str | None:
    try:
        frame.load_command(entry) if entry.group == frame.GROUP else entry.load()
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None


def run(args: argparse.Namespace) -> int:
    found = survey(args.group)
    rows = [(p["group"], p["name"], p["package"], p["error"] or "ok") for p in found]
    show(args, found, table([("GROUP", "NAME", "PACKAGE", "STATE"), *rows]))
    return int(any(plugin["error"] for plugin in found))
