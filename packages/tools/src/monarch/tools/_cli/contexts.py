"""`monarch context`, and where the other commands keep a project's job.

`.monarch/<name>/` holds `spec`, the import path of a job object, and `state.pkl`,
the started job. `.monarch/job_state.pkl`, which `JobTrait.state` uses by default,
links to the active context's, so scripts and commands share one job.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from monarch.tools._cli.output import note, show

if TYPE_CHECKING:
    from monarch.job import JobTrait

HELP = "keep several jobs for one project, and switch between them"

_ROOT = Path(".monarch")
_LINK = _ROOT / "job_state.pkl"
_DEFAULT = "default"
# What else lives in `.monarch`, which for a project in the home directory is `~/.monarch`.
_TAKEN = ("batch", "job_state", "logs", "secret", "servers")


def _folder(name: str) -> Path:
    if not re.fullmatch(r"\w[\w. -]*", name) or name in _TAKEN or name.startswith(_LINK.stem):
        raise ValueError(
            f"{name!r} cannot name a context. Use letters, digits, '-', '.' and '_'; "
            f"{', '.join(_TAKEN)} are taken."
        )
    return _ROOT / name


def _names() -> list[str]:
    found = {path.parent.name for path in _ROOT.glob("*/spec")}
    return sorted(found | {_DEFAULT})


def active() -> str:
    return Path(os.readlink(_LINK)).parent.name if _LINK.is_symlink() else _DEFAULT


def _existing(name: str) -> str:
    if name not in _names():
        raise LookupError(
            f"There is no context {name!r}. Choose from {_names()}, or make it with "
            "`monarch context create`."
        )
    return name


def state_path(name: str) -> Path:
    if name == _DEFAULT and _LINK.is_file() and not _LINK.is_symlink():
        return _LINK  # A script saved its job before there were contexts.
    return _folder(name) / "state.pkl"


def _create(name: str) -> None:
    folder = _folder(name)
    if not _ROOT.is_dir():
        _ROOT.mkdir(mode=0o700)
        (_ROOT / ".gitignore").write_text("*\n")
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "spec").touch()


def use(name: str) -> None:
    _create(name)
    if state_path(_DEFAULT) == _LINK:
        _create(_DEFAULT)
        target = _folder(_DEFAULT) / "state.pkl"
        if target.exists():
            raise FileExistsError(f"Both {_LINK} and {target} hold a job. Kill one: monarch kill")
        _LINK.replace(target)
    fresh = _ROOT / f".link-{os.getpid()}"
    fresh.symlink_to(Path(name, "state.pkl"))
    fresh.replace(_LINK)


def read_spec() -> str:
    path = _folder(active()) / "spec"
    return path.read_text(encoding="utf-8").strip() if path.exists() else ""


def write_spec(spec: str) -> None:
    (_folder(active()) / "spec").write_text(f"{spec}\n", encoding="utf-8")


def make_project_importable() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def saved_job() -> JobTrait | None:
    from monarch.job import job_load

    make_project_importable()
    path = state_path(active())
    return job_load(path) if path.exists() else None


def _set_aside(name: str) -> list[Path]:
    """Return the state of jobs that were left running when a different one took their place."""
    before_contexts = _ROOT.glob("job_state.*.pkl") if name == _DEFAULT else ()
    return [*_folder(name).glob("state.*.pkl"), *before_contexts]


def note_set_aside(name: str) -> None:
    if count := len(_set_aside(name)):
        note(
            f"{count} earlier job(s) of this context may still run. End all of its jobs "
            f"with: monarch kill --all {shlex.quote(name)}"
        )


def kill(name: str | None = None, *, set_aside: bool = False) -> bool:
    """End a context's job and delete its state. Return whether there was one."""
    from monarch.job import job_load

    make_project_importable()
    name = active() if name is None else _existing(name)
    paths = [p for p in (state_path(name), *(_set_aside(name) if set_aside else ())) if p.exists()]
    for path in paths:
        with contextlib.suppress(NotImplementedError):  # It only attached, so it holds nothing.
            job_load(path).kill()
        path.unlink(missing_ok=True)
    return bool(paths)


def _remove(name: str) -> None:
    kill(name, set_aside=True)
    folder = _folder(name)
    if active() == name and _LINK.is_symlink():
        use(_DEFAULT)
        if name == _DEFAULT:
            _LINK.unlink()
    if folder.exists():
        shutil.rmtree(folder)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["create", "use", "rm", "ls"], help="rm kills its job")
    parser.add_argument("name", nargs="?")


def run(args: argparse.Namespace) -> int:
    if (args.name is None) != (args.action == "ls"):
        raise ValueError("Write `monarch context ls`, or `monarch context create|use|rm NAME`.")
    if args.action == "create":
        _create(args.name)
    elif args.action == "use":
        use(_existing(args.name))
    elif args.action == "rm":
        _remove(_existing(args.name))
    names = _names()
    show(
        args,
        [{"name": n, "active": n == active(), "has_job": state_path(n).exists()} for n in names],
        "\n".join(f"{'*' if name == active() else ' '} {name}" for name in names),
    )
    return 0
