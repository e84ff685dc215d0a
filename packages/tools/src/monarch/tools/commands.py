"""Start, inspect and end servers of hosts through TorchX."""

from monarch.tools._servers.launching import create, get_or_create, kill_and_confirm, server_ready
from monarch.tools._servers.status import bounce, info, kill, stop
from monarch.tools._servers.torchx import torchx_runner

__all__ = [
    "bounce",
    "create",
    "get_or_create",
    "info",
    "kill",
    "kill_and_confirm",
    "server_ready",
    "stop",
    "torchx_runner",
]
