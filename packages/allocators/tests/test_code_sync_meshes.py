"""`sync_workspace` on real hosts and procs."""

import importlib
import os
import sys

import pytest

from monarch.actor import Actor, ActorError, endpoint, this_host
from monarch.code_sync import RemoteWorkspace, RsyncMeshClient, Workspace
from monarch.job import ProcessJob


class User(Actor):
    def __init__(self, path):
        sys.path.insert(0, path)
        sys.dont_write_bytecode = False

    @endpoint
    def value(self):
        return importlib.import_module("synced_module").VALUE


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/synced_module.py").write_text("VALUE = 1")
    return tmp_path / "project"


async def test_hosts_get_the_workspace_and_their_procs_reload(project, tmp_path):
    remote = tmp_path / "work space"
    job = ProcessJob({"hosts": 2}, env={"WORKSPACE_DIR": str(remote)})
    try:
        hosts = job.state(None).hosts
        workspace = Workspace(dirs=[project])
        assert (await hosts.sync_workspace(workspace)).sent == {"project/synced_module.py"}
        procs = hosts.spawn_procs({"gpus": 1})
        users = procs.spawn("user", User, str(remote / "project"))
        assert (await users.value.call()).values() == [1, 1]
        assert not (await hosts.sync_workspace(workspace, auto_reload=True)).reloaded

        (project / "synced_module.py").write_text("VALUE = 2")
        await hosts.sync_workspace(workspace)
        assert (await users.value.call()).values() == [1, 1]
        report = await hosts.sync_workspace(workspace, auto_reload=True)
        assert (report.sent, report.reloaded) == (set(), {"synced_module"})
        assert (await users.value.call()).values() == [2, 2]

        with pytest.raises(RuntimeError, match="slice"):
            await hosts.slice(hosts=0).sync_workspace(workspace)
        await procs.stop()
    finally:
        job.kill()


async def test_a_proc_mesh_syncs_the_current_directory(project, tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    monkeypatch.setenv("WORKSPACE_DIR", str(remote))
    async with this_host().spawn_procs({"gpus": 2}) as procs:
        users = procs.spawn("user", User, str(remote))
        monkeypatch.chdir(project)
        await procs.sync_workspace()
        assert (await users.value.call()).values() == [1, 1]

        (project / "synced_module.py").write_text("VALUE = (")
        with pytest.raises(ActorError, match="SyntaxError"):
            await procs.sync_workspace(auto_reload=True)
        (project / "synced_module.py").write_text("VALUE = 3")
        await procs.sync_workspace(True)
        assert (await users.value.call()).values() == [3, 3]

        other = RemoteWorkspace.Constant(tmp_path / "other")
        await RsyncMeshClient.spawn_blocking(procs, None, project, other).sync_workspace()
        assert os.path.exists(tmp_path / "other/synced_module.py")


async def test_mistakes_are_named(project, monkeypatch):
    monkeypatch.delenv("WORKSPACE_DIR", raising=False)
    with pytest.raises(ActorError, match=r"\$WORKSPACE_DIR is not set"):
        await this_host().sync_workspace(project)
    with pytest.raises(NotADirectoryError, match="missing"):
        await this_host().sync_workspace(project / "missing")
    with pytest.raises(NotImplementedError, match="Conda"):
        await this_host().sync_workspace(project, conda=True)
