"""What users write: the `Actor` base class and the endpoint decorators."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

if TYPE_CHECKING:
    from monarch._core.actors.endpoint import Endpoint
    from monarch._core.actors.ports import Port

P = ParamSpec("P")
R = TypeVar("R")

MARK = "_monarch_endpoint"


class EndpointOptions(NamedTuple):
    propagate: Any = None
    explicit_response_port: bool = False
    instrument: bool = True
    concurrent: bool = False


class Actor:
    """The base class of actors. Methods marked `@endpoint` can be called through a mesh."""

    __module__ = "monarch.actor"

    @property
    def logger(self) -> logging.Logger:
        logger: logging.Logger = vars(self).get("logger") or logging.getLogger(type(self).__name__)
        return logger

    @logger.setter
    def logger(self, logger: logging.Logger) -> None:
        vars(self)["logger"] = logger

    def _handle_undeliverable_message(self, envelope: Any) -> bool:
        """Override this and return true to dismiss a message of this actor's that found nobody."""
        return False

    if TYPE_CHECKING:
        # `spawn` is typed as returning the class, so that an editor completes its endpoints.
        def __getattr__(self, name: str) -> Any: ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> Endpoint[P, R]: ...


class _PortDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], Any], /
    ) -> Endpoint[P, R]: ...


class _Marker:
    """A decorator, used bare or with options, that exposes a method."""

    def __init__(self, name: str, concurrent: bool, doc: str) -> None:
        self.__name__ = name
        self.__doc__ = doc
        self._concurrent = concurrent

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /, *, propagate: Any = None
    ) -> Endpoint[P, R]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], R], /, *, propagate: Any = None
    ) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, /, *, propagate: Any = None, instrument: bool = True) -> _Decorator: ...
    @overload
    def __call__(
        self, /, *, propagate: Any = None, explicit_response_port: bool, instrument: bool = True
    ) -> _PortDecorator: ...

    def __call__(
        self,
        method: Any = None,
        /,
        *,
        propagate: Any = None,
        explicit_response_port: bool = False,
        instrument: bool = True,
    ) -> Any:
        options = EndpointOptions(propagate, explicit_response_port, instrument, self._concurrent)
        if method is None:
            return lambda method: self._mark(method, options)
        return self._mark(method, options)

    def _mark(self, method: Any, options: EndpointOptions) -> Any:
        if isinstance(method, staticmethod | classmethod):
            self._mark(method.__func__, options)
            return method
        if not callable(method):
            raise TypeError(f"@{self.__name__} goes on a method, not on {method!r}.")
        earlier = getattr(method, MARK, None)
        if earlier is not None and options.concurrent:
            raise ValueError(
                f"@concurrent_endpoint replaces @endpoint on {method.__name__}; use only one."
            )
        if options.concurrent and not inspect.iscoroutinefunction(method):
            raise ValueError(
                f"@concurrent_endpoint needs an async method; make {method.__name__} `async def`."
            )
        if earlier is not None and earlier.concurrent:
            options = options._replace(concurrent=True)
        setattr(method, MARK, options)
        method._method = method  # How programs written for Monarch reach the plain function.
        return method


endpoint = _Marker("endpoint", False, "Expose an actor's method. Its messages run one at a time.")
concurrent_endpoint = _Marker(
    "concurrent_endpoint", True, "Expose an async method, running each message as its own task."
)
