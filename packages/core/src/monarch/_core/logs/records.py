"""Logging inside a process that hosts actors: name the actor in its records, and move stdout.

Threading: the record factory runs on whichever thread logs.
"""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from monarch._core.actors.context import current_message


def name_actors_in_records() -> None:
    """Start each record that an actor logs with `[actor=NAME] `."""
    make = logging.getLogRecordFactory()

    def make_named(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        message = current_message.get()
        if (
            message is not None
            and isinstance(record.msg, str)
            and record.name != "monarch"
            and getattr(sys.modules.get("monarch.config"), "prefix_python_logs_with_actor", True)
        ):
            prefix = f"[actor={message[0].name}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    if make.__module__ != __name__:
        logging.setLogRecordFactory(make_named)


def redirect_stdout(fd: int) -> None:
    """Take the pipe through which the agent reads this proc's stdout from now on."""
    if fd >= 0:
        os.dup2(fd, 1)
        os.close(fd)
