"""Program-wide singleton actors, which live in the client's process."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from functools import partial
from threading import RLock
from typing import Any, TypeVar

from monarch._core.actors.errors import pack_error
from monarch._core.actors.payload import pack_arguments, pack_value
from monarch._core.actors.replies import Target, request
from monarch._core.futures.callbacks import run_later
from monarch._core.futures.future import Future, Promise
from monarch._core.meshes.actor_mesh import ABSENT, name_and_class, spawn_actors
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import slot, wire
from monarch._core.runtime.link import Link
from monarch._core.shape import Shape
from monarch.transport import REPLY, Buffers, Frame, loads

T = TypeVar("T")

_spawning = RLock()


def get_or_spawn_controller(
    name: str = ABSENT, cls: Callable[..., T] = ABSENT, /, *args: Any, **kwargs: Any
) -> Future[T]:
    """Return a future of the program's one actor called `name`, spawning it if there is none."""
    name, cls = name_and_class(name, cls, kwargs)
    runtime = slot.runtime()
    if runtime.address == runtime.client:
        promise: Promise[T] = Promise()
        try:
            # In an empty context the client owns it, whichever actor asked.
            promise.set_result(Context().run(_controller, name, cls, *args, **kwargs))
        except Exception as error:
            promise.set_exception(error)
        return promise.future
    target = Target(
        "", "client", "get_or_spawn_controller", Placement.at(runtime.client), Shape.of({})
    )
    flags, body, buffers = pack_arguments(
        None, name, (name, cls, *args), kwargs, leading=("the name", "the class")
    )
    return request(runtime.links.to(runtime.client), target, wire.ASK, flags, 0, b"", body, buffers)


def answer(link: Link, frame: Frame, buffers: Buffers) -> None:
    """Serve another process's `get_or_spawn_controller`."""
    run_later(partial(Context().run, _answer, link, frame, buffers))


def _answer(link: Link, frame: Frame, buffers: Buffers) -> None:
    try:
        args, kwargs = loads(frame[6], buffers)
        flags, body, buffers = pack_value(_controller(*args, **kwargs))
    except Exception as error:
        flags, body, buffers = wire.RAISE_AS_IS, pack_error(error), None
    link.send(REPLY, flags, frame[2], 0, 0, b"", body, buffers)


def _controller(name: str, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    root = slot.runtime().root
    with _spawning:
        for owned in list(root._children.values()):
            if owned.controller_name == name and not owned.is_stopping:
                return owned.mesh
        proc = root.proc
        proc._check_running()
        # TorchStore's controller has both `def` and `async def` endpoints.
        mesh: Any = spawn_actors(proc, name, cls, args, kwargs, allow_mixed=True)
        mesh._owned.controller_name = name
        return mesh
