"""Distributed tensors: PyTorch programs that run on every process of a mesh.

Names are imported on first use, so a worker does not load the controller.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.collectives import (
        MeshSliceTensor,
        reduce,
        reduce_,
        slice_mesh,
        to_mesh,
    )
    from monarch.tensor_engine._controller.distributing import distribute
    from monarch.tensor_engine._controller.fetching import RanksDisagree, fetch_shard, inspect, show
    from monarch.tensor_engine._controller.future import Future
    from monarch.tensor_engine._controller.gradients import grad_function, grad_generator
    from monarch.tensor_engine._controller.labels import set_meta
    from monarch.tensor_engine._controller.mesh import DeviceMesh, RemoteProcessGroup, connect
    from monarch.tensor_engine._controller.procs import (
        LoggingLocation,
        SocketType,
        local_mesh,
        local_meshes,
        python_local_mesh,
        spawn_tensor_engine,
    )
    from monarch.tensor_engine._controller.recording import coalescing, compile
    from monarch.tensor_engine._controller.state import get_active_mesh, no_mesh
    from monarch.tensor_engine._controller.streams import Borrow, Stream, get_active_stream
    from monarch.tensor_engine._controller.tensor import Tensor
    from monarch.tensor_engine._errors import DeviceException, RemoteException
    from monarch.tensor_engine._remote.autograd import (
        RemoteAutogradFunction,
        remote_autograd_function,
    )
    from monarch.tensor_engine._remote.functions import function_resolvers
    from monarch.tensor_engine._remote.module import OpaqueModule
    from monarch.tensor_engine._remote.objects import OpaqueObject, opaque_method
    from monarch.tensor_engine._remote.opaque import OpaqueRef
    from monarch.tensor_engine._remote.pipes import Pipe, create_pipe, remote_generator
    from monarch.tensor_engine._remote.remote import Remote, call_on_shard_and_fetch, remote

_MODULES = {
    "._controller.collectives": "MeshSliceTensor reduce reduce_ slice_mesh to_mesh",
    "._controller.distributing": "distribute",
    "._controller.fetching": "RanksDisagree fetch_shard inspect show",
    "._controller.future": "Future",
    "._controller.gradients": "grad_function grad_generator",
    "._controller.labels": "set_meta",
    "._controller.mesh": "DeviceMesh RemoteProcessGroup connect",
    "._controller.procs": (
        "LoggingLocation SocketType local_mesh local_meshes python_local_mesh spawn_tensor_engine"
    ),
    "._controller.recording": "coalescing compile",
    "._controller.state": "get_active_mesh no_mesh",
    "._controller.streams": "Borrow Stream get_active_stream",
    "._controller.tensor": "Tensor",
    "._errors": "DeviceException RemoteException",
    "._remote.autograd": "RemoteAutogradFunction remote_autograd_function",
    "._remote.functions": "function_resolvers",
    "._remote.module": "OpaqueModule",
    "._remote.objects": "OpaqueObject opaque_method",
    "._remote.opaque": "OpaqueRef",
    "._remote.pipes": "Pipe create_pipe remote_generator",
    "._remote.remote": "Remote call_on_shard_and_fetch remote",
    "monarch.rdma": "RDMABuffer is_available",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "Borrow",
    "DeviceException",
    "DeviceMesh",
    "Future",
    "LoggingLocation",
    "MeshSliceTensor",
    "OpaqueModule",
    "OpaqueObject",
    "OpaqueRef",
    "Pipe",
    "RanksDisagree",
    "Remote",
    "RemoteAutogradFunction",
    "RemoteException",
    "RemoteProcessGroup",
    "SocketType",
    "Stream",
    "Tensor",
    "call_on_shard_and_fetch",
    "coalescing",
    "compile",
    "connect",
    "create_pipe",
    "distribute",
    "fetch_shard",
    "function_resolvers",
    "get_active_mesh",
    "get_active_stream",
    "grad_function",
    "grad_generator",
    "inspect",
    "local_mesh",
    "local_meshes",
    "no_mesh",
    "opaque_method",
    "python_local_mesh",
    "reduce",
    "reduce_",
    "remote",
    "remote_autograd_function",
    "remote_generator",
    "set_meta",
    "show",
    "slice_mesh",
    "spawn_tensor_engine",
    "to_mesh",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(_HOMES[name], __name__), name))


def __dir__() -> list[str]:
    return sorted(_HOMES)
