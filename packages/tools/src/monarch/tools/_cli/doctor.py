"""`monarch doctor`."""

import argparse
import os
import platform
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path

from monarch.tools._cli.output import show, size, table

HELP = "check versions, GPUs and limits, and make a real call to new procs"

_TIMEOUT = 120.0
_ENOUGH = 4096  # open files, or processes

Finding = tuple[str, str]  # "ok", "warning" or "failed", and the details


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def _python() -> Finding:
    return "ok", f"{platform.python_version()} at {sys.executable}, {platform.platform()}"


def _packages() -> Finding:
    installed = {d.name: d.version for d in distributions() if d.metadata["Name"]}
    if "torchmonarch" in installed:
        return "failed", "torchmonarch also provides `import monarch`: use separate environments"
    by_version: dict[str, list[str]] = {}
    for name in sorted(installed):
        if name.startswith("monarch-mesh-"):
            by_version.setdefault(installed[name], []).append(name.removeprefix("monarch-mesh-"))
    text = "; ".join(f"{number}: {', '.join(names)}" for number, names in by_version.items())
    return ("ok", text) if len(by_version) == 1 else ("failed", f"install one version: {text}")


def _torch() -> Finding:
    try:
        found = version("torch")
    except PackageNotFoundError:
        return "ok", "not installed; actors work without it"
    if tuple(map(int, found.split(".")[:2])) < (2, 11):
        return "warning", f"{found}; distributed tensors need 2.11 or later"
    return "ok", found


def _gpus() -> Finding:
    if shutil.which("nvidia-smi") is None:
        return "ok", "none found (no nvidia-smi)"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=_TIMEOUT)
    if done.returncode:
        return "warning", f"nvidia-smi failed: {(done.stdout + done.stderr).strip()}"
    cards = done.stdout.strip().splitlines()
    text = "; ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text += f"; CUDA_VISIBLE_DEVICES={visible}"
    return "ok", text


def _machine() -> Finding:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return "ok", f"{len(os.sched_getaffinity(0))} usable cores, {size(memory)} of memory"


def _limit(kind: int, flag: str) -> Finding:
    soft, hard = resource.getrlimit(kind)
    text = "{} (hard limit {})".format(
        *("unlimited" if n == resource.RLIM_INFINITY else n for n in (soft, hard))
    )
    if hard != resource.RLIM_INFINITY and hard < _ENOUGH:
        return "warning", f"{text}; large meshes need more: raise `ulimit -H{flag}`"
    return "ok", text


def _ptrace() -> Finding:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if not scope.exists() or (value := scope.read_text().strip()) == "0":
        return "ok", "not restricted by Yama"
    return "ok", f"ptrace_scope is {value}, so py-spy may need privileges"


def _round_trip() -> Finding:
    from monarch.actor import Actor, endpoint, extension, this_host

    class Echo(Actor):
        @endpoint
        def echo(self, data: bytes) -> tuple[int, bytes]:
            return os.getpid(), data

    began = time.perf_counter()
    procs = this_host().spawn_procs({"procs": 2}, name="doctor")
    try:
        actors = extension.spawn_service(procs, "doctor", Echo)
        actors.echo.call(b"").get(_TIMEOUT)
        started = time.perf_counter() - began
        payload = os.urandom(4 << 20)
        replies = actors.echo.call(payload).get(_TIMEOUT).values()
        if len({os.getpid(), *(pid for pid, _ in replies)}) != 3:
            return "failed", "the replies did not come from two new processes"
        if any(data != payload for _, data in replies):
            return "failed", "a 4 MiB message came back changed"
        first, times = actors.slice(procs=0), []
        for _ in range(100):
            began = time.perf_counter()
            first.echo.call_one(b"").get(_TIMEOUT)
            times.append(time.perf_counter() - began)
    finally:
        procs.stop().get(_TIMEOUT)
    return "ok", (
        f"2 procs started in {started:.2f} s and echoed 4 MiB; "
        f"a call takes {statistics.median(times) * 1e6:.0f} us"
    )


def _plugins() -> Finding:
    from monarch.tools._cli.plugins import survey

    found = survey()
    if broken := [f"{p['name']} from {p['package']}" for p in found if p["error"]]:
        return "failed", f"cannot load {', '.join(broken)}; `monarch plugins` says why"
    return "ok", f"all {len(found)} load"


_CHECKS: dict[str, Callable[[], Finding]] = {
    "python": _python,
    "packages": _packages,
    "torch": _torch,
    "gpus": _gpus,
    "machine": _machine,
    "open files": lambda: _limit(resource.RLIMIT_NOFILE, "n"),
    "processes": lambda: _limit(resource.RLIMIT_NPROC, "u"),
    "ptrace": _ptrace,
    "round trip": _round_trip,
    "plugins": _plugins,  # last, as it imports torch, which would change how procs start
}


def run(args: argparse.Namespace) -> int:
    findings = []
    for name, check in _CHECKS.items():
        try:
            status, detail = check()
        except Exception as error:
            status, detail = "failed", f"{type(error).__name__}: {error}"
        findings.append({"check": name, "status": status, "detail": detail})
    show(args, findings, table([*finding.values()] for finding in findings))
    return int(any(finding["status"] == "failed" for finding in findings))
