import pytest
from rigs.slurm import Slurm
from slurm_contract import SlurmContract


@pytest.fixture(scope="module")
def rig():
    with Slurm() as rig:
        yield rig


class TestSlurmJob(SlurmContract):
    pass
