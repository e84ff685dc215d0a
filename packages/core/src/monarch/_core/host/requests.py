"""Put a question to hosts' agents from a client or a proc. Threading: any thread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from monarch._core.futures.future import Future
from monarch._core.runtime import slot


def ask_hosts(
    hosts: Iterable[str] | None, *question: Any
) -> Future[tuple[dict[str, Any], dict[str, str]]]:
    """Return a future of each host's answer, and of why each other host was lost.

    With `hosts=None` the question goes to the client's own host.
    """
    asked = slot.runtime().control.request(
        "ask", None if hosts is None else list(hosts), question, what=f"hosts to {question[0]}"
    )
    asked._quiet = True
    return asked
