from contextlib import ExitStack
from pathlib import Path

import pytest

import monarch

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def fixtures():
    return FIXTURES


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Make simulators, on the toy hardware unless told otherwise, with their meshes active."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def make(hosts=1, gpus=1, **options):
            defaults = {
                "hardware": FIXTURES / "toy.toml",
                "simulate_mode": "simulate_with_report_only",
            }
            simulator = stack.enter_context(monarch.Simulator(hosts, gpus, **defaults | options))
            stack.enter_context(simulator.mesh.activate())
            return simulator

        yield make
