import json

import pytest
from job_contract import TRAIN, check_training, program, reported
from rigs.cluster import require_module
from rigs.slurm import NewSlurm, Slurm

pytestmark = pytest.mark.slow

SETUP = """
    import asyncio
    from datetime import timedelta
    from monarch.actor import ProcMesh, attach_to_workers
    from monarch.allocator import *
    from monarch.tools import commands
    from monarch.tools.components import hyperactor
    from monarch.tools.config import Config, defaults

    QUICKLY = timedelta(seconds=0.2)
    """


@pytest.fixture(scope="module", params=[Slurm, NewSlurm], ids=["slurm-22.05", "slurm-24.11"])
def rig(request):
    require_module("torchx", "TorchX")
    with request.param() as rig:
        yield rig


@pytest.fixture
def run(rig, tmp_path):
    return lambda text: rig.script(program(SETUP, text), tmp_path)


def test_a_server_is_found_again_by_name_and_trains_on_two_hosts(rig, run):
    get = """
        app = hyperactor.proc_mesh(meshes=["trainers:2:cpu.micro"], port=26611)
        server = asyncio.run(commands.get_or_create("mine", Config("slurm", appdef=app), QUICKLY))
        """
    first = reported(run(get + "report(**server.to_json())").stdout)
    assert first["meshes"] == {
        "trainers": {"host_type": "cpu.micro", "hosts": 2, "gpus": 0, "hostnames": ["h1", "h2"]}
    }
    done = run(
        f"""{get}
        assert server.server_handle == {first["server_handle"]!r}
        assert commands.info("slurm:///999") is None and commands.info("slurm:///other") is None

        allocator = RemoteAllocator("world", TorchXRemoteAllocInitializer(server.server_handle))
        alloc = allocator.allocate(AllocSpec(AllocConstraints(), hosts=2, gpus=1)).get()
        procs = ProcMesh.from_alloc(alloc).get()
        assert procs.spawn("probe", Probe).where.call().get().values() == ["h1", "h2"]
        procs.stop().get()

        {TRAIN}
        hosts = attach_to_workers(workers=server.get_mesh_spec("trainers").server_addrs())
        result = train(hosts, procs_per_host=1, steps=10, progress=False)
        commands.kill_and_confirm(server.server_handle)
        report(losses=result.losses)
        """
    )
    check_training(done)
    rig.wait_until_released()


def test_the_command_creates_shows_and_kills_a_server(rig, tmp_path):
    def monarch(*words):
        return rig.run("monarch", *words, cwd=tmp_path).stdout.strip()

    options = "-cfg", "partition=main, time=30", "-arg", "meshes=a:1:cpu.micro, b:1:cpu.micro"
    handle = monarch("create", "-s", "slurm", *options, "-arg", "port=26612")
    rig.wait(lambda: json.loads(monarch("info", handle))["state"] == "RUNNING", "the server")
    meshes = json.loads(monarch("info", handle))["meshes"]
    assert {name: mesh["host_type"] for name, mesh in meshes.items()} == dict.fromkeys(
        "ab", "cpu.micro"
    )
    assert json.loads(monarch("kill", "--json", handle)) == {"killed": handle}
    rig.wait_until_released()


def test_a_queued_server_shows_its_reason_and_is_cancelled_with_the_wait(rig, run):
    done = run(
        """
        import io

        class Watcher(io.StringIO):
            def write(self, text):
                if "PENDING (" in text:
                    print(text)
                    waiting.cancel()

        async def main():
            global waiting
            app = hyperactor.proc_mesh(meshes=["a:1:cpu.micro"])
            config = Config("slurm", {"partition": "closed"}, appdef=app)
            waiting = asyncio.create_task(commands.get_or_create("queued", config, QUICKLY))
            await asyncio.wait([waiting])

        sys.stderr = Watcher()
        asyncio.run(main())
        """
    )
    assert "PENDING (" in done.stdout
    rig.wait_until_released()


def test_local_cwd_in_the_first_generation_of_the_api(rig, run):
    run(
        """
        import pytest

        dry = Config("slurm", dryrun=True)
        assert "--port=26600" in str(commands.create(dry)(meshes=["a:2:cpu.micro"]))
        launch = commands.create(defaults.config("local_cwd"), defaults.component_fn("local_cwd"))
        with pytest.raises(ValueError, match="cannot share a port"):
            launch(meshes=["a:2:cpu.micro"])
        with pytest.raises(ValueError, match="Unknown host type"):
            launch(meshes=["a:1:cpu.enormous"])
        with pytest.raises(ValueError, match="command lines and logs"):
            launch(env={"MONARCH_SECRET": "x"})
        handle = launch(meshes=["a:1:cpu.micro"])

        async def main():
            allocator = RemoteAllocator("world", TorchXRemoteAllocInitializer(handle))
            alloc = await allocator.allocate(AllocSpec(AllocConstraints(), hosts=1, gpus=2))
            async with await ProcMesh.from_alloc(alloc) as procs:
                assert (await procs.spawn("probe", Probe).where.call()).values() == ["h0", "h0"]

        asyncio.run(main())
        commands.kill_and_confirm(handle)
        assert commands.info(handle).state.name == "CANCELLED"
        """
    )
    rig.wait_until_released()
