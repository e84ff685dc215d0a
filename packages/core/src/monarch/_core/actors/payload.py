"""Turn arguments and results into message bodies, and back."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from monarch import transport
from monarch._core import settings
from monarch._core.actors.errors import unpack_exception
from monarch._core.futures.future import ERROR, VALUE, Future, Outcome
from monarch._core.runtime import wire
from monarch._core.runtime.wire import EXTRAS, PLAIN, PLAIN_TYPES
from monarch.transport import Buffers, dumps, loads

Payload: TypeAlias = tuple[int, bytes, Buffers]
"""Flags, body and buffers. The buffers may alias the sender's memory until they are sent."""

NOTHING: Payload = (0, b"", None)
NO_KEYWORDS: dict[str, Any] = {}

_all_plain = PLAIN_TYPES.issuperset
_sending = threading.local()


class OutgoingCall:
    """The actor call whose arguments are being pickled, for a plugin's reducers."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self.notes: dict[Any, Any] = {}
        self._gates: list[tuple[Callable[..., Future[Any]], tuple[Any, ...]]] = []
        self._afterwards: list[Callable[[], object]] = []

    def hold_until(self, function: Callable[..., Future[Any]], *args: Any) -> None:
        """On the receiver, hold this message and later ones until `function(*args)` is done."""
        self._gates.append((function, args))

    def after_pickling(self, callback: Callable[[], object]) -> None:
        """Call `callback` once every argument is pickled, before the message is sent."""
        self._afterwards.append(callback)


def outgoing_call() -> OutgoingCall | None:
    """Inside a reducer, return the actor call that is being pickled, if that is what it is."""
    state: list[Any] | None = getattr(_sending, "state", None)
    if state is None:
        return None
    if state[1] is None:
        state[1] = OutgoingCall(state[0])
    call: OutgoingCall = state[1]
    return call


def pack_arguments(
    mesh: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    extras: dict[str, Any] | None = None,
    leading: tuple[str, ...] = (),
) -> Payload:
    """Pickle a call's arguments.

    For errors, `name` is what is being called, and `leading` names those of `args` that come
    before the user's own.
    """
    if not extras:
        if not kwargs:
            if not args:
                return NOTHING
            if _all_plain(map(type, args)):
                return PLAIN, pickle.dumps((args, None), 5), None
        elif _all_plain(map(type, (*args, *kwargs.values()))):
            return PLAIN, pickle.dumps((args, kwargs), 5), None
    outer = getattr(_sending, "state", None)
    state = _sending.state = [mesh, None]
    try:
        try:
            body, buffers = dumps((args, kwargs))
        except Exception as error:
            if state[1] is not None and not isinstance(error, pickle.PicklingError | TypeError):
                raise  # A plugin's refusal already explains itself.
            raise _unsendable(name, leading, args, kwargs, error) from None
        extra_part = dumps(extras) if extras else None
    finally:
        _sending.state = outer
    call: OutgoingCall | None = state[1]
    if call is not None:
        for callback in call._afterwards:
            callback()
        if call._gates:
            extra_part = dumps({**(extras or {}), "gates": call._gates})
    if buffers:
        _check_size(buffers)
    if extra_part is None:
        return 0, body, buffers
    extra_body, extra_buffers = extra_part
    body = pickle.dumps((extra_body, len(extra_buffers or ()), body), 5)
    return EXTRAS, body, [*(extra_buffers or ()), *(buffers or ())]


def unpack_arguments(body: bytes, buffers: Buffers) -> Any:
    try:
        return loads(body, buffers)
    except Exception as error:
        error.add_note(_while_unpickling("the message", error))
        raise


def split_extras(body: bytes, buffers: Buffers) -> tuple[dict[str, Any], bytes, Buffers]:
    """Unpickle what travels beside the arguments, and return the arguments still packed."""
    extra_body, count, body = pickle.loads(body)
    buffers = buffers or []
    return loads(extra_body, buffers[:count] or None), body, buffers[count:] or None


def pack_value(value: Any) -> Payload:
    if value is None:
        return NOTHING
    if type(value) in PLAIN_TYPES:
        return PLAIN, pickle.dumps(value, 5), None
    body, buffers = dumps(value)
    if buffers:
        _check_size(buffers)
    return 0, body, buffers


def unpack_value(flags: int, body: bytes, buffers: Buffers) -> Any:
    if flags & PLAIN:
        return pickle.loads(body)
    return loads(body, buffers) if body or buffers else None


def unpack_outcome(flags: int, body: bytes, buffers: Buffers) -> Outcome:
    """Return the value in a reply or a port message, or the exception that was sent instead."""
    if flags & wire.RAISE_AS_IS:
        return ERROR, unpack_exception(body)
    try:
        return VALUE, unpack_value(flags, body, buffers)
    except Exception as error:
        error.add_note(_while_unpickling("a value that another actor sent", error))
        return ERROR, error


def _while_unpickling(what: str, error: Exception) -> str:
    note = f"This was raised while unpickling {what}."
    if isinstance(error, ModuleNotFoundError):
        note += (
            " Code from a module travels by name, and a proc has the sys.path that its spawner had"
            " at spawn_procs. Make the module importable here, or send it by value with"
            " cloudpickle.register_pickle_by_value(module)."
        )
    return note


def _check_size(buffers: list[memoryview]) -> None:
    size, limit = sum(map(len, buffers)), settings.get("codec_max_frame_length")
    if size > limit:
        raise ValueError(
            f"A message of {size} bytes is over the limit of {limit}. Send it in parts, share it "
            "through monarch.rdma, or raise monarch.configure(codec_max_frame_length=...)."
        )


def _unsendable(
    name: str,
    leading: tuple[str, ...],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    error: Exception,
) -> TypeError:
    labels = [*leading, *(f"args[{i}]" for i in range(len(args) - len(leading)))]
    named = [*zip(labels, args, strict=True), *kwargs.items()]
    part = next(filter(None, (transport.unpicklable_part(arg, key) for key, arg in named)), None)
    return TypeError(
        f"Cannot send the arguments of {name}, because {part or 'one of them'} cannot be pickled "
        f"({error}). Create that object inside the actor instead."
    )
