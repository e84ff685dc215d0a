"""`ProcMesh.logging_option`: the log level in procs, and how the client prints their lines.

Threading: any thread.
"""

from __future__ import annotations

import logging

from monarch._core.actors.definition import Actor, endpoint
from monarch._core.futures.future import Future, Promise
from monarch._core.futures.waiting import Mapped, after_all
from monarch._core.host.requests import ask_hosts
from monarch._core.meshes.introspection import spawn_service
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.runtime import slot


class LogLevel(Actor):
    @endpoint
    def set(self, level: int) -> None:
        logging.basicConfig()  # Adds a handler only if there is none.
        logging.getLogger().setLevel(level)


def set_options(
    procs: ProcMesh, stream: bool, window: float | None, level: int | str
) -> Future[None]:
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int) or not 0 <= number <= 255:
        raise ValueError(f"Invalid logging level: {level!r}. Use one such as logging.INFO.")
    if window is not None and not window > 0:
        raise ValueError(f"aggregate_window_sec must be positive or None, not {window!r}.")
    if window is not None and not stream and not procs._classic:
        raise RuntimeError(
            "cannot set aggregate window without streaming to client; pass stream_to_client=True."
        )
    service = spawn_service(procs, "log_level", LogLevel)
    levelled = service.set.call(number)
    runtime, placement = slot.runtime(), procs._placement
    switched: Promise[None] = Promise("the procs' output to be redirected")

    def switch() -> None:
        options = ("log_options", placement.uid, bool(stream), window)
        runtime.control.send(("tell", runtime.client, options))
        ask_hosts(placement.hosts if stream else (), "stream", placement.uid)._when_done(finish)

    def finish() -> None:
        # The service stops by way of the procs, so they have acted on what their agents said.
        service.stop()._when_done(lambda: switched.set_result(None))

    # What was printed before this call is shown by the options that held then.
    after_all([levelled, ask_hosts(placement.hosts, "flush")], "logging_option")._when_done(switch)

    def outcome(_: None) -> None:
        levelled._read()

    return Mapped(switched.future, outcome)
