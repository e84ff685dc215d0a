"""Submit a server, and wait for it to start or to end.

Threading: `create` blocks. The coroutines ask the scheduler from a worker thread.
"""

import asyncio
import copy
import getpass
import importlib
import os
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta
from types import ModuleType
from typing import Any

from monarch.code_sync import Workspace
from monarch.tools._servers import records
from monarch.tools._servers.component import DAEMON, proc_mesh
from monarch.tools._servers.config import Config
from monarch.tools._servers.specs import ServerSpec, mesh_spec_from_metadata
from monarch.tools._servers.status import queue_reason
from monarch.tools._servers.torchx import load, scheduler_factories, torchx_runner
from monarch.transport import default_secret

_WAITING = ("UNSUBMITTED", "SUBMITTED", "PENDING")
_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")
_INTERVAL = timedelta(seconds=5)


def _commands() -> ModuleType:
    """Return the public module, through which calls go so that programs can patch them."""
    return importlib.import_module("monarch.tools.commands")


def create(
    config: Config,
    name: str | Callable[..., Any] | None = None,
    *,
    component_fn: Callable[..., Any] | None = None,
) -> Any:
    """Submit `config.appdef` and return its handle; with `config.dryrun`, return the request.

    Given a component, or a `config` without an app, return a function that takes the component's
    arguments and submits what it describes.
    """
    if callable(name):
        name, component_fn = None, name
    if component_fn is None and (name is not None or config.appdef.roles):
        return _submit(config, name or f"monarch-{getpass.getuser()}")

    def launch(*args: Any, **kwargs: Any) -> Any:
        app = (component_fn or proc_mesh)(*args, **kwargs)
        return _submit(replace(config, appdef=app), name or getattr(app, "name", "monarch"))

    return launch


def _submit(config: Config, name: str) -> Any:
    if config.scheduler not in (known := scheduler_factories()):
        raise ValueError(f"Unknown scheduler {config.scheduler!r}. Choose from {sorted(known)}.")
    if not config.appdef.roles:
        raise ValueError("config.appdef has no meshes. Set it to hyperactor.proc_mesh(...).")
    app = load("specs").AppDef(
        name, copy.deepcopy(config.appdef.roles), dict(config.appdef.metadata)
    )
    meshes = [mesh for role in app.roles if (mesh := mesh_spec_from_metadata(app, role.name))]
    if config.scheduler == "local_cwd":
        ports = [mesh.port for mesh in meshes for _ in range(mesh.num_hosts)]
        if len(set(ports)) < len(ports) and not config.dryrun:
            raise ValueError(
                "local_cwd runs every host on this machine, where they cannot share a port. "
                "Ask for one host, or use monarch.job.ProcessJob."
            )
    if config.scheduler in ("local_cwd", "slurm"):
        # These share our file system, but our environment may not have been activated.
        beside = shutil.which(DAEMON, path=os.path.dirname(sys.executable))
        for role in app.roles:
            if role.entrypoint == DAEMON and beside and not shutil.which(DAEMON):
                role.entrypoint = beside
    runner = torchx_runner()
    request = runner.dryrun(app, config.scheduler, config.scheduler_args, _workspace(config))
    if config.dryrun:
        return request
    default_secret()  # Made now, so that hosts which share our home directory find it there.
    handle = str(runner.schedule(request))
    try:
        records.save(records.Record(name, handle, meshes), config.scheduler)
    except BaseException:
        _commands().kill(handle)
        raise
    return handle


def _workspace(config: Config) -> Any:
    if not isinstance(config.workspace, Workspace):
        return config.workspace and os.fspath(config.workspace)
    projects = {str(local): remote for local, remote in config.workspace.dirs.items()}
    return load("specs").Workspace(projects) if projects else None


async def server_ready(
    server_handle: str, check_interval: timedelta = _INTERVAL
) -> ServerSpec | None:
    """Return the server once it has left the queue, running or not; `None` if it is unknown."""
    began, shown = time.monotonic(), ""
    while True:
        server: ServerSpec | None = await asyncio.to_thread(_commands().info, server_handle)
        if server is None or server.state.name in _ENDED:
            return server
        # A mesh that nobody filled in is UNSUBMITTED, and says nothing about the queue.
        meshes_wait = any(mesh.state.name in ("SUBMITTED", "PENDING") for mesh in server.meshes)
        if server.state.name not in _WAITING and not meshes_wait:
            return server
        if (reason := await asyncio.to_thread(queue_reason, server)) != shown:
            waited, shown = time.monotonic() - began, reason
            print(
                f"monarch: waiting for {server_handle} ({waited:.0f} s): {reason}", file=sys.stderr
            )
        await asyncio.sleep(check_interval.total_seconds())


async def get_or_create(
    name: str, config: Config, check_interval: timedelta = _INTERVAL, force_restart: bool = False
) -> ServerSpec:
    """Return the running server called `name`, after creating it if there is none."""
    if config.dryrun:
        raise AssertionError("dryrun is not supported for get_or_create(); use create().")
    commands = _commands()
    ready: Callable[..., Awaitable[ServerSpec | None]] = commands.server_ready
    server = await ready(f"{config.scheduler}:///{name}", check_interval)
    if server is not None and server.is_running:
        if not force_restart:
            return server
        await asyncio.to_thread(commands.kill_and_confirm, server.server_handle)
    handle = str(commands.create(config, name))
    try:
        server = await ready(handle, check_interval)
    except BaseException:
        commands.kill(handle)
        raise
    if server is None:
        raise RuntimeError(f"the new server `{handle}` went missing from its scheduler.")
    if not server.is_running:
        raise RuntimeError(
            f"the new server `{handle}` has {server.state.name}. See its scheduler's logs."
        )
    return server


def kill_and_confirm(server_handle: str, timeout_after_kill: float = 60) -> None:
    """End the server and wait until its scheduler says so."""
    _commands().kill(server_handle)
    deadline = time.monotonic() + timeout_after_kill
    while (server := _commands().info(server_handle)) and server.state.name not in _ENDED:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"{server_handle} is still {server.state.name} {timeout_after_kill:g} s after it "
                "was killed."
            )
        time.sleep(0.5)
