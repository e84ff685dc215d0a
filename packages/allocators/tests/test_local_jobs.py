"""`LocalJob`, and `exec_command` on the hosts of a `ProcessJob`."""

import os
import sys
from pathlib import Path

import pytest

from monarch.job import LocalJob, ProcessJob, exec_command


@pytest.fixture(scope="module")
def hosts():
    job = ProcessJob({"hosts": 2}, env={"FROM_JOB": "yes"})
    yield job.state(cached_path=None).hosts
    job.kill()


def test_each_name_of_a_local_job_is_this_machine(tmp_path, patience):
    job = LocalJob(["a", "b"])
    for _ in range(2):
        state = LocalJob(["a", "b"]).state(tmp_path / "job.pkl")
    assert list(state.meshes) == ["a", "b"] and not job.can_run(job)
    assert exec_command(state.b, "exit 3").get(patience) == 3


@pytest.mark.filterwarnings("error:Future.get")
async def test_a_job_starts_and_ends_inside_an_event_loop_and_after_a_shutdown():
    job = ProcessJob({"a": 1, "b": 1})
    try:
        await job.state(cached_path=None).a.shutdown()
    finally:
        job.kill()
    assert not job.active


def test_a_local_batch_script_joins_the_job_that_runs_it(tmp_path, monkeypatch, patience):
    monkeypatch.chdir(tmp_path)
    Path("my script.py").write_text(
        "from monarch.job import LocalJob\nprint(list(LocalJob('inner').state().meshes))"
    )
    job = LocalJob("outer")
    job.apply("my script.py")
    assert job.process.wait(patience) == 0
    assert Path(job.log_dir, "stdout.log").read_text() == "['outer']\n"
    assert not job.alive()
    job.kill()


def test_kill_ends_a_local_batch_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = LocalJob()
    job.apply("sleep 600")
    assert job.alive()
    job.kill()
    assert job.process.returncode < 0


def test_exec_relays_every_rank_and_gives_the_highest_code(hosts, capsys, patience):
    command = """
        echo $MONARCH_RANK_hosts/$MONARCH_SIZE_hosts $MONARCH_RANK_gpus $FROM_JOB "$WORD"
        printf '\\377!' >&2
        exit $((MONARCH_RANK_hosts + MONARCH_RANK_gpus))
        """
    assert exec_command(hosts, command, {"WORD": "a  b"}, per_host={"gpus": 2}).get(patience) == 2
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"{h}/2 {g} yes a  b" for h in (0, 1) for g in (0, 1)]
    assert err.count("\ufffd!") == 4


@pytest.mark.parametrize("choice", [{"rank": 1}, {"point": {"hosts": 1}}])
def test_exec_on_one_rank_into_files(hosts, tmp_path, choice, patience):
    (tmp_path / "job.py").write_text("import os; print(os.environ['MONARCH_RANK_hosts'])")
    done = exec_command(hosts, ["job.py"], workdir=tmp_path, output_dir=tmp_path / "out", **choice)
    assert done.get(patience) == 0
    assert os.listdir(tmp_path / "out") == ["1"]
    assert (tmp_path / "out/1/stdout.txt").read_text() == "1\n"


def test_exec_reports_signals_and_missing_programs_as_a_shell_does(hosts, capsys, patience):
    killed = [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
    assert exec_command(hosts, killed, rank=0).get(patience) == 137
    assert exec_command(hosts, ["no-such-program"], rank=0).get(patience) == 127
    assert "cannot run no-such-program" in capsys.readouterr().err
