"""Monarch's other import paths for the names that core supplies. Data only."""


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


def _actor(names: str) -> dict[str, str]:
    return _from("monarch.actor", names)


_CONTEXT = "monarch._core.actors.context"
_SHAPE = _from("monarch._core.shape", "Extent Point Shape Slice")
_MESH_SHAPE = {
    **_SHAPE,
    "NDSlice": "monarch._core.shape:Slice",
    "MeshTrait": "monarch._core.mesh_trait:MeshTrait",
}
_ACTOR_MESH = {
    "*": "monarch.actor",
    "ActorMeshRef": "monarch.actor:ActorMesh",
    "MonarchContext": "monarch.actor:Context",
    **_from(_CONTEXT, "Instance"),
    **_MESH_SHAPE,
}
_PROC_MESH = _actor(
    "ProcMesh HostMesh proc_mesh local_proc_mesh sim_proc_mesh get_or_spawn_controller"
)
_FUTURE = {"Future": "monarch.actor:Future", "ActorFuture": "monarch.actor:Future"}
_HOST_MESH = _actor("HostMesh this_host this_proc default_bootstrap_cmd")
_BINDINGS = "monarch._rust_bindings.monarch_hyperactor"

ALIASES: dict[str, dict[str, str]] = {
    "monarch.actor.config": {"*": "monarch.config"},
    "monarch.actor_mesh": _ACTOR_MESH,
    "monarch.proc_mesh": _PROC_MESH,
    "monarch.future": _FUTURE,
    "monarch.utils": {
        "setup_env_for_distributed": "monarch.spmd:setup_torch_elastic_env_async",
    },
    "monarch._src.actor.actor_mesh": _ACTOR_MESH,
    "monarch._src.actor.bootstrap": _actor(
        "attach_to_workers enable_transport run_worker_loop_forever "
        "run_worker_loop_until_shutdown start_worker_loop_forever"
    ),
    "monarch._src.actor.config": {"*": "monarch.config"},
    "monarch._src.actor.endpoint": _actor("Endpoint endpoint as_endpoint concurrent_endpoint"),
    "monarch._src.actor.future": _FUTURE,
    "monarch._src.actor.host_mesh": _HOST_MESH,
    "monarch._src.actor.proc_mesh": _PROC_MESH,
    "monarch._src.actor.shape": _MESH_SHAPE,
    "monarch._src.actor.supervision": _actor("MeshFailure SupervisionError unhandled_fault_hook"),
    "monarch._src.actor.telemetry": _actor("get_meter span traced"),
    "monarch._src.actor.v1.host_mesh": _HOST_MESH,
    "monarch._src.actor.v1.proc_mesh": _PROC_MESH,
    "monarch._src.rdma.rdma": {"*": "monarch.rdma"},
    "monarch._src.tensor_engine.rdma": {"*": "monarch.rdma"},
    "monarch._src.spmd": {"*": "monarch.spmd"},
    "monarch._src.spmd.actor": _from("monarch.spmd", "SPMDActor"),
    f"{_BINDINGS}.channel": _actor("ChannelAddr ChannelTransport"),
    f"{_BINDINGS}.config": {"*": "monarch.config"},
    f"{_BINDINGS}.proc": _from(_CONTEXT, "ActorId ProcId Uid")
    | {"ActorAddr": f"{_CONTEXT}:ActorId"},
    f"{_BINDINGS}.context": _from(_CONTEXT, "Instance"),
    f"{_BINDINGS}.host_mesh": _from("monarch.actor.extension", "BootstrapCommand"),
    f"{_BINDINGS}.mailbox": {
        "UndeliverableMessageEnvelope": "monarch._core.supervision.failure:UndeliverableMessage"
    },
    f"{_BINDINGS}.proc_mesh": _actor("ProcEvent"),
    f"{_BINDINGS}.shape": _SHAPE,
    f"{_BINDINGS}.supervision": _actor("MeshFailure SupervisionError"),
    f"{_BINDINGS}.value_mesh": _actor("ValueMesh"),
}
