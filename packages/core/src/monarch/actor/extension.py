"""What a plugin may use besides `monarch.actor`. See the manual's page on plugins."""

from typing import TYPE_CHECKING, Any

from monarch._core import plugins as _plugins
from monarch._core.actors.delivery import IncomingCall
from monarch._core.actors.payload import OutgoingCall, outgoing_call
from monarch._core.actors.replies import ReplyStream
from monarch._core.futures.adapted import AdaptedFuture
from monarch._core.futures.future import Promise, block_on
from monarch._core.mesh_trait import MeshTrait
from monarch._core.meshes.actor_mesh import ActorMesh
from monarch._core.meshes.bootstrap import BootstrapCommand
from monarch._core.meshes.classic import local_gpu_count
from monarch._core.meshes.introspection import (
    acknowledge,
    addresses_of,
    is_slice,
    is_spawning,
    local_actors,
    name_of,
    procs_of,
    root_of,
    shape_of,
    spawn_service,
    view_of,
)
from monarch._core.meshes.starting import local_procs
from monarch._core.runtime.hooks import (
    annotators,
    at_exit,
    before_send,
    endpoint_failed,
    interceptors,
    proc_lost,
)
from monarch._core.settings import get as setting
from monarch._core.shape import Shape, Slice

if TYPE_CHECKING:
    from monarch._core.host.child import bootstrap_proc
    from monarch._core.host.controllers import Controller, ProcInfo, live_controllers
    from monarch._core.meshes.host_mesh import host_named
    from monarch._core.meshes.live import live_proc_meshes, live_procs

__all__ = [
    "ActorMesh",
    "AdaptedFuture",
    "BootstrapCommand",
    "Controller",
    "IncomingCall",
    "MeshTrait",
    "OutgoingCall",
    "ProcInfo",
    "Promise",
    "ReplyStream",
    "Shape",
    "Slice",
    "acknowledge",
    "addresses_of",
    "annotators",
    "at_exit",
    "before_send",
    "block_on",
    "bootstrap_proc",
    "endpoint_failed",
    "host_named",
    "interceptors",
    "is_slice",
    "is_spawning",
    "live_controllers",
    "live_proc_meshes",
    "live_procs",
    "local_actors",
    "local_gpu_count",
    "local_procs",
    "name_of",
    "outgoing_call",
    "proc_lost",
    "procs_of",
    "root_of",
    "setting",
    "shape_of",
    "spawn_service",
    "view_of",
]

# Loaded on first use, so that a proc does not pay for them.
_LAZY = {
    "Controller": "monarch._core.host.controllers",
    "ProcInfo": "monarch._core.host.controllers",
    "live_controllers": "monarch._core.host.controllers",
    "live_procs": "monarch._core.meshes.live",
    "live_proc_meshes": "monarch._core.meshes.live",
    "host_named": "monarch._core.meshes.host_mesh",
    "bootstrap_proc": "monarch._core.host.child",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _plugins.resolve(f"{_LAZY[name]}:{name}")
