"""Keep an instance on each worker, and call its methods.

Threading: as tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from monarch.tensor_engine._controller.calls import Call
from monarch.tensor_engine._controller.future import Future
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._remote.functions import name_of, portable, resolve_function
from monarch.tensor_engine._remote.learning import Memory
from monarch.tensor_engine._remote.opaque import OpaqueRef, new_ref
from monarch.tensor_engine._remote.remote import Propagation, check_propagation, run_on


def _construct(constructor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> OpaqueRef:
    return OpaqueRef(constructor(*args, **kwargs))


def _invoke(name: str, box: OpaqueRef, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(box.value, name)(*args, **kwargs)


def _same(box: OpaqueRef) -> OpaqueRef:
    return box


class OpaqueObject(OpaqueRef):
    """Builds `constructor(*args, **kwargs)` on each worker, or adopts an `OpaqueRef`.

    A remote function that is given this receives an `OpaqueRef`.
    """

    def __init__(
        self, constructor: str | Callable[..., Any] | OpaqueRef, /, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__()
        made: Reference
        if isinstance(constructor, OpaqueRef):
            if args or kwargs or constructor.ref is None:
                raise TypeError(
                    "Adopt an OpaqueRef that a remote call returned, with no arguments."
                )
            made = run_on(constructor.mesh, "OpaqueObject", _same, (constructor,), new_ref)
        else:
            function = portable(resolve_function(constructor))
            build = functools.partial(_construct, function)
            made = run_on(None, name_of(function), build, args, new_ref, kwargs, allow_local=True)
        self.ref, self.mesh, made.ref = made.ref, made.mesh, None
        self._memories: dict[str, Memory] = {}

    def call_method(self, name: str, propagation: Propagation, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of each worker's instance. A propagator gets `(self, *args, **kwargs)`."""
        check_propagation(propagation)
        title, method = f"{type(self).__name__}.{name}", functools.partial(_invoke, name)
        if propagation in (None, "cached"):
            memory = self._memories.setdefault(name, Memory())
            return memory.call(title, method, (self, *args), kwargs)
        return run_on(None, title, method, (self, *args), propagation, kwargs)

    def call_method_on_shard_and_fetch(
        self, name: str, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Call a method of one worker's instance, and bring back its result."""
        call = Call(f"{type(self).__name__}.{name}", (self, *args), kwargs, allow_local=True)
        return call.fetch(functools.partial(_invoke, name), shard)


def opaque_method(propagator: Callable[..., Any]) -> Callable[..., Any]:
    """In an `OpaqueObject`: call the workers' method of this name, with this body as propagator."""

    @functools.wraps(propagator)
    def method(self: OpaqueObject, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_method(propagator.__name__, propagator, *args, **kwargs)

    return method
