import psutil
import pytest
from job_contract import JobContract, reported
from rigs.cluster import ThisMachine


@pytest.fixture(scope="module")
def rig():
    with ThisMachine() as rig:
        yield rig


class TestProcessJob(JobContract):
    plugin = "process"

    def definition(self, rig):
        return """
            def make(meshes, broken=False):
                return ProcessJob(meshes, env={"PYTHONHOME": "/no-such"} if broken else None)
            """

    @pytest.mark.slow
    def test_the_training_example_runs_on_two_hosts(self, rig, run):
        super().test_the_training_example_runs_on_two_hosts(rig, run)

    def test_a_job_that_lost_a_host_is_reported_and_replaced_only_on_request(self, rig, run):
        start = "job = make(dict(hosts=2)); job.state(on_mismatch={!r}); report(**job.pids)"
        kept, lost = map(psutil.Process, reported(run(start.format("error")).stdout)["hosts"])
        lost.kill()
        rig.wait(lambda: not _running(lost.pid), "the worker's end")

        assert "lost connection to hosts[1]" in run("job_load().state()", check=False).stderr
        assert "still running" in run(start.format("error"), check=False).stderr
        assert kept in rig.workers()
        run(start.format("kill") + "; job.kill()")
        rig.wait_until_released()

    def test_kill_ends_stopped_workers_and_what_their_procs_started(self, rig, run):
        done = run(
            """
            import signal, subprocess

            class Parent(Actor):
                @endpoint
                def start(self):
                    return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

            job = make(dict(hosts=1))
            child = job.state().hosts.spawn_procs().spawn("p", Parent).start.call_one().get()
            os.kill(job.pids["hosts"][0], signal.SIGSTOP)
            sys.modules["monarch.actor"].unhandled_fault_hook = lambda failure: None
            job_load().kill()
            report(child=child)
            """
        )
        child = reported(done.stdout)["child"]
        assert not _running(child)
        rig.wait_until_released()


def _running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
