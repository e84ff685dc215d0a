"""The commands that start processes, run as a user would."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from monarch.job import job_load

MONARCH = [sys.executable, "-m", "monarch.tools"]


@pytest.fixture(autouse=True)
def own_secret(monkeypatch):
    monkeypatch.setenv("MONARCH_SECRET", os.urandom(16).hex())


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


def test_a_replaced_job_is_kept_until_all_are_killed_and_an_ended_one_restarts(monarch, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "from monarch.job import ProcessJob\nold, new = ProcessJob({'a': 1}), ProcessJob({'b': 1})"
    )
    state = tmp_path / ".monarch/job_state.pkl"
    try:
        monarch("apply", "jobs.old")
        old = job_load(state)
        said = monarch("apply", "jobs.new").stderr
        assert "monarch kill --all default" in said and "apply.py" not in said
        job_load(state).kill()  # As a script would, which leaves the file.
        done = monarch("exec", "--json", "printf unfinished")
        assert json.loads(done.stdout.splitlines()[-1])["exit_codes"] == {"b": 0}
        assert old.alive()
    finally:
        monarch("kill", "--all")
    assert not old.alive() and not list(tmp_path.glob(".monarch/*/*.pkl"))


def test_ps_shows_what_a_proc_is_doing(monarch, tmp_path):
    script = """
        import os, sys, threading
        from monarch.actor import Actor, Channel, endpoint, this_host

        class Busy(Actor):
            @endpoint
            def work(self, entered):
                entered.send(os.getpid())
                threading.Event().wait()

        port, entered = Channel.open()
        busy = this_host().spawn_procs(name="my mesh").spawn("busy", Busy)
        for _ in range(3):
            busy.work.broadcast(port)
        print(entered.recv().get(), flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        pid = int(program.stdout.readline())
        words = "ps", "--pid", str(program.pid), "--timeout", "100"
        (found,) = json.loads(monarch(*words, "--json").stdout)
        row = monarch(*words).stdout.splitlines()[-1]
    (proc,) = found["procs"]
    assert (proc["mesh"], proc["rank"], proc["pid"]) == ("my mesh", 0, pid)
    assert proc["memory_bytes"] > 0
    (actor,) = proc["actors"]
    assert (actor["name"], actor["endpoint"]) == ("busy", "work") and actor["queued"] >= 2
    assert row.startswith("my mesh") and row.endswith("work")
    assert "No controller" in monarch(*words, status=1).stderr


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


def test_torchruns_options(monarch, tmp_path):
    line = (
        'printf "$WORD $MASTER_PORT $TORCHELASTIC_RUN_ID"; exit $((1 - TORCHELASTIC_RESTART_COUNT))'
    )
    words = "--standalone", "--nnodes=1:4", "--nproc_per_node=1", "--master-port=7", "--no-python"
    words += "--node_rank=0", "--rdzv_backend", "c10d", "--rdzv-endpoint=localhost:0", "--rdzv-id=x"
    done = monarch("run", "--json", *words, "--max-restarts=5", "-eWORD=a b", "sh", "-c", line)
    *output, last = done.stdout.splitlines()
    assert "".join(output) == "a b 7 x" * 2
    assert json.loads(last) == {"ranks": 1, "exit_code": 0, "failed": None, "restarts": 1}
    assert "--nnodes does not allow" in monarch("run", "--nnodes=2", "-m", "a", status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_ranks_which_may_finish_saving(tmp_path, number, patience):
    (tmp_path / "save.py").write_text(
        "import os, pathlib, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, both := [signal.SIGINT, signal.SIGTERM])\n"
        "print(os.getpid())\n"
        "pathlib.Path('saved').write_text(signal.sigwait(both).name)\n"
    )
    # A test run in the background of a shell inherits an ignored SIGINT.
    start = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from monarch.tools.cli import main; main()"
    )
    command = [sys.executable, "-c", start, "run", "save.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        rank = psutil.Process(int(run.stdout.readline()))
        run.send_signal(number)
        assert run.wait(patience) == 128 + number
    assert (tmp_path / "saved").read_text() == number.name and not rank.is_running()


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
