"""Read the Python stacks of other processes on this host, whoever holds their GIL.

py-spy is used where it is installed and allowed to attach. Otherwise a signal
makes the proc's faulthandler write them.

Threading: blocking functions for any thread.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import monarch
from monarch.debugger._hooks import STACK_FILE, STACK_SIGNAL

_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_QUIET = 2.0


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""One thread, outermost frame first."""

Dump = tuple[Stack, ...] | str
"""A process's threads in a canonical order, or why they could not be read."""


def dump_all(pids: list[int], everything: bool, timeout: float) -> list[Dump]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda pid: dump(pid, everything, timeout), pids))


def dump(pid: int, everything: bool, timeout: float) -> Dump:
    try:
        return tidy(by_py_spy(pid, timeout) or _by_signal(pid, timeout), everything)
    except (FileNotFoundError, ProcessLookupError):
        return "the process has ended"
    except OSError as error:
        return error.strerror or str(error)


def tidy(threads: list[Stack], everything: bool) -> Dump:
    """Drop the runtime's idle threads and its frames above the program's, unless `everything`."""
    kept = []
    for stack in threads:
        first = next((i for i, f in enumerate(stack) if everything or not _is_ours(f.file)), None)
        if first is not None:
            kept.append(stack[first:])
    return tuple(sorted(kept))


@cache
def _is_ours(file: str) -> bool:
    if file.startswith(("<frozen ", *(os.path.join(path, "") for path in monarch.__path__))):
        return True
    standard = file.startswith(os.path.join(sysconfig.get_path("stdlib"), ""))
    return standard and "-packages/" not in file


def by_py_spy(pid: int, timeout: float) -> list[Stack] | None:
    beside_python = os.path.dirname(sys.executable)
    program = os.environ.get("PYSPY_BIN") or shutil.which(
        "py-spy", path=os.pathsep.join([*os.get_exec_path(), beside_python])
    )
    if program is None:
        return None
    try:
        done = subprocess.run(
            [program, "dump", "--json", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            check=True,
        )
        return [
            tuple(Frame(f["filename"], f["line"], f["name"]) for f in reversed(thread["frames"]))
            for thread in json.loads(done.stdout)
        ]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return None  # Most often ptrace is forbidden, as in many containers.


def _stack_file(pid: int) -> tuple[str, bytes]:
    """Find the file the proc's hook made. Without one, the signal would kill the process."""
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(FileNotFoundError):
            _, found, ending = os.readlink(path).partition(f"memfd:{STACK_FILE}")
            if found and _catches_signal(pid):
                return path, ending.removesuffix(" (deleted)").encode() + b"\n"
    raise OSError("the proc is still starting, or its host lacks the debugger package")


def _catches_signal(pid: int) -> bool:
    with open(f"/proc/{pid}/status") as status:
        caught = re.search(r"SigCgt:\s*(\w+)", status.read())
    return caught is None or bool(int(caught[1], 16) >> (STACK_SIGNAL - 1) & 1)


def _by_signal(pid: int, timeout: float) -> list[Stack]:
    path, ending = _stack_file(pid)
    with open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate(0)
        os.kill(pid, STACK_SIGNAL)
        text, changed = b"", time.monotonic()
        while not text.endswith(ending):
            time.sleep(0.01)
            if more := file.read():
                text, changed = text + more, time.monotonic()
            elif text and time.monotonic() - changed > _QUIET:
                break  # faulthandler cut a very deep stack short.
            elif time.monotonic() - changed > timeout:
                raise OSError(f"no answer in {timeout:g} s: stopped, or blocked in the kernel")
    return [
        tuple(
            Frame(_unescaped(file), int(line) if line.isdigit() else 0, _unescaped(function))
            for file, line, function in reversed(_FRAME.findall(block))
        )
        for block in text.decode(errors="replace").split("\n\n")
    ]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
