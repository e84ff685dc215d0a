import pytest
from rigs.slurm import NewSlurm
from slurm_contract import SlurmContract

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig():
    with NewSlurm() as rig:
        yield rig


class TestSlurmJob(SlurmContract):
    pass
