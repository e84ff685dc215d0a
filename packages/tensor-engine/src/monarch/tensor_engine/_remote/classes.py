"""Keep an instance on each worker whose methods are called for their effects.

Threading: as tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from monarch.tensor_engine._remote.objects import OpaqueObject


class WorkerRemoteClass:
    """The base of a class that a `ControllerRemoteClass` builds on the workers."""


class ControllerRemoteClass:
    """Builds `cls_path(*args, **kwargs)` on the active mesh, and frees it when collected."""

    def __init__(self, cls_path: str | type, /, *args: Any, **kwargs: Any) -> None:
        self._remote_instance = OpaqueObject(cls_path, *args, **kwargs)

    @staticmethod
    def remote_method(method: Callable[..., Any]) -> Callable[..., None]:
        """Send calls to the workers' method of the same name. The local body does not run."""

        @functools.wraps(method)
        def forward(self: ControllerRemoteClass, /, *args: Any, **kwargs: Any) -> None:
            self._remote_instance.call_method(method.__name__, "inspect", *args, **kwargs)

        return forward
