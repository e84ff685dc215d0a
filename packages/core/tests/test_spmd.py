import os
import socket

import pytest

from monarch.actor import Actor, ActorError, endpoint, this_host
from monarch.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async


class Probe(Actor):
    @endpoint
    def read(self, *names):
        return tuple(os.environ[name] for name in names)

    @endpoint
    def listen_as_master(self):
        with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))) as server:
            return server.getsockname()[1]


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"nodes": 2, "gpus": 2})


@pytest.fixture(scope="module")
def probes(procs):
    return procs.spawn("probe", Probe)


def test_the_last_dimension_is_the_local_one(procs, probes, patience):
    setup_torch_elastic_env(procs, "master", 1234)
    ranks = probes.read.call("RANK", "ROLE_RANK", "GROUP_RANK", "LOCAL_RANK").get(patience)
    assert ["".join(rank) for rank in ranks.values()] == ["0000", "1101", "2210", "3311"]
    shared = {
        "MASTER_ADDR": "master",
        "MASTER_PORT": "1234",
        "WORLD_SIZE": "4",
        "ROLE_WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "2",
        "ROLE_NAME": "rank",
    }
    assert set(probes.read.call(*shared).get(patience).values()) == {tuple(shared.values())}


async def test_a_slice_is_a_world_of_its_own_with_a_usable_port(procs, probes):
    await setup_torch_elastic_env_async(procs.slice(gpus=1), use_ipaddr="IPv4")
    view = probes.slice(gpus=1)
    assert (await view.read.call("RANK", "WORLD_SIZE")).values() == [("0", "2"), ("1", "2")]
    ((address, port),) = set((await view.read.call("MASTER_ADDR", "MASTER_PORT")).values())
    assert socket.inet_ntoa(socket.inet_aton(address)) == address
    assert await view.slice(nodes=0).listen_as_master.call_one() == int(port)


def test_an_address_needs_a_port(procs):
    with pytest.raises(AssertionError, match="or neither"):
        setup_torch_elastic_env(procs, master_addr="master")


@pytest.mark.parametrize("as_module", [False, True])
def test_main_runs_a_script_as_torchrun_would(as_module, tmp_path, monkeypatch, patience):
    (tmp_path / "sibling.py").write_text("WORD = 'ran'")
    (tmp_path / "job.py").write_text(
        "import os, pathlib, sys, sibling\n"
        "if __name__ == '__main__':\n"
        "    pathlib.Path(os.environ['RANK']).write_text(f'{sibling.WORD} {sys.argv[1]}')\n"
        "    sys.exit(int(sys.argv[2]))\n"
    )
    monkeypatch.chdir(tmp_path)
    ranks = this_host().spawn_procs({"gpus": 2}).spawn("spmd", SPMDActor)
    script = ["-m", "job"] if as_module else [str(tmp_path / "job.py")]

    assert ranks.main.call("master", 1, [*script, "a b", "0"]).get(patience).values() == [True] * 2
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["ran a b"] * 2
    with pytest.raises(ActorError, match="exited with 3"):
        ranks.main.call("master", 1, [*script, "a b", "3"]).get(patience)
    with pytest.raises(ActorError, match="script_args must be"):
        ranks.main.call("master", 1, "job.py").get(patience)
