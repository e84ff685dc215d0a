"""Spans and meters through the OpenTelemetry API, with the context carried across calls.

Until the program imports OpenTelemetry and sets a tracer provider, a span does
nothing and no hook sits on the call path.

Threading: any thread; the current span lives in a context variable.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast, overload

from monarch._core.tracing import recording

F = TypeVar("F", bound=Callable[..., Any])

_KEY = "opentelemetry"
_OFF = nullcontext()
_hooked = False
_hooking = threading.Lock()


def span(name: str, **attributes: Any) -> AbstractContextManager[Any]:
    """Mark a block as an OpenTelemetry span, and as a slice of a running `monarch.trace`."""
    tracer = _tracer()
    if tracer is None and recording.active is None:
        return _OFF
    return _span(tracer, name, attributes)


@contextmanager
def _span(tracer: Any, name: str, attributes: dict[str, Any]) -> Iterator[Any]:
    inner: AbstractContextManager[Any] = _OFF
    if tracer is not None:
        _hook_calls()
        inner = tracer.start_as_current_span(name, attributes=attributes)
    timeline, start = recording.active, time.time_ns()
    try:
        with inner as current:
            yield current
    finally:
        if timeline is not None:
            timeline.step(name, start, time.time_ns(), "span")


@overload
def traced(function: F, /, *, name: str | None = None) -> F: ...
@overload
def traced(*, name: str | None = None) -> Callable[[F], F]: ...
def traced(function: F | None = None, /, *, name: str | None = None) -> F | Callable[[F], F]:
    """Run each call of a sync or async function in a `span`, named after it by default."""

    def decorate(function: F) -> F:
        if not callable(function):
            raise TypeError(f"@traced wraps a function. To name the span: name={function!r}.")
        label = name or function.__name__

        @functools.wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            with span(label):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with span(label):
                return await function(*args, **kwargs)

        return cast(F, awaited if inspect.iscoroutinefunction(function) else plain)

    return decorate if function is None else decorate(function)


def get_meter() -> Any:
    """Return the OpenTelemetry meter named "monarch"; without the API, one that discards."""
    try:
        from opentelemetry import metrics
    except ImportError:
        return _NoMeter()
    return metrics.get_meter("monarch")


class _NoInstrument:
    def _discard(self, *args: Any, **kwargs: Any) -> None:
        """There is no exporter to give the measurement to."""

    add = record = set = _discard


class _NoMeter:
    def __getattr__(self, name: str) -> Callable[..., _NoInstrument]:
        if not name.startswith("create_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _NoInstrument()


def _tracer() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing it.
    if api is None or not hasattr(api, "get_tracer_provider"):
        return None
    provider = api.get_tracer_provider()
    if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
        return None
    return provider.get_tracer("monarch")


class _Carrier(dict[str, str]):
    """Propagation headers, which hook the calls of the process that unpickles them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (dict(self),)


def _arrive(headers: dict[str, str]) -> dict[str, str] | None:
    if not _hooked:
        try:
            import opentelemetry.propagate  # noqa: F401
        except ImportError:
            return None  # This host lacks the API; its calls run untraced.
        _hook_calls()
    return headers


def _hook_calls() -> None:
    global _hooked
    from monarch.actor import extension

    with _hooking:
        if not _hooked:
            extension.annotators.append(_annotate)
            extension.interceptors.append(_intercept)
            _hooked = True


def _annotate(endpoint: object) -> dict[str, Any] | None:
    from opentelemetry import propagate

    headers = _Carrier()
    propagate.inject(headers)
    return {_KEY: headers} if headers else None


def _intercept(call: Any) -> AbstractContextManager[Any]:
    headers = call.annotations.get(_KEY)
    return _continued(call, headers) if headers else _OFF


@contextmanager
def _continued(call: Any, headers: dict[str, str]) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    token = context.attach(propagate.extract(headers))
    try:
        tracer = _tracer()
        if tracer is None:
            yield
            return
        with tracer.start_as_current_span(
            f"{call.actor_name}.{call.method}",
            kind=trace.SpanKind.SERVER,
            attributes={"monarch.rank": call.rank},
        ):
            yield
    finally:
        context.detach(token)
