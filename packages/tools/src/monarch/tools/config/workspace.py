"""Local directories to place on a server's hosts."""

from monarch.code_sync import Workspace

__all__ = ["Workspace"]
