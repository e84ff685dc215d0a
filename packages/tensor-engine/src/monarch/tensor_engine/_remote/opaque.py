"""Box a Python object on each worker, so that the controller can pass it like a tensor.

Threading: as tensors. Workers let any stream use the object, and do not lock it.
"""

from __future__ import annotations

from typing import Any

from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._remote.pretend import pretending


class OpaqueRef(Reference):
    """A box for any value on each worker. Make it in a remote function, and return it."""

    def __init__(self, value: Any = None) -> None:
        super().__init__()
        self._value = value

    def _require_worker(self) -> None:
        if self.ref is not None and not pretending():
            raise RuntimeError(
                "Client is attempting to access the value of an OpaqueRef, which exists only on "
                "the workers. Pass the OpaqueRef to a remote function and use .value there."
            )

    @property
    def value(self) -> Any:
        self._require_worker()
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._require_worker()
        self._value = value


def new_ref(*args: Any, **kwargs: Any) -> OpaqueRef:
    """Propagate a function that returns one `OpaqueRef`."""
    return OpaqueRef()
