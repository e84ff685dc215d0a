"""Remote functions that most tensor programs need: logging and seeding."""

from monarch.builtins.log import log_remote, set_logging_level_remote

__all__ = ["log_remote", "set_logging_level_remote"]
