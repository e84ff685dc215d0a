"""Ask a scheduler about a server, or end it.

Threading: any thread; each call blocks on the scheduler.
"""

from dataclasses import replace
from typing import NoReturn

from monarch.tools._servers import records, slurm
from monarch.tools._servers.slurm import Replica
from monarch.tools._servers.specs import MeshSpec, ServerSpec, mesh_spec_from_metadata
from monarch.tools._servers.torchx import app_state, split_handle, torchx_runner

# A group is in the first of these states that any of its members is in.
_PRECEDENCE = (
    *("FAILED", "CANCELLED", "UNKNOWN", "UNSUBMITTED"),
    *("SUBMITTED", "PENDING", "RUNNING", "SUCCEEDED"),
)


def info(server_handle: str) -> ServerSpec | None:
    """Return the server's state and hosts, or `None` if its scheduler does not know it.

    The handle's id may also be the name that the server was created with.
    """
    handle, record = _resolve(server_handle)
    scheduler, namespace, app_id = split_handle(handle)
    if slurm.handles(scheduler, app_id):
        if not (replicas := slurm.replicas(app_id)):
            return None
        state = app_state(_combined(replicas))
        roles = [replica.role for replica in replicas]
        meshes = [MeshSpec(role, roles.count(role)) for role in dict.fromkeys(roles)]
    else:
        runner = torchx_runner()
        status = runner.status(handle)
        if status is None or (app := runner.describe(handle)) is None:
            return None
        state = status.state
        meshes = [m for role in app.roles if (m := mesh_spec_from_metadata(app, role.name))]
        replicas = [
            Replica(role.role, replica.id, replica.state.name, replica.hostname, "")
            for role in status.roles
            for replica in role.replicas
        ]
        if scheduler == "local_cwd":  # It reports no replicas.
            replicas = [
                Replica(mesh.name, rank, state.name, "127.0.0.1", "")
                for mesh in meshes
                for rank in range(mesh.num_hosts)
            ]
    recorded = {mesh.name: mesh for mesh in record.meshes} if record else {}
    for index, mesh in enumerate(meshes):
        own = sorted(replica for replica in replicas if replica.role == mesh.name)
        meshes[index] = replace(
            recorded.get(mesh.name, mesh),
            hostnames=[replica.host for replica in own if replica.host],
            state=app_state(_combined(own)) if own else state,
        )
    return ServerSpec(app_id, state, meshes, scheduler, namespace)


def queue_reason(server: ServerSpec) -> str:
    """Return the scheduler's explanation of a wait, or at least the state."""
    replicas = slurm.replicas(server.name) if slurm.handles(server.scheduler, server.name) else []
    reasons = sorted({replica.reason for replica in replicas} - {"None"})
    return f"{server.state.name} ({', '.join(reasons)})" if reasons else str(server.state.name)


def kill(server_handle: str) -> None:
    """Ask the scheduler to end the server, without waiting for it."""
    handle, _ = _resolve(server_handle)
    scheduler, _, app_id = split_handle(handle)
    if not slurm.handles(scheduler, app_id):
        torchx_runner().cancel(handle)
    elif slurm.replicas(app_id):  # A job that TorchX did not start is not ours to end.
        slurm.cancel(app_id)


def bounce(server_handle: str) -> NoReturn:
    raise NotImplementedError("`bounce` is not implemented. Use `kill`, then `create`.")


def stop(server_handle: str) -> NoReturn:
    raise NotImplementedError("`stop` is not implemented. Use `kill`.")


def _resolve(handle: str) -> tuple[str, records.Record | None]:
    split_handle(handle)
    record = records.find(handle.strip())
    return record.handle if record else handle.strip(), record


def _combined(replicas: list[Replica]) -> str:
    return min((replica.state for replica in replicas), key=_PRECEDENCE.index)
