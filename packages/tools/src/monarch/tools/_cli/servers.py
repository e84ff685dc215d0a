"""`monarch create`, `info` and `kill`: servers that TorchX places, and the applied job."""

import argparse
import inspect
import json
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from monarch.tools._cli import contexts
from monarch.tools._cli.output import note, show


def _converted(name: str, text: str, annotation: object) -> Any:
    """Read an option as the type that the component declares."""
    kind = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    kind = re.sub(r"typing\.|optional\[|none \| ", "", kind.lower())
    items = [item for item in re.split(r"[\s,;]+", text) if item]
    try:
        if kind.startswith("list"):
            return [int(item) for item in items] if kind.startswith("list[int") else items
        if kind.startswith("dict"):
            pairs = [re.split("[=:]", i.strip(), maxsplit=1) for i in re.split("[,;]", text) if i]
            return {key: value for key, value in pairs}  # noqa: C416 (unpacking checks each pair)
        if kind.startswith("bool"):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if kind.startswith(("int", "float")):
            return int(text) if kind.startswith("int") else float(text)
    except (ValueError, KeyError):
        raise ValueError(f"{name} must be of type {kind.rstrip(']')}, not {text!r}.") from None
    return text


def _options(given: list[str], known: Callable[[str], bool]) -> dict[str, str]:
    """Parse `k=v` options. An unknown key continues a value, as in `env=A=1,B=2`."""
    from monarch.job import parse_options

    options: dict[str, str] = {}
    for text in given:
        previous = None
        for key, value in parse_options(text).items():
            if previous is not None and "=" in options[previous] and not known(key):
                options[previous] += f",{key}={value}"
            else:
                options[key], previous = value, key
    return options


def component_arguments(component: Callable[..., Any], given: list[str]) -> dict[str, Any]:
    parameters = inspect.signature(component).parameters
    options = _options(given, parameters.__contains__)
    if unknown := sorted(options.keys() - parameters.keys()):
        raise ValueError(
            f"The component has no argument {unknown[0]!r}. Choose from {list(parameters)}."
        )
    return {k: _converted(k, text, parameters[k].annotation) for k, text in options.items()}


def _scheduler_arguments(scheduler: str, given: list[str]) -> dict[str, Any]:
    from monarch.tools._servers.torchx import scheduler_factories, torchx_runner

    if scheduler not in (known := scheduler_factories()):
        raise ValueError(f"Unknown scheduler {scheduler!r}. Choose from {sorted(known)}.")
    declared = dict(torchx_runner().scheduler_run_opts(scheduler))
    options = _options(given, declared.__contains__)
    if unknown := sorted(options.keys() - declared.keys()):
        raise ValueError(f"{scheduler} has no option {unknown[0]!r}. Choose from {list(declared)}.")
    return {k: _converted(k, text, declared[k].opt_type) for k, text in options.items()}


class Create:
    HELP = "submit a server of hosts through TorchX, and print its handle"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        many: dict[str, Any] = {"action": "append", "default": [], "metavar": "K=V"}
        parser.add_argument("-s", "--scheduler", required=True, help="slurm, k8s, local_cwd, ...")
        parser.add_argument("-cfg", "--scheduler_args", help="an option of the scheduler", **many)
        parser.add_argument("-arg", "--component_args", help="such as meshes=a:2:gpu.small", **many)
        parser.add_argument("--component", help="a function, MODULE.NAME, that describes the app")
        parser.add_argument("--workspace", help="a directory for TorchX to build into the image")
        parser.add_argument("--dryrun", action="store_true", help="print the request instead")

    def run(self, args: argparse.Namespace) -> int:
        from monarch.tools import commands
        from monarch.tools.config import defaults

        contexts.make_project_importable()
        component = (
            pkgutil.resolve_name(args.component)
            if args.component
            else defaults.component_fn(args.scheduler)
        )
        arguments = component_arguments(component, args.component_args)
        config = defaults.config(args.scheduler, args.workspace)
        config.scheduler_args |= _scheduler_arguments(args.scheduler, args.scheduler_args)
        config.dryrun = args.dryrun
        result = str(commands.create(config, component_fn=component)(**arguments))
        show(args, {"request" if args.dryrun else "handle": result}, result)
        if args.scheduler == "local_cwd" and not args.dryrun:
            note("local_cwd servers end with the command that made them; see `monarch apply`.")
        return 0


class Info:
    HELP = "print a server's state and hosts as JSON"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("handle", help="scheduler://namespace/id, from `monarch create`")

    def run(self, args: argparse.Namespace) -> int:
        from monarch.tools import commands

        server = commands.info(args.handle)
        if server is not None:
            print(json.dumps(server.to_json(), indent=2))
            return 0
        note(f"Server: {args.handle} does not exist")
        if args.json:
            print("null")
        return int(args.json)  # Without --json, upstream's scripts expect 0.


class Kill:
    HELP = "end the applied job, a context's job, or a server"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("target", nargs="?", help="a context, or scheduler://namespace/id")
        parser.add_argument(
            "--all", action="store_true", help="also the context's earlier jobs that still run"
        )

    def run(self, args: argparse.Namespace) -> int:
        if args.target is not None and "://" in args.target:
            from monarch.tools import commands

            if commands.info(args.target) is None:
                raise LookupError(f"Server: {args.target} does not exist")
            commands.kill(args.target)
            show(args, {"killed": args.target}, f"Killed {args.target}")
            return 0
        name = args.target or contexts.active()
        if contexts.kill(args.target, set_aside=args.all):
            show(args, {"killed": name}, f"Killed the job of context {name}")
        else:
            show(args, {"killed": None}, f"Context {name} has no job")
        contexts.note_set_aside(name)
        return 0


create, info, kill = Create(), Info(), Kill()
