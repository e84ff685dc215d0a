"""Measure a row: start each case in its own process, then take their samples in turn."""

import contextlib
import os
import select
import signal
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from harness.model import Row, Target
from harness.systems import Unavailable, interpreter

SAMPLE_TIMEOUT = 600


class Failed(Exception):
    """A case crashed, hung or got a wrong answer."""


@dataclass
class Result:
    row: Row
    samples: dict[str, list[float]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def median(self, label: str) -> float | None:
        return statistics.median(self.samples[label]) if label in self.samples else None

    def advantage(self, label: str) -> float | None:
        """How many times better than `label` ours is."""
        ours, theirs = self.median("ours"), self.median(label)
        if not ours or not theirs:
            return None
        return ours / theirs if self.row.higher_is_better else theirs / ours

    def verdict(self, target: Target) -> str:
        figure = self.advantage(target.against) if target.against else self.median("ours")
        if figure is None:
            return "not measured"
        met = figure >= target.advantage if target.against else figure < target.limit
        return "met" if met else "missed"


class Running:
    def __init__(self, row: Row, label: str, scale: float, peers: Path, scratch: Path):
        self._case = row.cases[label]
        command = interpreter(self._case, peers, scratch)
        home = Path(tempfile.mkdtemp(dir=scratch))
        self._log = home / "log"
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        arguments = [row.name, label, scale, requests, replies]
        env = {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
        # An installed package has its bytecode, so a checkout must be allowed to cache its own.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(Path(__file__).parent.parent)}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "-m", "harness.child", *map(str, arguments)],
                cwd=home,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(requests, replies),
            )
        os.close(requests)
        os.close(replies)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def sample(self) -> float:
        if self._case.spins:
            self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._requests, b".")
        ready = select.select([self._replies], [], [], SAMPLE_TIMEOUT)[0]
        reply = os.read(self._replies, 100) if ready else b""
        if not reply:
            output = self._log.read_text(errors="replace").strip()[-3000:]
            raise Failed(output if ready else f"{output}\nNo sample in {SAMPLE_TIMEOUT} s")
        if self._case.spins:
            self._signal(signal.SIGSTOP)
        return float(reply)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        os.close(self._requests)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGKILL)
            self._process.kill()
            self._process.wait()
        os.close(self._replies)


def measure(row: Row, systems, scale: float, rounds: int, peers: Path, scratch: Path) -> Result:
    result = Result(row)
    with contextlib.ExitStack() as stack:
        running = {}
        for label, case in row.cases.items():
            if case.system in systems:
                try:
                    running[label] = Running(row, label, scale, peers, scratch)
                    stack.callback(running[label].close)
                except Unavailable as why:
                    result.skipped[label] = str(why)
        for _ in range(min(rounds, row.rounds)):
            for label, case in list(running.items()):
                try:
                    result.samples.setdefault(label, []).append(case.sample())
                except Failed as why:
                    result.failed[label] = str(why)
                    del running[label], result.samples[label]
    return result
