"""Saving and finding jobs, against a scheduler that is a folder with a file for each job."""

import os
import signal
import threading
from pathlib import Path

import pytest

from monarch.job import (
    JobState,
    JobStateError,
    JobTrait,
    KubernetesJob,
    LocalJob,
    ProcessJob,
    RayJob,
    SlurmJob,
    SSHJob,
    find_job,
    job_load,
    job_loads,
    job_types,
)
from monarch.job.kubernetes import ImageSpec, KubeConfig

DATA = Path(__file__).with_name("data")
STATE = Path(".monarch/job_state.pkl")


class FolderJob(JobTrait):
    def __init__(self, size=1):
        self.size = size

    def _create(self, client_script):
        Path("queue", self._apply_id).touch()

    def _state(self):
        return JobState({"hosts": self._apply_id})

    def _alive(self):
        return Path("queue", self._apply_id).exists()

    def can_run(self, spec):
        return self._alive() and spec.size == self.size

    def _kill(self):
        Path("queue", self._apply_id).unlink(missing_ok=True)


def running():
    return set(os.listdir("queue"))


@pytest.fixture(autouse=True)
def scheduler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("queue")


def test_a_rerun_reconnects_and_can_kill_and_the_next_starts_anew():
    first = FolderJob().state().hosts
    again = FolderJob()
    assert again.state().hosts == again.apply_id == first
    again.kill()
    assert not again.active and again.apply_id is None and not running() and STATE.exists()
    assert {again.state().hosts} == running() != {first}


def test_nothing_is_saved_without_a_path_or_after_an_explicit_apply():
    FolderJob().state(cached_path=None)
    job = FolderJob()
    job.apply()
    job.apply()
    assert job.state().hosts == job.apply_id == job_loads(job.dumps()).apply_id
    assert len(running()) == 2 and not STATE.parent.exists()


def test_a_job_that_does_not_match_lives_on_and_is_found_by_its_own_script():
    small = FolderJob(1).state().hosts
    with pytest.warns(UserWarning, match=f"left running.*job_state.{small}.pkl"):
        large = FolderJob(2).state().hosts
    with pytest.warns(UserWarning, match="left running"):
        assert FolderJob(1).state().hosts == small
    assert running() == {small, large}
    job_load(STATE.with_name(f"job_state.{large}.pkl")).kill()
    assert running() == {small}


def test_a_job_that_does_not_match_is_killed_only_on_request():
    small = FolderJob(1).state().hosts
    with pytest.raises(RuntimeError, match="still running"):
        FolderJob(2).state(on_mismatch="error")
    assert running() == {small}
    assert {FolderJob(2).state(on_mismatch="kill").hosts} == running() != {small}


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.default_int_handler(0, None), KeyboardInterrupt),
    ],
)
def test_a_failed_start_is_released_but_a_failed_reconnection_is_not(monkeypatch, failure, kind):
    kept = FolderJob().state("kept.pkl").hosts
    monkeypatch.setattr(FolderJob, "_state", lambda self: failure())
    for path in ("kept.pkl", "new.pkl"):
        with pytest.raises(kind):
            FolderJob().state(path)
    assert running() == {kept} and Path("kept.pkl").exists() and not Path("new.pkl").exists()


def test_scripts_that_start_together_share_one_job():
    threads = [threading.Thread(target=FolderJob().state) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(running()) == 1


def test_the_state_is_private_and_survives_a_failed_write(monkeypatch):
    job = FolderJob()
    job.state()
    assert [path.stat().st_mode & 0o777 for path in (STATE, STATE.parent)] == [0o600, 0o700]
    assert (STATE.parent / ".gitignore").read_text() == "*\n"
    before = sorted(os.listdir(STATE.parent))

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        FolderJob(2).dump(STATE)
    assert job_load().apply_id == job.apply_id and sorted(os.listdir(STATE.parent)) == before


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: data[:-5], "damaged: its checksum"),
        (lambda data: data[:5], "damaged, or is not a saved Monarch job"),
        (lambda data: data.partition(b"\n")[2], "not a saved Monarch job"),
        (lambda data: data.replace(b" 1 ", b" 2 ", 1), "format version 2"),
    ],
)
def test_a_damaged_file_is_named_and_starts_no_second_job(damage, problem):
    FolderJob().state()
    STATE.write_bytes(damage(STATE.read_bytes()))
    with pytest.raises(JobStateError, match=f"job_state.pkl .*{problem}"):
        FolderJob().state()
    assert len(running()) == 1


def test_a_file_that_others_can_write_is_not_loaded():
    FolderJob().state()
    STATE.chmod(0o666)
    with pytest.raises(JobStateError, match="chmod 600"):
        job_load()


def test_an_unknown_mesh_is_named():
    state = FolderJob().state(None)
    with pytest.raises(AttributeError, match="'gpus' is not a valid host mesh name.*hosts"):
        _ = state.gpus
    assert state["hosts"] == state.meshes["hosts"]


def described_jobs():
    pods = KubernetesJob("team", kubeconfig=KubeConfig("/config"))
    pods.add_mesh("a", 2, image_spec=ImageSpec("image:1", {"cpu": 2}))
    return {
        "kubernetes": pods,
        "process": ProcessJob({"a": 2}, env={"K": "v"}),
        "ray": RayJob({"a": 2}, gpus_per_host=1),
        "slurm": SlurmJob({"a": 2}, partition="gpu"),
        "ssh": SSHJob(hosts={"a": "n[1-2]"}),
    }


@pytest.mark.parametrize("name", described_jobs())
def test_a_version_1_file_still_matches_the_script_that_saved_it(name, monkeypatch):
    saved, spec = job_loads((DATA / f"{name}-v1.job").read_bytes()), described_jobs()[name]
    monkeypatch.setattr(type(spec), "_complete", lambda self: True)
    assert saved.apply_id == "1" * 32 and saved.can_run(spec)
    assert vars(spec).keys() <= vars(saved).keys()


def test_every_job_is_a_plugin():
    assert {*described_jobs(), "local"} <= set(job_types())
    assert find_job("local") is LocalJob
    with pytest.raises(LookupError, match="Choose from .*'slurm'"):
        find_job("pbs")
