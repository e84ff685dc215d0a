"""Recognise and end processes that are not our children, without mistaking a reused pid.

Threading: no shared state.
"""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

Identity = tuple[int, str]  # A pid, and when in which boot it started.

_GRACE = 1.0
_PATIENCE = 60.0


def identify(pid: int) -> Identity:
    fields = _stat(pid)
    if not fields:
        return pid, ""
    return pid, f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{fields[19]}"


def is_alive(process: Identity) -> bool:
    pid, birth = process
    return bool(birth) and identify(pid)[1] == birth


def end(leaders: Sequence[Identity]) -> None:
    """Send SIGTERM, then after a moment SIGKILL, to `leaders` and all that they started."""
    leaders = [leader for leader in leaders if is_alive(leader)]
    family = _family(leaders)
    _signal(leaders, signal.SIGTERM)
    _wait(leaders, _GRACE)
    family += _family([member for member in family if is_alive(member)])
    _signal(family, signal.SIGKILL)
    if left := _wait(family, _PATIENCE):
        raise RuntimeError(
            f"Processes {sorted({pid for pid, _ in left})} outlived SIGKILL. "
            "They may be stuck in a device driver or a network file system."
        )


def _stat(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat after the name; none once it has exited."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []
    return [] if not fields or fields[0] in "ZX" else fields


def _family(roots: Sequence[Identity]) -> list[Identity]:
    if not roots:
        return []
    followers: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat(int(name))):
            for leader in (fields[1], fields[3]):  # Its parent, and its session.
                followers.setdefault(int(leader), []).append(int(name))
    found: set[int] = set()
    waiting = [pid for pid, _ in roots]
    while waiting:
        if (pid := waiting.pop()) not in found:
            found.add(pid)
            waiting += followers.get(pid, [])
    return [identify(pid) for pid in found - {os.getpid()}]


def _signal(processes: Sequence[Identity], number: int) -> None:
    for process in processes:
        if is_alive(process):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process[0], number)


def _wait(processes: Sequence[Identity], timeout: float) -> list[Identity]:
    deadline = time.monotonic() + timeout
    while (left := [p for p in processes if is_alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left
