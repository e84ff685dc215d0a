"""What happens to a failure that reaches the top of the tree.

Threading: `raise_fault` is for any thread. The hook runs on a thread of its own.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections import deque
from functools import partial
from types import FrameType

from monarch._core.actors.errors import SupervisionError, format_error
from monarch._core.runtime import slot
from monarch._core.supervision.failure import MeshFailure

GRACE = 1.5
"""How long the program has to receive a failure as an exception before it is interrupted."""

_pending: list[MeshFailure] = []
_due: deque[MeshFailure] = deque()
_calling = threading.Lock()
_interrupting = threading.Event()
_too_late = threading.Event()


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Called with a failure that no actor handled. Assign your own to `monarch.actor`.

    If the hook returns, the failure is dismissed. If it raises, as this one does, the report
    is printed and the main thread is interrupted.
    """
    raise SupervisionError(failure.report())


def raise_fault(failure: MeshFailure) -> None:
    if _hook() is not unhandled_fault_hook:
        _call_hook_soon(failure)
    elif slot.ending:
        if _is_news(failure):
            _print(failure, None)
    else:
        _pending.append(failure)
        slot.runtime().poller.call_later(GRACE, partial(_after_grace, failure))


def report_pending() -> bool:
    """Print the failures that nobody has seen. Return whether one was due to interrupt."""
    fatal = _too_late.is_set()
    while _pending:
        if _is_news(failure := _pending.pop(0)):
            _print(failure, None)
            fatal |= not failure._classic
    return fatal


def allow_interrupts() -> None:
    """Let a fault interrupt a program that ignores SIGINT, as a shell's background job does."""
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, _only_for_faults)


def _hook() -> object:
    return getattr(sys.modules.get("monarch.actor"), "unhandled_fault_hook", unhandled_fault_hook)


def _is_news(failure: MeshFailure) -> bool:
    """Whether the program has yet to hear of this. Asking counts as telling it."""
    fault = failure._fault
    if fault is None:
        return True
    news, fault.seen = not fault.seen, True
    return news


def _after_grace(failure: MeshFailure) -> None:
    if failure not in _pending or slot.ending:
        return
    _pending.remove(failure)
    if not _is_news(failure):
        return
    if failure._classic:
        logging.getLogger("monarch").error("%s", failure.report())
    else:
        _call_hook_soon(failure)


def _call_hook_soon(failure: MeshFailure) -> None:
    _due.append(failure)
    if not slot.ending and _calling.acquire(False):
        threading.Thread(target=_call_hooks, name="monarch-faults", daemon=True).start()


def _call_hooks() -> None:
    while True:
        while _due:
            _call_hook(_due.popleft())
        _calling.release()
        if not _due or not _calling.acquire(False):
            return


def _call_hook(failure: MeshFailure) -> None:
    hook = _hook()
    try:
        hook(failure)  # type: ignore[operator]
    except BaseException as error:
        _print(failure, None if hook is unhandled_fault_hook else error)
        # One interrupt is enough for the failures that came together.
        if hook is unhandled_fault_hook:
            while _due:
                _print(_due.popleft(), None)
            report_pending()
        _interrupt()


def _print(failure: MeshFailure, error: BaseException | None) -> None:
    text = f"Unhandled monarch error: {failure.report()}\n"
    if error is not None:
        text += f"unhandled_fault_hook raised:\n{format_error(error)}\n"
    sys.stderr.write(text)
    sys.stderr.flush()


def _interrupt() -> None:
    runtime = slot.runtime()
    if runtime.address != runtime.client:
        os._exit(1)  # A proc has no script to interrupt; its death tells its owner.
    main = threading.main_thread()
    if not slot.ending and main.is_alive() and main.ident is not None:
        _interrupting.set()
        signal.pthread_kill(main.ident, signal.SIGINT)
    else:
        _too_late.set()


def _only_for_faults(number: int, frame: FrameType | None) -> None:
    if _interrupting.is_set():
        _interrupting.clear()
        raise KeyboardInterrupt
