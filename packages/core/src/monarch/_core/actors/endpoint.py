"""The adverbs: the ways to call a method on a mesh."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from random import Random
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar

from monarch._core import plugins
from monarch._core.actors.casting import cast
from monarch._core.actors.context import current_instance
from monarch._core.actors.definition import EndpointOptions
from monarch._core.actors.interface import Parameters, check_arguments
from monarch._core.actors.payload import Payload, pack_arguments
from monarch._core.actors.ports import Channel, Port, PortReceiver
from monarch._core.actors.replies import Arrivals, Replies, Reply, ReplyStream, Target
from monarch._core.futures.future import VALUE, Future
from monarch._core.futures.waiting import Mapped, after_all, failed
from monarch._core.runtime import hooks, slot
from monarch._core.runtime.link import Loss
from monarch._core.runtime.wire import CALL, DEAD, MESSAGE_OVERHEAD, STOPPED
from monarch._core.shape import Shape
from monarch._core.value_mesh import ValueMesh
from monarch.transport import Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.meshes.actor_mesh import ActorMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")

Selection = Literal["all", "choose"]

# Private, so that `choose` neither follows nor disturbs the user's seed.
_random = Random()


class Endpoint(Generic[P, R]):
    """Something callable on every rank of a mesh. A subclass need only define `_send`."""

    __module__ = "monarch.actor"
    name: str = "endpoint"
    propagate: Any = None

    def _send(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        port: Any = None,
        selection: Selection = "all",
    ) -> Shape:
        """Send the call, with each reply going to `port`, and return the shape called."""
        raise NotImplementedError

    def _view(self) -> Shape | None:
        """Return the shape that a call would reach, if it is known beforehand."""
        return None

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every rank, and return a future of all their results."""
        shape, replies = self._ranked(args, kwargs)
        return Mapped(
            _until_error(replies, f"{self.name}()"),
            lambda _: ValueMesh(shape, [value for _, value in sorted(_values(replies), key=_rank)]),
        )

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the mesh's only rank, and return a future of its result."""
        self._require_one(self._view())
        port, receiver = Channel[R].open(once=True)
        self._require_one(self._send(args, kwargs, port))
        return receiver.recv()

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one rank, chosen uniformly at random."""
        port, receiver = Channel[R].open(once=True)
        self._send(args, kwargs, port, "choose")
        return receiver.recv()

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> ReplyStream[R]:
        """Call every rank, and return their results in the order of arrival."""
        port, receiver = Channel[R].open()
        return ReplyStream([receiver.recv() for _ in range(len(self._send(args, kwargs, port)))])

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every rank and expect no reply. An exception then fails the actor."""
        self._send(args, kwargs)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call every rank, leaving the result there as distributed tensors."""
        result: R = plugins.member("Endpoint", "rref")(self, *args, **kwargs)
        return result

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        raise TypeError(
            f"{self.name} is an endpoint, so say how to call it: {self.name}.call(...), or "
            "call_one, choose, stream or broadcast."
        )

    def _ranked(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Shape, list[Future[tuple[int, R]]]]:
        port, receiver = Channel[R].open_ranked()
        shape = self._send(args, kwargs, port)
        return shape, [receiver.recv() for _ in range(len(shape))]

    def _require_one(self, shape: Shape | None) -> None:
        if shape is not None and len(shape) != 1:
            first = ", ".join(f"{label}=0" for label in shape.labels)
            raise ValueError(
                f"Can only use 'call_one' on a single Actor: call_one requires exactly 1 actor, "
                f"but {self.name} has {len(shape)}. Pick one with .slice({first}), or use "
                ".call() to get a reply from each."
            )


class ActorEndpoint(Endpoint[P, R]):
    """One method of one view of an actor mesh."""

    def __init__(
        self, mesh: ActorMesh[Any], method: str, parameters: Parameters, options: EndpointOptions
    ) -> None:
        self.mesh = mesh
        self.name = method
        self.propagate = options.propagate
        self._parameters = parameters
        self._options = options
        self._fitting: set[Any] = set()
        group, shape = mesh._group, mesh._shape
        self._target = Target(group.uid, group.name, method, group.placement, shape, group.classic)
        self._label = self._target.name
        self._size = len(shape)
        view = (tuple(shape.labels), tuple(shape.ndslice.sizes))
        self._route = marshal.dumps((group.uid, method, options.explicit_response_port, *view))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        replies: Replies[R] = Replies(self._target, self._size)
        cast(self.mesh._destinations, CALL, self._route, self._pack(args, kwargs), replies)
        return replies

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        if self._size != 1:
            self._require_one(self._target.shape)
        flags, body, buffers = payload = self._pack(args, kwargs)
        reply: Reply[R] = Reply(self._target, 0)
        address, _, root_rank = destination = self.mesh._destinations[0]
        runtime = slot.current
        link = runtime.links.open.get(address) if runtime is not None else None
        if runtime is None or link is None or buffers or link.sent > link.sent_limit:
            cast((destination,), CALL, self._route, payload, reply)
            return reply
        # What `cast` does, for the one case that latency is measured by.
        link.sent += MESSAGE_OVERHEAD + len(body)
        reply.token = token = next(runtime.tokens)
        link.pending[token] = (reply, 0)
        link.send(CALL, flags, token, 0, root_rank, self._route, body)
        if link.loss is not None:
            link.end(link.loss)
        elif link.sent_limit < 0:
            runtime.casts.admit(link)
        return reply

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        destinations = self._select("choose")
        reply: Reply[R] = Reply(self._target, destinations[0][1])
        cast(destinations, CALL, self._route, self._pack(args, kwargs), reply)
        return reply

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> ReplyStream[R]:
        arrivals = Arrivals(self._target)
        cast(self.mesh._destinations, CALL, self._route, self._pack(args, kwargs), arrivals)
        return ReplyStream(arrivals.futures)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if self.name == "get":
            return type(self.mesh)._wait_until_spawned(self.mesh, *args, **kwargs)  # type: ignore[arg-type]
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorEndpoint, (self.mesh, self.name, self._parameters, self._options)

    def __repr__(self) -> str:
        return f"<endpoint {self._label} on {self._target.shape.sizes}>"

    def _view(self) -> Shape:
        return self._target.shape

    def _send(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        port: Any = None,
        selection: Selection = "all",
    ) -> Shape:
        destinations = self._select(selection)
        payload = self._pack(args, kwargs, port)
        if port is not None:
            cast(destinations, CALL, self._route, payload, _PortWatch(self._target, port))
        else:
            sender = 0 if self.mesh._group.is_service else current_instance()._return_to
            cast(destinations, CALL, self._route, payload, None, (sender, self._label))
        return self._target.shape

    def _select(self, selection: Selection) -> Sequence[Any]:
        if selection == "all":
            return self.mesh._destinations
        if selection != "choose":
            raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}.")
        target = self._target
        return (target.placement.destination(target.shape, _random.randrange(self._size)),)

    def _pack(self, args: Sequence[Any], kwargs: Mapping[str, Any], port: Any = None) -> Payload:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._fitting:
            supplied = 1 + self._options.explicit_response_port
            check_arguments(self._label, self._parameters, supplied, args, kwargs)
            if len(self._fitting) < 64:
                self._fitting.add(form)
        extras: dict[str, Any] | None = None if port is None else {"port": port}
        if hooks.annotators and self._options.instrument:
            notes = {k: v for note in hooks.annotators for k, v in (note(self) or {}).items()}
            if notes:
                extras = {**(extras or {}), "annotations": notes}
        if hooks.before_send:
            for hook in hooks.before_send:
                hook(self.mesh)
        return pack_arguments(self.mesh, self._label, args, kwargs, extras)


class _PortWatch:
    """Tells a port when a rank that was to answer through it cannot."""

    token = 0

    def __init__(self, target: Target, port: Any) -> None:
        self._target = target
        self._port = port.__copy__() if isinstance(port, Port) else None
        self._told: set[int] = set()

    def deliver(self, rank: int, frame: Frame, buffers: Buffers) -> None:
        if frame[1] & (DEAD | STOPPED):
            self.lose(rank, Loss(marshal.loads(frame[6]), bool(frame[1] & STOPPED)))

    def lose(self, rank: int, loss: Loss) -> None:
        if self._port is not None and rank not in self._told:
            self._told.add(rank)
            self._port._report(self._target.lost(rank, loss))


class Accumulator(Generic[P, R, A]):
    """Folds the replies of every rank into one value, in the order of their arrival."""

    __module__ = "monarch.actor"

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        replies = list(self._endpoint.stream(*args, **kwargs))
        return Mapped(
            _until_error(replies, f"{self._endpoint.name}()"),
            lambda _: reduce(self._combine, _values(replies), self._identity),
        )


def send(
    endpoint: Endpoint[P, R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Any = None,
    selection: Selection = "all",
) -> None:
    """Call `endpoint`, with the replies going to `port`, or nowhere."""
    endpoint._send(tuple(args), dict(kwargs), port, selection)


def port(endpoint: Endpoint[P, R], once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
    """Open a channel for the replies of `endpoint`."""
    return Channel[R].open(once)


def ranked_port(
    endpoint: Endpoint[P, R], once: bool = False
) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
    """Open a channel for the replies of `endpoint`, each with its rank."""
    return Channel[R].open_ranked(once)


def _until_error(futures: Sequence[Future[Any]], what: str) -> Future[None]:
    """Return a future that is done when all of `futures` are, or one has failed."""
    joined = after_all(futures, what)

    def check(future: Future[Any]) -> None:
        if failed(future):
            joined._settle((VALUE, None))

    for future in futures:
        future._when_done(partial(check, future))
    return joined


def _values(futures: Sequence[Future[R]]) -> list[R]:
    errors = [error for f in futures if f.done() and (error := f.exception()) is not None]
    if errors:
        for future in futures:
            future._quiet = True
        raise errors[0]
    return [future.get() for future in futures]


def _rank(item: tuple[int, Any]) -> int:
    return item[0]
