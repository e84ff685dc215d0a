"""Import TorchX on demand, and keep the process's one runner.

Threading: any thread.
"""

import atexit
import enum
import functools
import importlib
import re
from typing import Any


class _AppState(enum.IntEnum):
    """TorchX's `AppState`, so that specs can be built and compared without it."""

    UNSUBMITTED = 0
    SUBMITTED = 1
    PENDING = 2
    RUNNING = 3
    SUCCEEDED = 4
    FAILED = 5
    CANCELLED = 6
    UNKNOWN = 7


def load(module: str) -> Any:
    try:
        return importlib.import_module(f"torchx.{module}")
    except ImportError as error:
        raise ImportError(
            f"This needs TorchX ({error}). Install monarch-mesh-tools[torchx], "
            "or use monarch.job, which works without it."
        ) from error


def app_state(name: str) -> Any:
    try:
        return load("specs").AppState[name]
    except ImportError:
        return _AppState[name]


def scheduler_factories() -> dict[str, Any]:
    """Return TorchX's schedulers by name, with `k8s` for `kubernetes`."""
    factories = dict(load("schedulers").get_scheduler_factories())
    if "kubernetes" in factories:
        factories.setdefault("k8s", factories["kubernetes"])
    return factories


@functools.cache
def torchx_runner() -> Any:
    """Return the runner. There is one, as `local_cwd` jobs live only as long as theirs does."""
    runner = load("runner").Runner("", scheduler_factories())
    atexit.register(runner.close)  # Its finaliser would run too late to end them.
    return runner


def split_handle(handle: str) -> tuple[str, str, str]:
    """Return the scheduler, namespace and id of `scheduler://namespace/id`."""
    if not (match := re.fullmatch(r"([\w.-]+)://([^/]*)/(.+)", handle.strip())):
        raise ValueError(
            f"{handle!r} is not a server handle. Write scheduler://namespace/id, as in slurm:///7."
        )
    return match[1], match[2], match[3]
