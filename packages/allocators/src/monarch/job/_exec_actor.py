"""The worker's side of `exec_command`.

Threading: everything runs on the actor's thread.
"""

import codecs
import os
import selectors
import socket
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

from monarch.actor import Actor, Port, context, endpoint

_LONGEST_LINE = 1 << 16


class Runner(Actor):
    def __init__(self, env: dict[str, str], workdir: str | None, output_dir: str | None) -> None:
        point = context().actor_instance.rank
        self._env = dict(env)
        for label, index in point.items():
            self._env[f"MONARCH_RANK_{label}"] = str(index)
            self._env[f"MONARCH_SIZE_{label}"] = str(point.size(label))
        self._workdir = workdir and os.path.expanduser(workdir)
        self._output = output_dir and Path(output_dir, str(point.rank)).expanduser()

    @endpoint
    def run(self, words: list[str], events: Port[Any]) -> None:
        """Send `(stream name, text)` for the output, and last the exit code as a shell gives it."""
        if words[0] == "-m" or words[0].endswith(".py"):
            words = [sys.executable, *words]
        try:
            if self._workdir and not os.path.isdir(self._workdir):
                raise NotADirectoryError(f"workdir {self._workdir!r} is not a directory")
            code = self._run(words, events)
        except OSError as error:
            events.send(("stderr", f"cannot run {words[0]} on {socket.gethostname()}: {error}\n"))
            code = 127 if isinstance(error, FileNotFoundError) else 126
        events.send(code if code >= 0 else 128 - code)

    def _run(self, words: list[str], events: Port[Any]) -> int:
        def start(out: IO[bytes] | int, err: IO[bytes] | int) -> subprocess.Popen[bytes]:
            env = {"PYTHONUNBUFFERED": "1"} | os.environ | self._env
            return subprocess.Popen(
                words, env=env, cwd=self._workdir, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

        if self._output:
            self._output.mkdir(parents=True, exist_ok=True)
            with (
                (self._output / "stdout.txt").open("wb") as out,
                (self._output / "stderr.txt").open("wb") as err,
            ):
                return start(out, err).wait()
        with start(subprocess.PIPE, subprocess.PIPE) as process:
            _forward(process, events)
            return process.wait()


def _forward(process: subprocess.Popen[bytes], events: Port[Any]) -> None:
    """Send whole lines, so that those of different ranks do not mix."""
    held = {"stdout": "", "stderr": ""}
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in held}
    with selectors.DefaultSelector() as selector:
        for name in held:
            selector.register(getattr(process, name), selectors.EVENT_READ, name)
        while selector.get_map():
            exited = process.poll() is not None
            ready = selector.select(0.2)
            if exited and not ready:
                break  # Something that it left in the background holds the pipe.
            for key, _ in ready:
                if not (data := os.read(key.fd, _LONGEST_LINE)):
                    selector.unregister(key.fileobj)
                text = held[key.data] + decoders[key.data].decode(data, not data)
                cut = max(text.rfind("\n"), text.rfind("\r")) + 1
                if len(text) - cut >= _LONGEST_LINE:
                    cut = len(text)
                if cut:
                    events.send((key.data, text[:cut]))
                held[key.data] = text[cut:]
    for name, text in held.items():
        if text:
            events.send((name, text))
