"""A mesh of actors: its endpoints as attributes, and spawning, stopping and restarting it."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Self, TypeVar

from monarch._core import settings
from monarch._core.actors.context import current_instance
from monarch._core.actors.definition import EndpointOptions
from monarch._core.actors.endpoint import ActorEndpoint, Endpoint
from monarch._core.actors.interface import Interface, check_arguments, describe
from monarch._core.actors.payload import pack_arguments
from monarch._core.futures.future import Future
from monarch._core.futures.waiting import Mapped
from monarch._core.meshes.placement import Destination, Placement, new_uid
from monarch._core.meshes.spawned import SpawnedMesh
from monarch._core.runtime import hooks
from monarch._core.shape import Shape
from monarch._core.supervision.owned import OwnedActors

if TYPE_CHECKING:
    from monarch._core.meshes.proc_mesh import ProcMesh

T = TypeVar("T")

ABSENT: Any = ...


class ActorGroup(NamedTuple):
    """What every view of one actor mesh shares."""

    uid: str
    name: str
    interface: Interface
    placement: Placement
    classic: bool
    is_service: bool


class ActorMesh(SpawnedMesh, Generic[T]):
    """One actor on each proc of a mesh. Its endpoints are its attributes."""

    __module__ = "monarch.actor"
    _plugin_owner = "ActorMesh"

    def __init__(
        self,
        group: ActorGroup,
        shape: Shape,
        owned: OwnedActors | None = None,
        procs: ProcMesh | None = None,
    ) -> None:
        self._group = group
        self._shape = shape
        self._owned = owned
        self._procs = procs

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Let each actor finish its running message, clean up and end. Queued calls fail."""
        patience = settings.get("stop_actor_timeout")
        return self._as_owner("stop").stop(reason, patience, view=self._shape)

    def restart(self) -> Future[None]:
        """Construct the failed ranks again, in new processes where theirs died.

        Healthy ranks are untouched, and references held elsewhere reach the new ranks.
        """
        return self._as_owner("restart").restart(self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _view, (self._group, self._shape)

    def __repr__(self) -> str:
        group = self._group
        return f"ActorMesh({group.name!r}, {group.interface.class_name}, {self._shape.sizes})"

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._group.interface.endpoints()]

    def __getattr__(self, name: str) -> Any:
        if name == "_group":
            raise AttributeError(name)
        interface = self._group.interface
        method = interface.methods.get(name)
        if method is None and name.startswith("__"):
            raise AttributeError(name)
        if method is not None and method.options is None:
            return NotAnEndpoint(self, name)
        if method is not None:
            return self._endpoint(name)
        try:
            return self._plugin_member(name)
        except AttributeError:
            endpoints = interface.endpoints()
            close = difflib.get_close_matches(name, endpoints, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its endpoints are {endpoints}."
            raise AttributeError(
                f"{interface.class_name} has no endpoint {name!r}. {hint}"
            ) from None

    @cached_property
    def _destinations(self) -> Sequence[Destination]:
        return self._group.placement.destinations(self._shape)

    @property
    def _name(self) -> str:
        return self._group.uid

    def _endpoint(self, name: str) -> ActorEndpoint[..., Any]:
        endpoint: ActorEndpoint[..., Any] | None = vars(self).get(name)
        if endpoint is None:
            parameters, options = self._group.interface.methods[name]
            assert options is not None
            endpoint = vars(self)[name] = ActorEndpoint(self, name, parameters, options)
        return endpoint

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._group, shape, self._owned, self._procs)

    def _initialized(self) -> Future[None]:
        if self._owned is not None:
            return self._owned.started
        return Mapped(ActorEndpoint(self, "", None, EndpointOptions()).call(), lambda _: None)

    def _as_owner(self, verb: str) -> OwnedActors:
        if self._owned is None:
            raise NotImplementedError(
                f"{verb}() requires an owned ActorMesh, but {self._group.name!r} is a copy that "
                f"was received. Call {verb}() where the mesh was spawned."
            )
        return self._owned


class NotAnEndpoint:
    """A plain method, reached through a mesh."""

    def __init__(self, mesh: ActorMesh[Any], name: str) -> None:
        self._mesh = mesh
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self._mesh._group.interface.class_name}.{self._name} is not annotated as an "
            "endpoint. Put @endpoint on it, or call it through as_endpoint(mesh.method)."
        )

    call = call_one = choose = stream = broadcast = rref = __call__


def as_endpoint(
    method: Callable[..., Any], *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Return an endpoint for `mesh.method`, which was not marked as one."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError(f"as_endpoint takes a plain method of an actor mesh, not {method!r}.")
    mesh, name = method._mesh, method._name
    parameters = mesh._group.interface.methods[name].parameters
    return ActorEndpoint(mesh, name, parameters, EndpointOptions(propagate, explicit_response_port))


def spawn_actors(
    procs: ProcMesh,
    name: str,
    cls: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_service: bool = False,
    allow_mixed: bool = False,
) -> ActorMesh[Any]:
    name = str.__str__(name)  # Not an enum's member, which cannot travel in a route.
    classic = procs._classic and not is_service
    interleave = classic or (settings.get("interleave_async_endpoints") and not is_service)
    interface = describe(cls, allow_mixed or interleave)
    constructor = interface.methods.get("__init__")
    parameters = (("self", 1, False),) if constructor is None else constructor.parameters
    if constructor is not None or cls.__init__ is object.__init__:
        check_arguments(interface.class_name, parameters, 1, args, kwargs)
    group = ActorGroup(new_uid(name), name, interface, procs._placement, classic, is_service)
    mesh = _view(group, procs._shape)
    mesh._procs = procs
    for hook in hooks.before_send:
        hook(mesh)
    payload = pack_arguments(
        mesh, interface.class_name, (cls, *args), kwargs, leading=(interface.class_name,)
    )
    mesh._owned = OwnedActors(current_instance(), mesh, payload, interleave)
    vars(mesh).update(_class=cls, _proc_mesh=procs)  # Programs written for Monarch read these.
    return mesh


def name_and_class(name: Any, cls: Any, kwargs: dict[str, Any]) -> tuple[str, Any]:
    """Return a spawn's first two arguments, taking `name=` or `Class=` out of `kwargs`."""
    name = kwargs.pop("name", None) if name is ABSENT else name
    cls = kwargs.pop("Class", None) if cls is ABSENT else cls
    if not isinstance(name, str):
        raise TypeError(f"spawn takes a name first, as in spawn('trainer', Trainer), not {name!r}.")
    return name, cls


def _view(group: ActorGroup, shape: Shape) -> ActorMesh[Any]:
    hidden = frozenset(name for name in group.interface.endpoints() if hasattr(ActorMesh, name))
    return _class_with(hidden)(group, shape)


@cache
def _class_with(endpoints: frozenset[str]) -> type[ActorMesh[Any]]:
    """Return a mesh class in which these endpoints hide the members of the same names."""
    if not endpoints:
        return ActorMesh
    members = {
        name: property(lambda mesh, name=name: mesh._endpoint(name))  # type: ignore[misc]
        for name in endpoints
    }
    return type("ActorMesh", (ActorMesh,), members)
