"""Read the Python stacks of procs on this host, whoever holds their GIL.

A proc is first asked through a pipe to one of its threads, which is quick, safe and shows waiting
asyncio tasks. If the GIL is held, py-spy is used where it is installed and allowed to attach.
Failing that, faulthandler writes the stacks. It comes last because it reads frames without the
GIL, which can crash a proc whose Python code is running.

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
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO

from monarch.debugger._frames import Frame, Stack, tidy
from monarch.debugger._hooks import FORCE_SIGNAL, STACK_FILE

_ANSWER = re.compile(rb"^\[.*\]\n", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_GIL_PATIENCE = 1.5
_QUIET = 2.0

Dump = tuple[Stack, ...] | str
"""A process's stacks in a canonical order, or why they could not be read."""


def dump_all(pids: list[int], everything: bool, timeout: float) -> list[Dump]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda pid: _dump(pid, everything, timeout), pids))


def _dump(pid: int, everything: bool, timeout: float) -> Dump:
    try:
        stacks = _read(pid, timeout)
    except (FileNotFoundError, ProcessLookupError):
        return "the process has ended"
    except OSError as error:
        return error.strerror or str(error)
    if not everything:
        # A proc's main module only starts the runtime.
        stacks = [s[1:] if s and s[0].function == "<module>" else s for s in stacks]
    return tidy(stacks, everything)


def _read(pid: int, timeout: float) -> list[Stack]:
    if (found := _stack_file(pid)) is None:
        if stacks := by_py_spy(pid, timeout):
            return stacks
        raise OSError("the proc is still starting, or its host lacks the debugger package")
    path, pipe, ending = found
    with open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return (
            _by_asking(pipe, file, min(_GIL_PATIENCE, timeout))
            or by_py_spy(pid, timeout)
            or _by_faulthandler(pid, file, ending, timeout)
        )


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
            tuple(
                Frame(f["filename"], f["line"], f["name"].rpartition(".")[2])
                for f in reversed(thread["frames"])
            )
            for thread in json.loads(done.stdout)
        ]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return None  # Most often ptrace is forbidden, as in many containers.


def _stack_file(pid: int) -> tuple[str, str, bytes] | None:
    """Find the file and the pipe that the proc's hook made, and how a forced dump ends."""
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(FileNotFoundError):
            _, found, name = os.readlink(path).partition(f"memfd:{STACK_FILE}")
            if found and _catches_signal(pid):
                pipe, _, ending = name.removesuffix(" (deleted)").partition(":")
                return path, f"/proc/{pid}/fd/{pipe}", f"{ending}\n".encode()
    return None


def _catches_signal(pid: int) -> bool:
    """Until it does, the signal would kill the process."""
    with open(f"/proc/{pid}/status") as status:
        caught = re.search(r"SigCgt:\s*(\w+)", status.read())
    return caught is None or bool(int(caught[1], 16) >> (FORCE_SIGNAL - 1) & 1)


def _by_asking(pipe: str, file: FileIO, timeout: float) -> list[Stack] | None:
    file.truncate(0)
    with open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as requests:
        requests.write(b"?")
    text, deadline = b"", time.monotonic() + timeout
    while not (answer := _ANSWER.search(text)):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.005)
        text += file.readall()
    return [tuple(map(Frame._make, stack)) for stack in json.loads(answer[0])]


def _by_faulthandler(pid: int, file: FileIO, ending: bytes, timeout: float) -> list[Stack]:
    file.truncate(0)
    file.seek(0)
    os.kill(pid, FORCE_SIGNAL)
    text, changed = b"", time.monotonic()
    while ending not in text:
        time.sleep(0.01)
        if more := file.readall():
            text, changed = text + more, time.monotonic()
        elif text and time.monotonic() - changed > _QUIET:
            break  # faulthandler cut a very deep stack short.
        elif time.monotonic() - changed > timeout:
            raise OSError(f"no answer in {timeout:g} s: stopped, or blocked in the kernel")
    return [
        tuple(
            Frame(_unescaped(name), int(line) if line.isdigit() else 0, _unescaped(function))
            for name, line, function in reversed(_FRAME.findall(block))
        )
        for block in text.decode(errors="replace").split("\n\n")
    ]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
