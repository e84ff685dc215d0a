"""List Monarch's other import paths for the tensor engine, and where each name lives here.

Threading: plain data.
"""


def _rows(names: str, module: str = "monarch.tensor_engine") -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


_REMOTE = "monarch.tensor_engine._remote"
_WORKER = "monarch.tensor_engine._worker"

ALIASES = {
    "monarch.cached_remote_function": _rows("RemoteAutogradFunction remote_autograd_function"),
    "monarch.common.opaque_ref": _rows("OpaqueRef"),
    "monarch.common.pipe": _rows("FakePipe Pipe create_pipe remote_generator", f"{_REMOTE}.pipes"),
    "monarch.common.process_group": _rows(
        "SingleControllerProcessGroupWrapper", f"{_WORKER}.groups"
    ),
    "monarch.common.remote": _rows("Remote call_on_shard_and_fetch remote"),
    "monarch.opaque_module": _rows("OpaqueModule"),
    "monarch.opaque_object": _rows("OpaqueObject opaque_method"),
    "monarch.remote_class": _rows("ControllerRemoteClass WorkerRemoteClass", f"{_REMOTE}.classes"),
    "monarch.tensor_worker_main": _rows("initialize_logging", f"{_WORKER}.logs"),
    "monarch.worker._testing_function": _rows(
        "all_gather all_gather_into_tensor all_reduce all_to_all all_to_all_single barrier "
        "broadcast gather irecv isend reduce reduce_scatter reduce_scatter_tensor scatter",
        f"{_REMOTE}.collectives",
    ),
    "monarch.common._coalescing": _rows("coalescing compile"),
    "monarch.common.borrows": _rows("Borrow"),
    "monarch.common.device_mesh": _rows(
        "DeviceMesh RemoteProcessGroup get_active_mesh no_mesh slice_mesh to_mesh"
    ),
    "monarch.common.future": _rows("Future"),
    "monarch.common.invocation": _rows("DeviceException RemoteException"),
    "monarch.common.stream": _rows("Stream get_active_stream"),
    "monarch.common.tensor": _rows("MeshSliceTensor Tensor reduce reduce_"),
    "monarch.fetch": _rows("fetch_shard inspect show"),
    "monarch.gradient_generator": _rows("grad_function grad_generator"),
    "monarch.mesh_controller": _rows("RemoteException spawn_tensor_engine"),
    "monarch.python_local_mesh": _rows("python_local_mesh"),
    "monarch.rust_local_mesh": _rows("LoggingLocation SocketType local_mesh local_meshes"),
}
