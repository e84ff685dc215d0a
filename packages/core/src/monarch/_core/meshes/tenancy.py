"""What the owner of a host mesh holds, and how it lets go.

Threading: any thread may call `end`. Its steps then follow each other under the reader role.
"""

from __future__ import annotations

from monarch._core import settings
from monarch._core.futures.future import Future, Promise
from monarch._core.futures.waiting import after_all
from monarch._core.host.requests import ask_hosts
from monarch._core.runtime import slot


class Tenancy:
    """`workers` are the attached hosts. The caller's own host has none to let go of."""

    def __init__(self, workers: tuple[str, ...] = ()) -> None:
        self.workers = workers
        self.spawned: list[str] = []
        self.fate: str | None = None
        self._ended: Promise[None] = Promise("the host mesh to stop")

    def check_running(self) -> None:
        if self.fate is not None:
            raise RuntimeError(f"HostMesh has already been {self.fate}. Get the hosts again.")

    def end(self, *, shut_down: bool) -> Future[None]:
        fate = "shut down" if shut_down else "stopped"
        if self.fate is not None:
            if shut_down and self.fate != fate and self.workers:
                self.check_running()  # Its workers are out of our reach by now.
            return self._ended.future
        self.fate = fate
        reason = f"its host mesh was {fate}"

        def stop_the_rest() -> None:
            if self.workers:
                ask_hosts(self.workers, "release", reason)._when_done(leave)
            else:
                self._ended.set_result(None)

        def leave() -> None:
            left = ask_hosts(self.workers, "leave", shut_down)
            left._when_done(lambda: self._ended.set_result(None))

        # Our own meshes go through their supervisor, which lets messages already sent arrive.
        owned = slot.runtime().supervisor.owned
        patience = settings.get("stop_actor_timeout")
        meshes = [mesh for uid in self.spawned if (mesh := owned.get(uid))]
        after_all([mesh.stop(reason, patience) for mesh in meshes], reason)._when_done(
            stop_the_rest
        )
        return self._ended.future
