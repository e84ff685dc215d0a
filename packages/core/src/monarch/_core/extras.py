"""Say which extra of `monarch-mesh` supplies a name that is not installed.

These are words for error messages only; nothing here is imported. For any thread.
"""

_SUPPLIES = {
    "allocators": """
        monarch.allocator monarch.job monarch.bootstrap_main monarch.code_sync
        monarch.LocalAllocator
        monarch.ProcessAllocator HostMesh.sync_workspace ProcMesh.sync_workspace
    """,
    "tensor-engine": """
        monarch.tensor_engine monarch.builtins monarch.common monarch.fetch
        monarch.gradient_generator monarch.rust_local_mesh monarch.memory monarch.random
        monarch.mesh_controller monarch.remote monarch.inspect monarch.fetch_shard monarch.show
        monarch.call_on_shard_and_fetch monarch.distribute monarch.compile monarch.coalescing
        monarch.Tensor monarch.Stream monarch.Future monarch.DeviceMesh monarch.no_mesh
        monarch.get_active_mesh monarch.get_active_stream monarch.reduce monarch.reduce_
        monarch.to_mesh monarch.slice_mesh monarch.grad_function monarch.grad_generator
        monarch.OpaqueRef monarch.RemoteException monarch.local_mesh monarch.python_local_mesh
        monarch.create_pipe monarch.Pipe monarch.remote_generator monarch.function_resolvers
        ProcMesh.activate ProcMesh.rank_tensor ProcMesh.rank_tensors Endpoint.rref
    """,
    "simulator": "monarch.simulator monarch.Simulator",
    "debugger": "monarch.debugger actor.debug_controller actor.debug_client",
    "timer": "monarch.timer",
    "tensorboard": "monarch.tensorboard",
    "tools": "monarch.tools",
}


def advice(dotted_name: str) -> str | None:
    """How to get `dotted_name`, or None if no extra supplies it."""
    for extra, names in _SUPPLIES.items():
        if dotted_name in names.split():
            return (
                f"{dotted_name} needs the {extra!r} extra of monarch-mesh. Install it from a "
                f"checkout with: pip install '.[{extra}]'"
            )
    return None
