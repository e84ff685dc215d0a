"""Install as a user would, into empty environments, and run outside the checkout."""

import email
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

ACTORS = """
from monarch.actor import Actor, current_rank, endpoint, this_host

class Ranked(Actor):
    @endpoint
    def rank(self):
        return current_rank().rank

procs = this_host().spawn_procs({"gpus": 2})
assert procs.spawn("ranked", Ranked).rank.call().get().values() == [0, 1]
"""
ONLY_CORE = """
import importlib.util
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("numpy")
for extra, use in {
    "tensor-engine": "procs.activate()",
    "simulator": "from monarch import Simulator",
    "allocators": "import monarch.job",
    "debugger": "import monarch.debugger",
    "timer": "from monarch.timer import ExecutionTimer",
    "tensorboard": "import monarch.tensorboard",
    "tools": "import monarch.tools",
}.items():
    try:
        exec(use)
    except (ImportError, AttributeError) as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{use} worked without its package")
"""
EXTRAS = {
    "allocators": """
from monarch.job import LocalJob
assert len(LocalJob().state(cached_path=None).hosts.spawn_procs({"gpus": 2})) == 2
""",
    "debugger": """
from monarch.actor import debug_controller
assert not debug_controller().list.call_one().get()
""",
    "tools": """
import pathlib, subprocess, sys
subprocess.run([pathlib.Path(sys.executable).with_name("monarch"), "plugins"], check=True)
""",
    "tensor-engine": """
import monarch, torch
with procs.activate():
    assert monarch.inspect(torch.ones(2).reduce("gpus").sum()).item() == 4
""",
    "simulator": """
import monarch, torch
simulator = monarch.Simulator(hosts=1, gpus=2)
with simulator.mesh.activate():
    assert (torch.ones(2, 3, device="cuda") @ torch.ones(3, 4, device="cuda")).shape == (2, 4)
""",
    "timer": """
from monarch.timer import ExecutionTimer
with ExecutionTimer.time("work"):
    pass
assert ExecutionTimer.summary()["work"]["count"] == 1
""",
    "tensorboard": """
import pathlib
from monarch.tensorboard import Tensorboard
board = Tensorboard(procs, "events")
board.log("loss", 1.0, 0)
board.close()
assert list(pathlib.Path("events").rglob("*tfevents*"))
""",
}


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run(sys.executable, ROOT / "devtools/build_wheels.py", folder)
    return folder


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of what building needs, in a folder whose name must be quoted in a URL."""
    copy = tmp_path_factory.mktemp("source") / "monarch mesh"
    shutil.copytree(ROOT / "packages", copy / "packages", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(*git, *command)
    return copy


@pytest.fixture
def install_and_run(tmp_path):
    def go(arguments, program):
        python = tmp_path / "env/bin/python"
        venv.create(tmp_path / "env", symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
        run(*pip, "-c", ROOT / "constraints.txt", *arguments)
        (tmp_path / "program.py").write_text(program)
        run(python, "program.py", cwd=tmp_path)
        shutil.rmtree(tmp_path / "env")

    return go


def git_url(checkout):
    return checkout.as_uri().replace("file://", "git+file://localhost")


def test_wheels_are_pure_typed_versioned_together_and_share_no_file(wheels):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert len(list(wheels.iterdir())) == len(list(ROOT.glob("packages/*/pyproject.toml"))) + 1
    shipped = []
    for wheel in wheels.iterdir():
        assert wheel.name.endswith(f"-{version}-py3-none-any.whl")
        with zipfile.ZipFile(wheel) as archive:
            info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
            metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
            assert f"{info}/licenses/LICENSE" in archive.namelist()
            shipped += archive.namelist()
        for requirement in metadata.get_all("Requires-Dist"):
            assert not requirement.startswith("monarch") or f"=={version}" in requirement
        if metadata["Name"] == "monarch-mesh":
            assert set(metadata.get_all("Provides-Extra")) >= {"all", *EXTRAS}
    assert len(shipped) == len(set(shipped))
    assert "monarch/py.typed" in shipped  # It covers every package below it.
    assert all(name.startswith("monarch") for name in shipped)


def test_the_base_install_from_wheels_has_no_torch_and_runs_actors(wheels, install_and_run):
    install_and_run(["-f", wheels, *wheels.glob("monarch_mesh-*")], ACTORS + ONLY_CORE)


def test_the_base_install_from_a_path(checkout, install_and_run):
    install_and_run([checkout], ACTORS + ONLY_CORE)


@pytest.mark.slow
def test_the_base_install_from_a_git_url(checkout, install_and_run):
    install_and_run([f"monarch-mesh @ {git_url(checkout)}"], ACTORS + ONLY_CORE)


@pytest.mark.slow
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_works_alone(extra, wheels, install_and_run):
    (umbrella,) = wheels.glob("monarch_mesh-*")
    install_and_run(["-f", wheels, f"{umbrella}[{extra}]"], ACTORS + EXTRAS[extra])


@pytest.mark.slow
def test_everything_works_from_a_git_url(checkout, install_and_run):
    install_and_run([f"monarch-mesh[all] @ {git_url(checkout)}"], ACTORS + "".join(EXTRAS.values()))
