"""What agents and templates ask of Linux: process trees, limits, cores and memory.

Threading: call these from the main thread of an agent, a template or a new proc.
"""

from __future__ import annotations

import ctypes
import os
import resource
import signal
from collections.abc import Iterator

_SET_PDEATHSIG, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl


def become_subreaper() -> None:
    """Inherit the orphans among this process's descendants."""
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends."""
    _prctl(_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _prctl(_SET_PDEATHSIG, 0, 0, 0, 0)


def set_process_name(name: str) -> None:
    """Set the name that `top` shows."""
    _prctl(_SET_NAME, name.encode(), 0, 0, 0)


def read(path: str) -> bytes:
    """Return a file under /proc or /sys, or nothing if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def close_descriptors_from(first: int) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd >= first:
            os.closerange(fd, fd + 1)


def open_files_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_open_files_limit() -> None:
    """Take the hard limit: a process needs descriptors in proportion to its peers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def explain(error: OSError) -> str:
    """Return the text of `error`, with the cure if it is about a limit."""
    import errno

    if error.errno in (errno.EMFILE, errno.ENFILE):
        return (
            f"the host agent ran out of file descriptors (its limit is {open_files_limit()}); "
            "raise the limit with `ulimit -n`, or use fewer procs"
        )
    if error.errno in (errno.EAGAIN, errno.ENOMEM):
        return (
            f"the host has no room for another process ({error.strerror}); raise the limit "
            "(`ulimit -u`, or the container's limit on pids or memory), or use fewer procs"
        )
    return str(error)


def signal_pipe(*signals: int) -> tuple[int, int]:
    """Return both ends of a pipe that carries the numbers of these signals as they arrive."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return reader, writer


def children() -> list[int]:
    """Return the children of the main thread, which is the one that inherits orphans."""
    me = os.getpid()
    path = f"/proc/self/task/{me}/children"
    if os.path.exists(path):
        return list(map(int, read(path).split()))
    return [
        int(entry)
        for entry in os.listdir("/proc")
        if entry.isdigit()
        and read(f"/proc/{entry}/stat").rpartition(b")")[2].split()[1:2] == [b"%d" % me]
    ]


def reap() -> Iterator[tuple[int, int]]:
    """Yield the pid and exit code of each child that has ended."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not pid:
            return
        yield pid, os.waitstatus_to_exitcode(status)


def kill(pid: int, *, group_only: bool = False) -> None:
    """Kill a process, and the process group that it leads, if any."""
    for target in (-pid,) if group_only else (-pid, pid):
        try:
            os.kill(target, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            pass


def end_descendants() -> None:
    """Kill and reap all that is below this subreaper. Each death hands us the next generation."""
    signal.set_wakeup_fd(-1)
    os.closerange(3, 8)  # The caller is exiting, and listing children takes a descriptor.
    while True:
        for pid in children():
            kill(pid)
        try:
            os.waitpid(-1, 0)
        except ChildProcessError:
            return
        for _ in reap():
            pass


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with non-zero code {code}" if code else "exited with code 0"
    try:
        return f"was killed by {signal.Signals(-code).name} (signal {-code})"
    except ValueError:
        return f"was killed by signal {-code}"


def usable_cores() -> int:
    """Return how many cores this process may use, minding a container's quota."""
    cores = len(os.sched_getaffinity(0))
    match read("/sys/fs/cgroup/cpu.max").split():
        case [quota, period] if quota.isdigit():
            return min(cores, -(-int(quota) // int(period)))
    return cores


def memory_of(pid: int) -> int:
    """Return the proportional set size of a process in bytes, or 0 if it is gone."""
    for line in read(f"/proc/{pid}/smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            return int(line.split()[1]) << 10
    pages = read(f"/proc/{pid}/statm").split()
    return int(pages[1]) * resource.getpagesize() if pages else 0
