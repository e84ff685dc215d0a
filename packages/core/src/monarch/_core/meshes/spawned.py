"""What host, proc and actor meshes share: they are usable at once, and can be waited for."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from monarch._core import plugins
from monarch._core.futures.future import Future, block_on
from monarch._core.mesh_trait import MeshTrait


class SpawnedMesh(MeshTrait):
    """`await mesh` and `mesh.get()` wait for its creation, as when spawning returned a future."""

    _plugin_owner: ClassVar[str]

    @property
    def initialized(self) -> Future[Any]:
        """A future that is done once the mesh exists."""
        return self._initialized()

    def get(self, timeout: float | None = None) -> Self:
        """Wait for the mesh to exist, and return it."""
        return self._wait_until_spawned(timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._initialized().__await__()
        return self

    def _initialized(self) -> Future[Any]:
        raise NotImplementedError

    def _wait_until_spawned(self, timeout: float | None = None) -> Self:
        block_on(self._initialized(), timeout)
        return self

    def _plugin_member(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{self._plugin_owner!r} object has no attribute {name!r}")
        return plugins.member(self._plugin_owner, name).__get__(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    else:
        __getattr__ = _plugin_member
