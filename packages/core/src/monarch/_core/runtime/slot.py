"""Hold this process's runtime, for modules that the runtime itself imports."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

current: Runtime | None = None
ending = False
"""Set once the process has begun to shut down, when errors are no longer news."""
interrupted = False
"""Set once Ctrl-C has ended the script. Threads that Python would join then stop waiting."""


def runtime() -> Runtime:
    """Return the runtime, starting this process as a client on first use."""
    if current is not None:
        return current
    from monarch._core.runtime.client import start

    return start()
