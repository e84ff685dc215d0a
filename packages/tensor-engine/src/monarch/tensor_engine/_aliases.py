"""List Monarch's other import paths for the tensor engine, and where each name lives here.

Threading: plain data.
"""


def _rows(names: str, module: str = "monarch.tensor_engine") -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


ALIASES = {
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
