"""Send one request each to many copies of `monarch.job.worker`, here or behind `ssh`.

Threading: `Launcher.each` runs requests on a pool of threads and returns once all have ended,
also when it is interrupted, so that the caller knows every worker that it must release.
"""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from monarch.job._worker_main import ANSWER, KEEP, PROTOCOL

T = TypeVar("T")

_WIDTH = 32


class Launcher:
    """One round of requests."""

    def __init__(self, timeout: float, env: Mapping[str, str] | None = None) -> None:
        self._timeout = timeout
        self._env = env
        self._lock = threading.Lock()  # No command may start after `_abandon` has swept.
        self._running: set[subprocess.Popen[str]] = set()
        self._abandoned = False

    def each(self, task: Callable[[int], T], count: int) -> list[T | Exception]:
        """Return `task(i)`, or what it raised, for each i."""
        with ThreadPoolExecutor(_WIDTH, "monarch-job-launch") as pool:
            try:
                futures = [pool.submit(task, index) for index in range(count)]
                wait(futures)
            except BaseException:
                self._abandon()
                raise
        return [
            error if isinstance(error := future.exception(), Exception) else future.result()
            for future in futures
        ]

    def ask(
        self,
        command: Sequence[str],
        request: Mapping[str, object],
        record: Callable[[dict[str, Any]], None] | None = None,
    ) -> dict[str, Any]:
        """Return the command's answer. A new worker is kept only after `record` has seen it."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with self._lock:
                if self._abandoned:
                    raise RuntimeError("interrupted")
                process = subprocess.Popen(
                    command,
                    env=self._env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    errors="replace",
                )
                self._running.add(process)
            late = threading.Event()

            def give_up() -> None:
                late.set()
                process.terminate()

            timer = threading.Timer(self._timeout, give_up)
            timer.start()
            try:
                answer = _converse(process, {**request, "protocol": PROTOCOL}, record)
            finally:
                timer.cancel()
                timer.join()
                with self._lock:
                    self._running.discard(process)
            if answer is not None and process.returncode == 0:
                return answer
            errors.seek(0)
            output = "\n".join(errors.read().strip().splitlines()[-20:])
        if late.is_set():
            raise RuntimeError(f"no answer in {self._timeout:g} s. {output}".strip())
        raise RuntimeError(output or f"{command[0]} exited with code {process.returncode}")

    def _abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            for process in self._running:
                process.terminate()


def _converse(
    process: subprocess.Popen[str],
    request: Mapping[str, object],
    record: Callable[[dict[str, Any]], None] | None,
) -> dict[str, Any] | None:
    assert process.stdin is not None and process.stdout is not None
    answer = None
    # A command that exits early breaks the pipe; its stderr says why.
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(request), file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith(ANSWER):
                answer = json.loads(line.removeprefix(ANSWER))
                if record is not None:
                    record(answer)
                    process.stdin.write(KEEP)
                break
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    process.wait()
    process.stdout.close()
    return answer


def failures(names: Sequence[str], results: Sequence[object]) -> str:
    """Return a line for each distinct error in `results`, naming who raised it."""
    raised: dict[str, list[str]] = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Exception):
            raised.setdefault(str(result), []).append(name)
    return "\n".join(f"{', '.join(who)}: {error}" for error, who in raised.items())
