"""What an owner is told: a mesh's failure, or a message that found nobody."""

from __future__ import annotations

import logging
import textwrap
from typing import Any

PROGRAM_ENDED = "the program ended"
"""The reason for the stops at exit. What these cut short is no news."""


def log_late_failure(name: str, rank: int, cause: str) -> None:
    """Log the failure of an actor that was already told to stop, since no owner will hear of it."""
    # Actors stop together, so one that finds its peer or its port gone has no news.
    if "has status: stopped" not in cause and "undeliverable message" not in cause:
        logging.getLogger("monarch").error(
            "The actor %s at rank %d failed while it was being stopped.\n%s",
            name,
            rank,
            textwrap.indent(cause, "  "),
        )


class MeshFailure:
    """Ranks of a mesh have failed. This is a report, not an exception."""

    __module__ = "monarch.actor"

    def __init__(self, mesh: Any, mesh_name: str, crashed_ranks: list[int], report: str) -> None:
        self.mesh = mesh
        """The mesh as `spawn` returned it, so an actor mesh here can be restarted."""
        self.mesh_name = mesh_name
        self.crashed_ranks = crashed_ranks
        self._report = report
        self._classic = False
        self._fault: Any = None

    def report(self) -> str:
        """Return a few lines that say what failed, where and why."""
        return self._report

    def __repr__(self) -> str:
        return (
            f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, "
            f"event={self._report})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return MeshFailure, (self.mesh, self.mesh_name, self.crashed_ranks, self._report)


class UndeliverableMessage:
    """The envelope of a one-way message that could not be delivered."""

    def __init__(self, sender: Any, destination: str, why: str) -> None:
        self._sender = sender
        self._destination = destination
        self._why = why

    def sender(self) -> Any:
        return self._sender

    def dest(self) -> str:
        return self._destination

    def error_msg(self) -> str:
        return self._why

    def __repr__(self) -> str:
        return f"UndeliverableMessage({self._sender} to {self._destination}: {self._why})"
