import json
import re
import sys

import pytest
from job_contract import JobContract, program, reported
from rigs.cluster import ROOT
from rigs.kubernetes_cluster import IMAGE, IP, Kubernetes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig():
    with Kubernetes() as rig:
        yield rig


class TestKubernetesJob(JobContract):
    """The script is outside the cluster, and reaches its pods through the API server."""

    plugin = "kubernetes"

    def definition(self, rig):
        return f"""
            from monarch.job.kubernetes import ImageSpec, KubeConfig
            IMAGE = {IMAGE!r}

            def make(meshes, broken=False):
                job = KubernetesJob("default", kubeconfig=KubeConfig.from_path({rig.kubeconfig!r}))
                for name, pods in meshes.items():
                    job.add_mesh(
                        name,
                        pods,
                        image_spec=ImageSpec(IMAGE),
                        annotations={{"note": "it's \\"text\\" $(HOME)"}},
                        python_exe="/no-such/$(HOME)" if broken else "python",
                    )
                return job
            """

    def test_pods_that_cannot_be_placed_say_why_and_go_with_the_script(self, rig, folder):
        text = """
            job = KubernetesJob()
            job.add_mesh("big", 2, image_spec=ImageSpec(IMAGE, {"nvidia.com/gpu": 8}))
            job.state()
            """
        with rig.start_script(program(self.definition(rig), text), folder) as script:
            line = next(line for line in script.stderr if "Insufficient nvidia.com/gpu" in line)
            script.terminate()
            script.communicate()
        assert "Missing ranks [0, 1]" in line
        rig.wait_until_released()

    def test_a_refused_object_takes_the_earlier_ones_with_it(self, rig, run):
        text = """
            job = make({"good": 1})
            job.add_mesh("bad", 1, image_spec=IMAGE, labels={"team": "not a label"})
            job.state()
            """
        assert "Kubernetes refused the request (422)" in run(text, check=False).stderr
        rig.wait_until_released()

    def test_attaching_to_pods_made_from_a_template(self, rig, run):
        run(
            """
            import pytest
            from kubernetes.client import V1Container, V1PodSpec, V1PodTemplateSpec

            config = KubeConfig.from_path(os.environ["KUBECONFIG"], port_forward=False)
            owner, guest = KubernetesJob(kubeconfig=config), KubernetesJob(kubeconfig=config)
            spec = V1PodSpec(containers=[V1Container(name="main", image=IMAGE)])
            owner.add_mesh("pool", 2, pod_template=V1PodTemplateSpec(spec=spec), port=7000)
            owner.apply()
            os.environ["MONARCH_SECRET"] = owner.secret
            guest.add_mesh("pool", 2)
            procs = guest.state(None).pool.spawn_procs()
            names = procs.spawn("probe", Probe).where.call().get().values()
            assert [name[-2:] for name in names] == ["-0", "-1"], names
            with pytest.raises(NotImplementedError, match="only attaches"):
                guest.kill()
            procs.stop().get()
            owner.kill()
            """
        )
        rig.wait_until_released()

    def test_a_script_in_a_pod_needs_only_the_documented_role(self, rig):
        page = (ROOT / "docs/schedulers/kubernetes.md").read_text()
        rig.apply(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
        text = program(
            f"""
            job = KubernetesJob("default")
            job.add_mesh("hosts", 2, image_spec={IMAGE!r})
            procs = job.state(None).hosts.spawn_procs()
            names = procs.spawn("p", Probe).where.call().get().values()
            job.kill()
            report(hosts=len(set(names)))
            """
        )
        # There is no kube-proxy to serve the API's cluster address.
        env = {"KUBERNETES_SERVICE_HOST": IP, "KUBERNETES_SERVICE_PORT": "6443"}
        container = {
            "name": "client",
            "image": IMAGE,
            "command": [sys.executable, "-c", text],
            "env": [{"name": name, "value": value} for name, value in env.items()],
        }
        spec = {
            "serviceAccountName": "monarch",
            "restartPolicy": "Never",
            "containers": [container],
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}
        rig.apply(json.dumps(pod))
        phase = ["kubectl", "get", "pod/client", "-ojsonpath={.status.phase}"]
        rig.wait(lambda: rig.run(*phase).stdout in ("Succeeded", "Failed"), "the client pod")
        output = rig.run("kubectl", "logs", "client").stdout
        rig.run("kubectl", "delete", "pod/client")
        assert "REPORT" in output and reported(output) == {"hosts": 2}, output
        rig.wait_until_released()
