"""What a caller must know about an actor class, in a form that travels without the class."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, TypeAlias

from monarch._core.actors.definition import MARK, Actor, EndpointOptions

Parameters: TypeAlias = tuple[tuple[str, int, bool], ...] | None
"""Each parameter's name, kind and whether it has a default. None accepts anything."""


class Method(NamedTuple):
    parameters: Parameters
    options: EndpointOptions | None
    """None for a method that is not an endpoint."""


class Interface(NamedTuple):
    class_name: str
    methods: dict[str, Method]
    is_async: bool

    def endpoints(self) -> list[str]:
        return [name for name, method in self.methods.items() if method.options is not None]


def describe(cls: Any, allow_mixed: bool) -> Interface:
    """Return the interface of `cls`, or raise if it cannot be an actor."""
    cls = getattr(cls, "__origin__", cls)
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise ValueError(f"{cls!r} must subclass monarch.actor.Actor to be spawned.")
    methods: dict[str, Method] = {}
    kinds: dict[bool, list[str]] = {True: [], False: []}
    bases = [base for base in reversed(cls.__mro__) if base not in (object, Actor)]
    members = {name: m for base in bases for name, m in vars(base).items()}
    blocking: list[str] = []
    for name, member in members.items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        options = vars(function).get(MARK) if hasattr(function, "__dict__") else None
        if options is not None:
            kinds[inspect.iscoroutinefunction(function)].append(name)
            # A plain wrapper around an `async def` hands its coroutine on, so it suits both kinds.
            if not any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
                blocking.append(name)
        elif not inspect.isfunction(function) or (name.startswith("__") and name != "__init__"):
            continue
        methods[name] = Method(_parameters(function, isinstance(member, staticmethod)), options)
    if kinds[True] and blocking and not allow_mixed:
        raise ValueError(
            f"{cls.__name__} mixes both async and sync endpoints (async: {kinds[True]}; sync: "
            f"{blocking}). A sync one would block the event loop: make them all one kind, or "
            "allow it with monarch.configure(interleave_async_endpoints=True)."
        )
    hooks = {
        name: inspect.iscoroutinefunction(members[name])
        for name in ("__cleanup__", "__supervise__")
        if name in members
    }
    is_async = bool(kinds[True]) or not kinds[False]
    for name, hook_is_async in hooks.items():
        flexible = allow_mixed or (is_async and (name == "__supervise__" or not kinds[True]))
        if hook_is_async != is_async and not flexible:
            kind, keyword = ("async", "async def") if is_async else ("sync", "def")
            raise ValueError(
                f"{cls.__name__} has {kind} endpoints, so its {name} must be {kind} too: "
                f"write it with `{keyword}`."
            )
    return Interface(cls.__name__, methods, is_async)


def check_arguments(
    what: str, parameters: Parameters, supplied: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise TypeError unless the arguments fit, after `supplied` that the runtime passes."""
    if parameters is None:
        return
    signature = inspect.Signature(
        [
            Parameter(name, kind, default=... if optional else Parameter.empty)  # type: ignore[arg-type]
            for name, kind, optional in parameters
        ]
    )
    try:
        signature.bind(*[None] * supplied, *args, **kwargs)
    except TypeError as error:
        shown = ", ".join(name for name, _, _ in parameters[supplied:])
        raise TypeError(f"{what}({shown}) cannot take these arguments: {error}") from None


def _parameters(function: Any, is_static: bool) -> Parameters:
    try:
        # A wrapper may take other arguments than what it wraps, so only its own are sure.
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return None
    own = tuple((p.name, int(p.kind), p.default is not Parameter.empty) for p in parameters)
    return (("_self", int(Parameter.POSITIONAL_ONLY), False), *own) if is_static else own
