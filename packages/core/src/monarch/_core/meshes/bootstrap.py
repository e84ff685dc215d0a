"""What runs before a proc's actors: the command that starts it, and the user's bootstrap."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from monarch import transport
from monarch._core.host.launch import python_command

Bootstrap: TypeAlias = Callable[[], Any]
PackedBootstrap: TypeAlias = tuple[bytes, list[bytes]] | None


@dataclass(frozen=True)
class BootstrapCommand:
    """The command that starts a proc. A variable set to None in `env` is unset."""

    program: str
    arg0: str | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)

    def with_env(self, env: Mapping[str, str | None]) -> BootstrapCommand:
        """Return this command with more variables."""
        return replace(self, env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    """Return the command that starts a proc in a fresh interpreter."""
    program, *args = python_command("child", "bootstrap_proc")
    return BootstrapCommand(program, None, args)


def pack_bootstrap(bootstrap: Bootstrap | None) -> PackedBootstrap:
    if bootstrap is None:
        return None
    if not callable(bootstrap):
        raise TypeError(f"bootstrap must be a function with no arguments, not {bootstrap!r}.")
    try:
        body, buffers = transport.dumps(bootstrap)
    except Exception as error:
        part = transport.unpicklable_part(bootstrap, "bootstrap")
        raise TypeError(f"Cannot send the bootstrap, because {part} cannot be pickled.") from error
    return body, [bytes(buffer) for buffer in buffers or ()]


def run_bootstrap(packed: PackedBootstrap) -> None:
    if packed is not None:
        body, buffers = packed
        result = transport.loads(body, [memoryview(bytearray(part)) for part in buffers] or None)()
        if inspect.isawaitable(result):
            asyncio.run(_wait(result))


async def _wait(result: Awaitable[Any]) -> None:
    await result
