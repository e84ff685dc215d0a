"""Give a worker's log the glog line format, with the prefix on every line.

Threading: call `initialize_logging` from one thread; the handler is as safe as `logging`.
"""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from pathlib import Path
from types import TracebackType

_LETTERS = (
    (logging.CRITICAL, "C"),
    (logging.ERROR, "E"),
    (logging.WARNING, "W"),
    (logging.INFO, "I"),
)
_FRAME = re.compile(r'^(\s*(?:\| +)?File )"(.*)", line (\d+)', re.MULTILINE)


class _Formatter(logging.Formatter):
    def __init__(self, process_name: str | None) -> None:
        super().__init__()
        self._suffix = "" if process_name is None else f" {process_name}:"

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        # `path:line` is the form that terminals and editors turn into a link.
        if record.exc_info:
            text += "\n" + _FRAME.sub(r"\1\2:\3", self.formatException(record.exc_info))
        if record.stack_info:
            text += "\n" + _FRAME.sub(r"\1\2:\3", record.stack_info)
        letter = next((letter for level, letter in _LETTERS if record.levelno >= level), "V")
        clock = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        micros = int(record.created % 1 * 1e6)
        prefix = f"{letter}{clock}.{micros:06d} {record.filename}:{record.lineno}]{self._suffix}"
        return "\n".join(f"{prefix} {line}" for line in text.rstrip("\n").split("\n"))


def _level() -> int:
    name = os.environ.get("TORCH_MONARCH_LOG_LEVEL", "INFO")
    levels = logging.getLevelNamesMapping()
    if name.isdigit():
        return int(name)
    if name.upper() not in levels:
        raise ValueError(f"TORCH_MONARCH_LOG_LEVEL is {name!r}. Choose from {sorted(levels)}.")
    return levels[name.upper()]


def _log_uncaught(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    logging.getLogger().error("Uncaught exception", exc_info=(kind, error, traceback))


def initialize_logging(process_name: str | None = None) -> None:
    """Send this process's log, uncaught exceptions included, to stderr in the worker format.

    `TORCH_MONARCH_LOG_LEVEL` sets the level, and `TORCH_MONARCH_LOG_FOLDER` swaps stderr for
    the file `<process_name>.log` there. A later call replaces an earlier one.
    """
    level = _level()
    handler: logging.Handler
    if folder := os.environ.get("TORCH_MONARCH_LOG_FOLDER"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        stem = (process_name or "logfile").replace("/", "_")
        handler = logging.FileHandler(Path(folder) / f"{stem}.log", encoding="utf-8")
    else:
        handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process_name))
    root = logging.getLogger()
    for earlier in list(root.handlers):
        if isinstance(earlier.formatter, _Formatter):
            root.removeHandler(earlier)
            earlier.close()
    root.addHandler(handler)
    root.setLevel(level)
    sys.excepthook = _log_uncaught
