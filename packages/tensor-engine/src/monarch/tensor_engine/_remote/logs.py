"""Write to each worker's log.

Threading: as tensors.
"""

from __future__ import annotations

import logging
from typing import Any

from monarch.tensor_engine._remote.remote import remote

logger = logging.getLogger("monarch.builtins.log")


@remote(propagate="inspect")
def log_remote(*args: Any, level: int = logging.WARNING, **kwargs: Any) -> None:
    """Log a %-style message on each worker, where tensors among the arguments are real."""
    logger.log(level, *args, **kwargs)


@remote(propagate="inspect")
def set_logging_level_remote(level: int) -> None:
    """Set the least level that `log_remote` writes."""
    logger.setLevel(level)
    if not logger.hasHandlers():  # Python's last resort would drop all below WARNING
        logger.addHandler(logging.StreamHandler())
