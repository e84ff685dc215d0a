"""Write to the log of each worker of the active mesh."""

from monarch.tensor_engine._remote.logs import log_remote, logger, set_logging_level_remote

__all__ = ["log_remote", "logger", "set_logging_level_remote"]
