"""A proc's entry point: `python -m monarch.bootstrap_main`, or the `monarch_bootstrap` command.

An allocator runs it; it is of no use by hand. Threading: it takes over the main thread.
"""

import os
from typing import NoReturn

__all__ = ["invoke_main"]

FAIL_FOR_TESTING = "MONARCH_ERROR_DURING_BOOTSTRAP_FOR_TESTING"


def invoke_main() -> NoReturn:
    """Serve as the proc that this program was started to be."""
    if os.environ.get(FAIL_FOR_TESTING) == "1":
        raise RuntimeError("Error during bootstrap for testing")
    from monarch.actor.extension import bootstrap_proc

    bootstrap_proc()


if __name__ == "__main__":
    invoke_main()
