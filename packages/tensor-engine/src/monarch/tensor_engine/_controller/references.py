"""Name an object on the workers that is not a tensor.

Threading: a finaliser may run on any thread, so it takes no lock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh


class Reference:
    """Unbound until a call binds a copy of it. Any stream, and any part of its mesh, may use it."""

    ref: int | None = None
    mesh: DeviceMesh
    dropped = False

    def _unbound(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), ref=None, mesh=None, dropped=False)
        return copy

    def _bound(self, ref: int, mesh: DeviceMesh) -> Self:
        copy = self._unbound()
        copy.ref, copy.mesh = ref, mesh
        return copy

    def drop(self) -> None:
        """Free the workers' objects now."""
        if self.ref is not None and not self.dropped:
            self.dropped = True
            self.mesh._engine.queue.append(self.ref)

    __del__ = drop

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.ref is not None:
            raise TypeError(
                f"A {type(self).__name__} names an object on the workers, and cannot be copied "
                "or pickled. Pass it to a remote function as an argument, or inside a list, "
                "tuple or dict."
            )
        return super().__reduce_ex__(protocol)
