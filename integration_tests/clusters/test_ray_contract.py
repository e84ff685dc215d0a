import pytest
from job_contract import JobContract, reported
from rigs.ray_cluster import Ray

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig():
    with Ray() as rig:
        yield rig


class TestRayJob(JobContract):
    plugin = "ray"

    def definition(self, rig):
        return """
            def make(meshes, broken=False):
                shadow = os.path.expanduser("~/shadow")
                os.makedirs(f"{shadow}/monarch", exist_ok=True)
                with open(f"{shadow}/monarch/__init__.py", "w") as file:
                    file.write("raise ImportError('no-such package on this node')")
                bad = {"env_vars": {"PYTHONPATH": shadow}}
                return RayJob(meshes, runtime_env=bad if broken else None)
            """

    def test_a_group_that_does_not_fit_says_why_and_is_removed(self, rig, run):
        done = run("RayJob({'hosts': 3}, timeout=3).state()", check=False)
        assert "Timeout waiting for Ray placement group" in done.stderr
        assert "3 x {'CPU': 1} placed by STRICT_SPREAD" in done.stderr
        rig.wait_until_released()

    def test_a_script_with_its_own_ray_connection_gets_a_host_on_each_node(self, rig, run):
        done = run(
            """
            import ray
            ray.init(address="auto", namespace="mine")
            job = RayJob({"hosts": 2})
            job.state(None)
            groups = ray.util.placement_group_table().values()
            (group,) = [g for g in groups if g["state"] == "CREATED"]
            job.kill()
            report(nodes=len(set(group["bundles_to_node_id"].values())))
            """
        )
        assert reported(done.stdout) == {"nodes": 2}
        rig.wait_until_released()
