"""Take this process's own stacks, and trim anyone's to the program's frames.

Threading: any thread.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import monarch

_BATCH = ("tensor_engine/_worker/stream.py", "_run_batch")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""One thread or waiting asyncio task, outermost frame first."""


def own_stacks() -> list[Stack]:
    """Return the other threads and all waiting tasks."""
    threads = [
        [frame for frame, _ in traceback.walk_stack(last)][::-1]
        for thread, last in sys._current_frames().items()
        if thread != threading.get_ident()
    ]
    tasks = [list(_awaiting(task.get_coro())) for frames in threads for task in _tasks(frames)]
    return [
        tuple(Frame(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames)
        for frames in threads + tasks
    ]


def _tasks(frames: list[FrameType]) -> set[Any]:
    """Return the tasks of the event loop that a thread is running, if any."""
    if (asyncio := sys.modules.get("asyncio")) is not None:
        for frame in frames:
            if frame.f_code.co_name == "run_forever":
                loop = frame.f_locals.get("self")
                if isinstance(loop, asyncio.AbstractEventLoop):
                    return set(asyncio.all_tasks(loop))
    return set()


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    # A running task is on its thread's stack already.
    while getattr(coroutine, "cr_suspended", False) and (frame := coroutine.cr_frame):
        yield frame
        coroutine = coroutine.cr_await


def tidy(stacks: Iterable[Stack], everything: bool) -> tuple[Stack, ...]:
    """Put stacks in a canonical order, each once. Unless `everything`, drop our own frames."""
    return tuple(sorted({kept for s in stacks if (kept := s if everything else _programs(s))}))


def _programs(stack: Stack) -> Stack:
    """Keep the program's frames, and those of the standard library that it called."""
    kept, in_program = [], False
    for frame in stack:
        if not _is_standard(frame.file):
            in_program = not _is_monarch(frame.file)
        if in_program:
            kept.append(frame)
    if not kept:
        # A tensor worker in an op or a collective runs none of the program, yet is not idle.
        for index, frame in enumerate(stack):
            if frame.file.endswith(_BATCH[0]) and frame.function == _BATCH[1]:
                return stack[index : index + 2][-1:]
    return tuple(kept)


@cache
def _is_monarch(file: str) -> bool:
    return file.startswith(tuple(os.path.join(path, "") for path in monarch.__path__))


@cache
def _is_standard(file: str) -> bool:
    library = os.path.join(sysconfig.get_path("stdlib"), "")
    return file.startswith(("<frozen ", library)) and "-packages/" not in file
