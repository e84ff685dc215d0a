"""Build the TorchX app of a server: a role for each mesh, a daemon on each host.

Threading: no shared state.
"""

from typing import Any

from monarch.tools._servers.specs import mesh_spec_from_str, tag_as_metadata
from monarch.tools._servers.torchx import load

DAEMON = "process_allocator"


def proc_mesh(
    image: str = "monarch-mesh:latest",
    meshes: list[str] | None = None,
    env: dict[str, str] | None = None,
    port: int = 26600,
    program: str = "monarch_bootstrap",
    name: str = "monarch",
) -> Any:
    """Describe a server of hosts.

    Args:
        image: the container image, for schedulers that use one
        meshes: each as name:hosts:type, where type is a TorchX named resource
        env: variables for the daemons and their procs
        port: where each daemon listens
        program: what the daemon runs for each proc
        name: the app's name, unless `create` gives another
    """
    if env and "MONARCH_SECRET" in env:
        raise ValueError(
            "TorchX puts a role's env into command lines and logs, so MONARCH_SECRET must not go "
            "there. Set it in your own environment, or pass MONARCH_SECRET_FILE."
        )
    specs = load("specs")
    app = specs.AppDef(name)
    if isinstance(meshes, str):
        meshes = meshes.replace(",", " ").split()
    for text in ["mesh_0:1:gpu.small"] if meshes is None else meshes:
        mesh = mesh_spec_from_str(text)
        if any(role.name == mesh.name for role in app.roles):
            raise ValueError(f"Two meshes are named {mesh.name!r}.")
        try:
            resource = specs.resource(h=mesh.host_type)
        except KeyError as error:
            raise ValueError(f"Unknown host type in {text!r}. {error.args[0]}") from None
        role = specs.Role(
            name=mesh.name,
            image=image,
            entrypoint=DAEMON,
            args=[f"--port={port}", f"--program={program}"],
            num_replicas=mesh.num_hosts,
            resource=resource,
            env=dict(env or {}),
            port_map={"mesh": port},
        )
        app.roles.append(role)
        tag_as_metadata(mesh, app)
    return app
