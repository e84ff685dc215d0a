"""Remember the line that issued a command as a small integer, and format it only on failure.

Threading: any thread. The tables only grow, by one entry for each distinct line or stack.
"""

from __future__ import annotations

import os
import sys
import threading
from traceback import FrameSummary
from types import CodeType, FrameType

import torch

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_DEEPEST = 16

_lock = threading.Lock()
_stacks: list[tuple[tuple[CodeType, int], ...]] = [()]
_stack_sites: dict[tuple[tuple[int, int], ...], int] = {}
# By id, because hashing a code object walks its constants. None marks torch's code and ours.
_lines: dict[int, dict[int, int] | None] = {}
_kept_alive: list[CodeType] = []


def _add(stack: tuple[tuple[CodeType, int], ...]) -> int:
    with _lock:
        _stacks.append(stack)
        return len(_stacks) - 1


def line_site(frame: FrameType | None) -> int:
    """Name the innermost line of the program at or above `frame`."""
    while frame is not None:
        try:
            lines = _lines[id(frame.f_code)]
            if lines is not None:
                return lines[frame.f_lasti]
            frame = frame.f_back
        except KeyError:
            assert frame is not None
            code = frame.f_code
            if id(code) not in _lines:
                _kept_alive.append(code)
                _lines[id(code)] = None if code.co_filename.startswith(_LIBRARIES) else {}
            if (lines := _lines[id(code)]) is not None:
                lines[frame.f_lasti] = _add(((code, frame.f_lineno),))
    return 0


def stack_site() -> int:
    """Name the caller's stack. This costs several times what `line_site` does."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(frames) < _DEEPEST:
        if frames or not frame.f_code.co_filename.startswith(_LIBRARIES):
            frames.append(frame)
        frame = frame.f_back
    key = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
    site = _stack_sites.get(key)
    if site is None:
        site = _stack_sites[key] = _add(tuple((f.f_code, f.f_lineno) for f in reversed(frames)))
    return site


def frames_of(site: int) -> list[FrameSummary]:
    """Return a site's frames, outermost first. Only the process that issued it knows them."""
    return [
        FrameSummary(code.co_filename, line, code.co_name, lookup_line=False)
        for code, line in _stacks[site]
    ]
