"""The manual's allocator plugin, installed as a third party's would be."""

import subprocess
import sys

import pytest
from job_contract import JobContract
from rigs.cluster import ROOT, ThisMachine


@pytest.fixture(scope="module")
def rig():
    with ThisMachine() as rig:
        rig.env["PYTHONPATH"] = site = str(rig.folder / "site")
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
        install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site]
        subprocess.run([*install, ROOT / "docs/examples/allocator_plugin"], check=True)
        yield rig


class TestNiceJob(JobContract):
    plugin = "nice"

    def definition(self, rig):
        return """
            def make(meshes, broken=False):
                assert "nice" in job_types()
                return find_job("nice")(meshes, "/no-such/python" if broken else sys.executable)
            """

    @pytest.mark.slow
    def test_the_training_example_runs_on_two_hosts(self, rig, run):
        super().test_the_training_example_runs_on_two_hosts(rig, run)
