"""Actors, and the meshes of hosts and processes that they run on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from monarch._core import plugins as _plugins
from monarch._core.actors.asking import get_or_spawn_controller
from monarch._core.actors.context import (
    Context,
    ProcId,
    Uid,
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from monarch._core.actors.definition import Actor, concurrent_endpoint, endpoint
from monarch._core.actors.endpoint import Accumulator, Endpoint, port, ranked_port, send
from monarch._core.actors.errors import ActorError, SupervisionError
from monarch._core.actors.ports import Channel, Port, PortReceiver
from monarch._core.futures.future import Future
from monarch._core.futures.lazy import returns_future
from monarch._core.futures.waiting import as_completed, wait
from monarch._core.meshes.actor_mesh import ActorMesh, as_endpoint
from monarch._core.meshes.bootstrap import default_bootstrap_cmd
from monarch._core.meshes.classic import local_proc_mesh, proc_mesh, sim_proc_mesh
from monarch._core.meshes.host_mesh import HostMesh, this_host
from monarch._core.meshes.proc_mesh import ProcMesh, this_proc
from monarch._core.runtime.client import shutdown_context
from monarch._core.shape import Extent, Point
from monarch._core.supervision.deadlock import DeadlockError
from monarch._core.supervision.failure import MeshFailure
from monarch._core.supervision.faults import unhandled_fault_hook
from monarch._core.supervision.monitor import ProcEvent
from monarch._core.value_mesh import ValueMesh

if TYPE_CHECKING:
    from monarch._core.host.channels import ChannelAddr, ChannelTransport, enable_transport
    from monarch._core.host.worker import (
        run_worker_loop_forever,
        run_worker_loop_until_shutdown,
        start_worker_loop_forever,
    )
    from monarch._core.meshes.attaching import attach_to_workers
    from monarch._core.tracing.otel import get_meter, span, traced

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "Channel",
    "ChannelAddr",
    "ChannelTransport",
    "Context",
    "DeadlockError",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcEvent",
    "ProcId",
    "ProcMesh",
    "SupervisionError",
    "Uid",
    "ValueMesh",
    "as_completed",
    "as_endpoint",
    "attach_to_workers",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "local_proc_mesh",
    "port",
    "proc_mesh",
    "ranked_port",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "sim_proc_mesh",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
    "wait",
]

# Loaded on first use, so that a proc does not pay for them.
_LAZY = {
    "ChannelAddr": "monarch._core.host.channels",
    "ChannelTransport": "monarch._core.host.channels",
    "enable_transport": "monarch._core.host.channels",
    "attach_to_workers": "monarch._core.meshes.attaching",
    "run_worker_loop_forever": "monarch._core.host.worker",
    "run_worker_loop_until_shutdown": "monarch._core.host.worker",
    "start_worker_loop_forever": "monarch._core.host.worker",
    "get_meter": "monarch._core.tracing.otel",
    "span": "monarch._core.tracing.otel",
    "traced": "monarch._core.tracing.otel",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return _plugins.resolve(f"{_LAZY[name]}:{name}")
    if name in ("config", "extension"):
        return import_module("monarch.config" if name == "config" else f"{__name__}.{name}")
    if name.startswith("_"):
        raise AttributeError(f"module 'monarch.actor' has no attribute {name!r}")
    return _plugins.member("actor", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
