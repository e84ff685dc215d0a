"""What needs no TorchX. The rest runs against real schedulers under `nox -s clusters`."""

import hashlib
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from monarch.allocator import ALLOC_LABEL_PROC_MESH_NAME, TorchXRemoteAllocInitializer
from monarch.tools import commands
from monarch.tools.config import Config
from monarch.tools.mesh_spec import (
    MeshSpec,
    ServerSpec,
    mesh_spec_from_metadata,
    mesh_spec_from_str,
    tag_as_metadata,
)

State = type(MeshSpec("any", 1).state)
AT_ONCE = timedelta(0)


def server(state, *meshes):
    meshes = [MeshSpec(name, 1, hostnames=["127.0.0.1"], state=state) for name in meshes]
    return ServerSpec("job", state, meshes, "test")


def test_a_mesh_survives_the_trip_through_metadata():
    mesh = MeshSpec("trainer", 2, "gpu.large", gpus=4, transport="tls", port=7)
    role = SimpleNamespace(name="trainer", num_replicas=2, port_map={"mesh": 7})
    app = SimpleNamespace(roles=[role], metadata={})
    tag_as_metadata(mesh, app)
    assert app.metadata["monarch/meshes/trainer/gpus"] == "4"
    assert mesh_spec_from_metadata(app, "trainer") == mesh
    assert mesh_spec_from_metadata(app, "other") is None


def test_reading_a_mesh():
    assert mesh_spec_from_str(" a : 2 : mine ") == MeshSpec("a", 2, "mine")
    for text in ("a:2", "my mesh:2:cpu"):
        with pytest.raises(AssertionError, match="not of the form"):
            mesh_spec_from_str(text)
    with pytest.raises(AssertionError, match="not a number"):
        mesh_spec_from_str("a:two:cpu")


def test_addresses_and_lookups():
    mesh = MeshSpec("a", 2, hostnames=["127.0.0.1", "::1"])
    assert mesh.server_addrs(port=7) == ["tcp!127.0.0.1:7", "tcp![::1]:7"]
    with pytest.raises(ValueError, match="Unsupported transport"):
        mesh.server_addrs("smoke")
    running = server(State.RUNNING, "a")
    assert running.host0("a") == "127.0.0.1" and running.to_json()["server_handle"] == "test:///job"
    with pytest.raises(ValueError, match="not found in job"):
        running.get_mesh_spec("b")
    with pytest.raises(RuntimeError, match="PENDING"):
        server(State.PENDING, "a").host0("a")
    with pytest.raises(ValueError, match="not a server handle"):
        commands.info("7")


async def test_the_initializer_waits_and_picks_the_labelled_mesh(monkeypatch):
    answers = [server(State.PENDING), server(State.RUNNING, "a", "b")]
    monkeypatch.setattr(commands, "info", lambda handle: answers.pop(0))
    ready = await commands.server_ready("test:///job", AT_ONCE)
    assert ready.is_running

    answers += [ready, ready, server(State.FAILED), None]
    initialize = TorchXRemoteAllocInitializer("test:///job", port=7).initialize_alloc
    assert await initialize({ALLOC_LABEL_PROC_MESH_NAME: "b"}) == ["tcp!127.0.0.1:7"]
    with pytest.raises(RuntimeError, match="2 proc meshes in test:///job, please specify"):
        await initialize({})
    for _ in range(2):
        with pytest.raises(ValueError, match="does not exist or is in a terminal state"):
            await initialize({})


async def test_a_new_server_that_fails_is_an_error(monkeypatch):
    answers = [None, server(State.FAILED)]
    monkeypatch.setattr(commands, "info", lambda handle: answers.pop(0))
    monkeypatch.setattr(commands, "create", lambda config, name: "test:///job")
    with pytest.raises(RuntimeError, match="the new server `test:///job` has FAILED"):
        await commands.get_or_create("mine", Config("test"), AT_ONCE)


def test_a_version_1_record_supplies_what_slurm_forgets(tmp_path, monkeypatch):
    record = tmp_path / f".monarch/servers/{hashlib.sha256(b'slurm:///mine').hexdigest()}.json"
    record.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("data") / "server-v1.json", record)
    squeue = tmp_path / "squeue"
    squeue.write_text("#!/bin/sh\necho '7+1|RUNNING|n2|None|a-1'; echo '7+0|RUNNING|n1|None|a-0'\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    mesh = MeshSpec("a", 2, "gpu.small", 1, "tcp", 7000, ["n1", "n2"], State.RUNNING)
    assert commands.info("slurm:///mine") == ServerSpec("7", State.RUNNING, [mesh], "slurm")
