"""The configuration and component that each scheduler gets unless told otherwise."""

from monarch.tools._servers.config import component_fn, config, scheduler_factories

__all__ = ["component_fn", "config", "scheduler_factories"]
