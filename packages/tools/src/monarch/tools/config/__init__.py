"""Which scheduler starts a server of hosts, and with what options."""

from monarch.tools._servers.config import NOT_SET, Config, UnnamedAppDef

__all__ = ["NOT_SET", "Config", "UnnamedAppDef"]
