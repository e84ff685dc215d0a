"""The commands that start processes, run as a user would."""

import json
import subprocess
import sys
import textwrap

import pytest

MONARCH = [sys.executable, "-m", "monarch.tools"]


@pytest.fixture
def monarch(tmp_path, patience):
    def run(*words, status=0):
        done = subprocess.run(
            [*MONARCH, *words], cwd=tmp_path, capture_output=True, text=True, timeout=patience
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_doctor(monarch):
    findings = {f["check"]: f for f in json.loads(monarch("doctor", "--json").stdout)}
    assert findings["round trip"]["status"] == "ok"
    assert "tools" in findings["packages"]["detail"]


RECORD_RANK = """
import os, pathlib, sys
names = "RANK", "LOCAL_RANK", "WORLD_SIZE"
pathlib.Path("rank" + os.environ["RANK"]).write_text(" ".join(os.environ[n] for n in names))
"""


def test_a_job_from_apply_to_kill(monarch, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "from monarch.job import ProcessJob\njob = ProcessJob({'a': 2, 'b': 1})\n"
    )
    (tmp_path / "my script.sh").write_bytes(b'echo "$1 $WORD"\r\nexit $MONARCH_RANK_hosts\r\n')
    (tmp_path / "record.py").write_text(RECORD_RANK)
    try:
        assert "Job is ready: a (2 hosts), b (1 host)" in monarch("apply", "jobs.job").stdout
        assert "it's $HOME" in monarch("exec", "echo", "it's $HOME").stdout
        point = "--per-host", "gpus=3", "--point", "hosts=1,gpus=2"
        monarch("exec", *point, "exit $MONARCH_RANK_hosts$MONARCH_RANK_gpus", status=12)
        everywhere = "--all", "--output-dir", str(tmp_path / "out"), "-e", "WORD=a=b c"
        monarch("exec", *everywhere, "--script", "my script.sh", "first", status=1)
        outputs = [path.read_text() for path in tmp_path.glob("out/*/*/stdout.txt")]
        assert outputs == ["first a=b c\n"] * 3
        monarch("run", "--job", "-n", "2", "record.py")
        assert (tmp_path / "rank3").read_text() == "3 1 4"
    finally:
        assert "Killed" in monarch("kill").stdout
    assert not (tmp_path / ".monarch/job_state.pkl").exists()


def test_run_on_a_worker(monarch, tmp_path):
    (tmp_path / "record.py").write_text(RECORD_RANK)
    command = [*MONARCH, "worker", "--json", "--address", "tcp://127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            address = json.loads(worker.stdout.readline())["address"]
            monarch("run", "--workers", address, "-m", "record")
        finally:
            worker.terminate()
    assert (tmp_path / "rank0").read_text() == "0 0 1"


def test_one_failing_rank_ends_the_run(monarch, tmp_path):
    (tmp_path / "fail.py").write_text(
        "import os, signal, sys\n"
        "if os.environ['RANK'] == '1':\n"
        "    print('giving up', file=sys.stderr)\n"
        "    sys.exit(7)\n"
        "signal.pause()\n"
    )
    done = monarch("run", "-n", "2", "fail.py", status=7)
    assert "giving up" in done.stderr
    assert "rank 1 exited with code 7" in done.stderr


def test_run_a_torchrun_script(monarch, tmp_path):
    pytest.importorskip("torch")
    script = """
        import sys, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(f"total {total.item()} {sys.argv[1:]}")
        dist.barrier()
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = monarch("run", "-n", "2", "train.py", "-n", "5", "--json", "a b")
    assert done.stdout.count("total 3 ['-n', '5', '--json', 'a b']") == 2
