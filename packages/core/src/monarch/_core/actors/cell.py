"""What sync and async actors share: a mailbox, replies, and the way they end.

Threading: any thread may `post`, `cancel`, `stop` or `fail`, and none of them
blocks. User code and unpickling run on the actor's own thread.
"""

from __future__ import annotations

import logging
import marshal
import pickle
import textwrap
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from threading import Lock, Thread, get_ident
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from monarch import transport
from monarch._core import settings
from monarch._core.actors.context import Instance, current_message
from monarch._core.actors.delivery import Delivery, IncomingCall
from monarch._core.actors.errors import ActorError, error_text, format_error, pack_error
from monarch._core.actors.loans import fate_of
from monarch._core.actors.payload import NO_KEYWORDS, pack_value, split_extras, unpack_arguments
from monarch._core.actors.ports import Port
from monarch._core.actors.reply_port import ReplyPort
from monarch._core.futures.future import Future, Promise
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import hooks, wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import ONE_WAY, PLAIN
from monarch._core.shape import Shape, Slice
from monarch._core.supervision.deadlock import DeadlockWatch
from monarch._core.supervision.failure import MeshFailure, UndeliverableMessage
from monarch.transport import REPLY, Buffers, Frame

if TYPE_CHECKING:
    from monarch._core.runtime.runtime import Runtime

FAILURE_PATIENCE = 1.0
"""How long a failed actor's running message, and its children's, may go on."""


class SpawnOrder(NamedTuple):
    """The plain data that a proc needs to make room for an actor."""

    uid: str
    name: str
    class_name: str
    placement: tuple[Any, ...]
    shape: tuple[Any, ...]
    classic: bool
    is_async: bool
    interleave: bool
    is_service: bool


class Cell(Instance):
    """One actor. A subclass supplies the thread that runs it."""

    def __init__(
        self, runtime: Runtime, order: SpawnOrder, owner: Link, frame: Frame, buffers: Buffers
    ) -> None:
        labels, *ndslice = order.shape
        shape = Shape(labels, Slice(*ndslice))
        placement = Placement(*order.placement)
        super().__init__(runtime, order.name, order.uid, placement, shape, frame[3], order.classic)
        if order.is_service:
            self._return_to = 0
        self.order = order
        self.owner = owner
        self.slot = frame[4]
        self.actor: Any = None
        self.inbox: deque[Delivery] = deque()
        self.notices: deque[MeshFailure | UndeliverableMessage] = deque()
        self.unanswered: set[Delivery] = set()
        self.running: Delivery | None = None
        self.end: Loss | None = None
        self.draining: str | None = None
        self.finished: Promise[None] = Promise(f"actor {order.name} to stop")
        self.wake: Callable[[], None] = lambda: None
        self._creation: tuple[Frame, Buffers] | None = (frame, buffers)
        self._spawn_token: list[int] = [frame[2]]
        self._error: Exception | None = None
        self._patience = FAILURE_PATIENCE
        self._ending = False
        self._unfinished = Lock()
        self._timers: list[transport.Timer] = []
        self._thread = 0
        self._blocked: tuple[Delivery | None, ref[Future[Any]]] | None = None
        self.deadlocks = DeadlockWatch(self)

    def start(self) -> None:
        name = f"monarch-actor-{self.name}"
        try:
            Thread(target=self._live, name=name, daemon=True).start()
        except RuntimeError as error:
            self.fail(f"Its thread could not be started ({error}). Check `ulimit -u`.")
            self.finish()

    def post(self, delivery: Delivery) -> None:
        self.inbox.append(delivery)
        self.wake()
        if self._ending and self._unfinished.locked():
            self._refuse_waiting()

    def cancel(self, link: Link, token: int) -> Delivery | None:
        """Drop a queued call. Return the call if it is running instead."""
        for delivery in (*self.inbox.copy(), *self.unanswered.copy()):
            if delivery.token == token and delivery.link is link and not delivery.flags & ONE_WAY:
                try:
                    self.inbox.remove(delivery)
                except ValueError:
                    return delivery
                delivery.drop()
        return None

    def stop(self, reason: str | None = None) -> None:
        self.stop_within(reason or "it stopped itself", settings.get("stop_actor_timeout"))

    def abort(self, reason: str | None = None) -> None:
        self.fail(f"It called abort(): {reason or 'no reason given'}")

    def stop_within(self, reason: str, patience: float, drain: bool = False) -> None:
        """Stop after the running message, or all with `drain`, which have `patience` seconds."""
        self._patience = patience
        if drain:
            self.draining = reason
        elif self.end is None:
            self.end = Loss(reason, True)
        self._after(patience, lambda: self._overdue(reason))
        self.wake()

    def fail(self, cause: str, error: BaseException | None = None) -> None:
        if self.end is None:
            self._error = error if isinstance(error, Exception) else RuntimeError(cause)
            self._patience = FAILURE_PATIENCE
            self.end = Loss(cause, False)
            self._after(FAILURE_PATIENCE, lambda: self._overdue(cause))
            self.wake()

    def fail_with(self, during: str, error: BaseException) -> None:
        self.fail(f"{during}:\n{format_error(error)}", error)

    def finish(self) -> None:
        """Announce the end. Whoever comes first does it: the actor's thread or a timer."""
        self._ending = True
        if not self._unfinished.acquire(False):
            return
        assert self.end is not None
        for timer in self._timers:
            timer.cancel()
        runtime = self._runtime
        runtime.supervisor.stop_children(self, FAILURE_PATIENCE)
        runtime.instances.pop(self._number, None)
        with runtime.directory.lock:
            # Under the lock, no caller hears of the failure before the owner is told.
            if not self.end.expected and self.owner.death is None:
                route = marshal.dumps((self.order.uid, self.end.cause))
                owner = (
                    self.owner if self.owner.loss is None else runtime.links.to(self.owner.address)
                )
                owner.send(wire.FAILED, 0, 0, 0, self.slot, route)
            runtime.directory.retire(self)
        self.announce_start()
        self._refuse_waiting()
        for port in list(self._borrowed):
            port._give_up(fate_of(self.end))
        self.finished.set_result(None)

    def announce_start(self) -> None:
        try:
            self.owner.send(REPLY, 0, self._spawn_token.pop())
        except IndexError:
            pass  # Already announced.

    def awaited_by(self, delivery: Delivery | None) -> list[Future[Any]]:
        """Return futures without which the message cannot end. Some may be done already."""
        blocked = self._blocked
        future = blocked[1]() if blocked is not None and blocked[0] is delivery else None
        return [future] if future is not None and future._wakers else []

    # The rest runs on the actor's thread.

    def run(self) -> None:
        """Construct the actor, serve it until `end` is set, and clean up."""
        raise NotImplementedError

    def interrupt(self) -> bool:
        """Cut the running message short, if this kind of actor can. For any thread."""
        return False

    def creation(self) -> Delivery | None:
        """Return the constructor's call, unless the proc's bootstrap has failed."""
        assert self._creation is not None
        (frame, buffers), self._creation = self._creation, None
        packed = self._runtime.bootstrapped.future._read()
        if packed is not None:
            self.fail(f"Its proc's bootstrap raised:\n{error_text(packed)}")
            return None
        return Delivery(self.owner, frame, buffers, None)  # type: ignore[arg-type]

    def construct(self, creation: Delivery) -> None:
        (cls, *args), kwargs = unpack_arguments(creation.body, creation.buffers)
        creation.body, creation.buffers = b"", None
        self.actor = cls(*args, **kwargs)
        self.announce_start()

    def gates(self, delivery: Delivery) -> list[Future[Any]]:
        """Unpickle what travels beside the arguments, and return what must be waited for."""
        extras, delivery.body, delivery.buffers = split_extras(delivery.body, delivery.buffers)
        delivery.extras = extras
        return [function(*args) for function, args in extras.get("gates", ())]

    def prepare(self, delivery: Delivery) -> tuple[Any, Any, Any]:
        """Return the method and its arguments. The message's memory goes to the arguments."""
        _, name, explicit_port, _ = delivery.route
        if not name:
            return self._built_in, (delivery,), NO_KEYWORDS
        body, buffers = delivery.body, delivery.buffers
        delivery.drop()
        if delivery.flags & PLAIN:
            args, kwargs = pickle.loads(body)
        else:
            args, kwargs = unpack_arguments(body, buffers) if body or buffers else ((), None)
        if explicit_port:
            args = (self._response_port(delivery), *args)
        return getattr(self.actor, name), args, kwargs or NO_KEYWORDS

    def intercepted(self, delivery: Delivery) -> ExitStack:
        annotations = (delivery.extras or {}).get("annotations", {})
        call = IncomingCall(self.name, delivery.route.method, self.rank.rank, annotations)
        with ExitStack() as stack:
            for interceptor in tuple(hooks.interceptors):
                stack.enter_context(interceptor(call))
            return stack.pop_all()

    def returned(self, delivery: Delivery, result: Any) -> None:
        if (self.end is not None and not self.end.expected) or delivery.route.explicit_port:
            return
        try:
            if delivery.extras is not None and "port" in delivery.extras:
                self._port_of(delivery).send(result)
                result = None
            if not delivery.flags & ONE_WAY:
                flags, body, buffers = pack_value(result)
                delivery.link.send(REPLY, flags, delivery.token, 0, 0, b"", body, buffers)
        except Exception as error:
            if (part := transport.unpicklable_part(result, "result")) is not None:
                error.add_note(f"The endpoint's result cannot be sent: {part} cannot be pickled.")
            self._reply_error(delivery, error)
        self.unanswered.discard(delivery)

    def raised(self, delivery: Delivery, error: BaseException) -> None:
        method = delivery.route.method
        if not isinstance(error, Exception):
            self.fail_with(f"Its endpoint {method} raised {type(error).__name__}", error)
            return
        if hooks.endpoint_failed:
            hooks.run_all(hooks.endpoint_failed, error)
        if delivery.flags & ONE_WAY:
            self.fail_with(f"Its endpoint {method} raised, with no caller to tell", error)
        elif delivery.route.explicit_port:
            self.fail_with(f"Its endpoint {method}, which has a response port, raised", error)
        elif self.end is None or self.end.expected:
            self._reply_error(delivery, error)
            self.unanswered.discard(delivery)

    def handler_of(self, notice: MeshFailure | UndeliverableMessage) -> Callable[[Any], Any]:
        self.enter()
        if isinstance(notice, MeshFailure):
            return getattr(self.actor, "__supervise__", lambda failure: failure._classic)
        return getattr(self.actor, "_handle_undeliverable_message", lambda envelope: False)

    def unhandled(
        self, notice: MeshFailure | UndeliverableMessage, error: BaseException | None = None
    ) -> None:
        if isinstance(notice, MeshFailure):
            cause = "It did not handle the failure of a mesh that it owns:\n"
            cause += textwrap.indent(notice.report(), "  ")
        else:
            cause = f"It sent an undeliverable message to {notice.dest()}: {notice.error_msg()}"
        if error is not None:
            cause += f"\nIts handler raised:\n{format_error(error)}"
        self.fail(cause, error)

    def enter(self) -> None:
        """Take on the actor's identity, outside any message."""
        current_message.set((self, self.rank.rank, self.rank.extent))

    def begin_ending(self) -> Future[None]:
        """Stop what the actor owns. Its cleanup follows."""
        self._ending = True
        self.enter()
        return self._runtime.supervisor.stop_children(self, self._patience)

    def cleanup(self) -> Any:
        """Call `__cleanup__`, and return what it does, which may be awaitable."""
        cleanup = getattr(self.actor, "__cleanup__", None)
        if cleanup is None:
            return None
        timeout = settings.get("cleanup_timeout")

        def overdue() -> None:
            logging.getLogger("monarch").error(
                "%s.__cleanup__ is still running after cleanup_timeout (%g s), and is abandoned.",
                self.order.class_name,
                timeout,
            )
            self.finish()

        self._after(timeout, overdue)
        return cleanup(self._error)

    def cleanup_raised(self, error: BaseException) -> None:
        logging.getLogger("monarch").error(
            "%s.__cleanup__ raised:\n%s", self.order.class_name, format_error(error)
        )

    def _live(self) -> None:
        try:
            self.enter()
            self._runtime.bootstrapped.future._block(None)
            self._thread = get_ident()
            self.run()
        except BaseException as error:
            self.fail_with("Its thread ended", error)
        finally:
            self.actor = self._error = None
            self.wake = lambda: None
            self.finish()

    def _after(self, delay: float, callback: Callable[[], None]) -> None:
        if not self._unfinished.locked():
            self._timers.append(self._runtime.poller.call_later(delay, callback))

    def _overdue(self, reason: str) -> None:
        if self.end is None:
            self.end = Loss(reason, True)
        self.wake()
        if not self._ending:
            # An actor that is only slow to be scheduled still gets to clean up.
            stuck = self.running is not None and not self.interrupt()
            grace = min(self._patience, 0.1) if stuck else settings.get("cleanup_timeout")
            self._after(grace, lambda: None if self._ending else self.finish())

    def _refuse_waiting(self) -> None:
        assert self.end is not None
        for take in (self.unanswered.pop, self.inbox.popleft):
            try:
                while True:
                    take().refuse(self.end)
            except LookupError:
                pass

    def _built_in(self, delivery: Delivery) -> None:
        """Serve a call that names no method."""
        if delivery.route.explicit_port:
            self.unanswered.discard(delivery)
            delivery.answer_lender()
        else:
            delivery.drop()

    def _reply_error(self, delivery: Delivery, error: Exception) -> None:
        if delivery.extras is not None and "port" in delivery.extras:
            message = f"Actor call {self.name}.{delivery.route.method} failed."
            self._port_of(delivery).exception(
                ActorError(error, f"{message} A remote actor call has failed on {self!r}.")
            )
            delivery.link.send(REPLY, 0, delivery.token)
        else:
            delivery.link.send(REPLY, wire.RAISED, delivery.token, 0, 0, b"", pack_error(error))

    def _port_of(self, delivery: Delivery) -> Any:
        assert delivery.extras is not None
        port = delivery.extras["port"]
        if isinstance(port, Port):
            port._rank = delivery.rank
        return port

    def _response_port(self, delivery: Delivery) -> Any:
        one_way = delivery.flags & ONE_WAY
        if delivery.extras is not None and "port" in delivery.extras:
            delivery.link.send(REPLY, 0, delivery.token)
            self.unanswered.discard(delivery)
            port = self._port_of(delivery)
            del delivery.extras["port"]  # The endpoint alone decides how long it lives.
            return port
        if one_way:
            self.unanswered.discard(delivery)
        return ReplyPort(delivery.link.address, None if one_way else delivery.token, self, delivery)

    def _on_wait(self, future: Future[Any], blocking: bool) -> None:
        if get_ident() == self._thread:
            if blocking:
                self._blocked = (self.running, ref(future))
            self.deadlocks.arm()

    def _on_child_failure(self, failure: MeshFailure) -> None:
        self.notices.append(failure)
        self.wake()

    def _on_undelivered(self, destination: str, why: str) -> None:
        self.notices.append(UndeliverableMessage(self.actor_id, destination, why))
        self.wake()
