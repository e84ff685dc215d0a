"""Store a program's steps, and read them back without running any code from the file.

Threading: plain functions with no shared state.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .._hardware.costs import Kernel
from .._hardware.files import HardwareLike, load_hardware
from .steps import Collective, Compute, Frame, Free, Mark, Origin, Ranks, Send, Step, Storage, Wait
from .timeline import Timeline

VERSION = 1

_STEPS = {cls.__name__: cls for cls in (Compute, Collective, Send, Mark, Wait, Free)}
_FIELDS: dict[str, Callable[[Any], Any]] = {
    "ranks": Ranks._make,
    "source": Ranks._make,
    "kernel": lambda row: _kernel(*row),
    "creates": lambda rows: tuple(map(Storage._make, rows)),
    "origin": lambda row: Origin(row[0], row[1], tuple(map(Frame._make, row[2])), row[3]),
}


class HistoryError(ValueError):
    """A file is not a command history that this release can replay."""


class History(NamedTuple):
    hosts: int
    gpus: int
    steps: list[Step]


def save_history(history: History, path: str | os.PathLike[str]) -> None:
    # Steps share their kernels and stacks; so should the file. Ids are stable while steps live.
    shared: dict[int, tuple[Any, ...]] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        if id(value) not in shared:
            shared[id(value)] = tuple(map(plain, value))
        return shared[id(value)]

    content = {
        "version": VERSION,
        "world_size": history.hosts * history.gpus,
        "hosts": history.hosts,
        "gpus": history.gpus,
        "commands": [(type(step).__name__, *plain(step)) for step in history.steps],
    }
    torch.save(content, path)


def replay_history(path: str | os.PathLike[str], hardware: HardwareLike) -> Timeline:
    machine = load_hardware(hardware)
    content = _read(path)
    try:
        timeline = Timeline(content["hosts"], content["gpus"], machine)
        for name, *fields in content["commands"]:
            timeline.apply(_step(name, fields))
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise HistoryError(f"History {path} is damaged ({error!r}). Record it again.") from error
    return timeline


def _step(name: str, fields: Iterable[Any]) -> Step:
    cls: Any = _STEPS[name]
    pairs = zip(cls._fields, fields, strict=True)
    step: Step = cls(*(_FIELDS[key](value) if key in _FIELDS else value for key, value in pairs))
    return step


def _kernel(*fields: Any) -> Kernel:
    kernel = Kernel(*fields)
    return kernel._replace(parts=tuple(_kernel(*part) for part in kernel.parts))


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    advice = 'Record one with Simulator(..., simulate_mode="command_history").'
    with open(path, "rb") as file:
        try:
            content = torch.load(file, weights_only=True)
        except Exception as error:  # torch.load raises many types for a foreign file
            raise HistoryError(f"{path} is not a command history. {advice}") from error
    if not isinstance(content, dict) or not {"version", "commands"} <= content.keys():
        raise HistoryError(f"{path} is not a command history. {advice}")
    if content["version"] != VERSION:
        raise HistoryError(
            f"History {path} has version {content['version']!r}, but this release reads version "
            f"{VERSION}. Upgrade, or record it again."
        )
    return content
