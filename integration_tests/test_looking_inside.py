"""`monarch debug`, `stacks` and `ps`, from a terminal, on a program that spans two hosts.

The program is this test process.
"""

import ctypes
import json
import linecache
import os
import re
import signal
import subprocess
import sys
import time

import cloudpickle
import pexpect
import pytest

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    current_rank,
    debug_controller,
    endpoint,
    extension,
    this_host,
)
from monarch.job import ProcessJob

PATIENCE = 120
MONARCH = [sys.executable, "-m", "monarch.tools"]
TOP, PDB = "monarch_dbg> ", "(Pdb) "


def explode(value):
    raise ValueError(f"bad value {value}")


class Debugee(Actor):
    @endpoint
    def work(self, bad_rank=None):
        value = current_rank().rank
        breakpoint()
        value += 100
        if value - 100 == bad_rank:
            explode(value)
        return value

    @endpoint
    def run(self, function):
        return function()

    @endpoint
    def block(self, entered, fifo):
        """Rank 3 reads a pipe in C, holding the GIL. The others wait in Python."""
        rank = current_rank().rank
        descriptor = os.open(f"{fifo}{rank}", os.O_RDWR)
        entered.send(None)
        hold_the_gil(descriptor) if rank == 3 else wait_politely(descriptor)

    @endpoint
    def nothing(self):
        pass


def hold_the_gil(descriptor):
    ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1)


def wait_politely(descriptor):
    os.read(descriptor, 1)


class AsyncDebugee(Actor):
    @endpoint
    async def work(self):
        import asyncio
        import pdb

        pdb.set_trace()
        await asyncio.sleep(0)
        answer = 42
        return answer


@pytest.fixture(scope="module")
def hosts():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    job = ProcessJob({"hosts": 2})
    try:
        yield job.state(None).hosts
    finally:
        job.kill()
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def procs(hosts):
    procs = hosts.spawn_procs({"gpus": 2}, name="grid")
    yield procs
    procs.stop().get(PATIENCE)


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("debugee", Debugee)


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def paused():
    return debug_controller().list.call_one(print_output=False).get(PATIENCE)


@pytest.fixture(autouse=True)
def resume_all():
    """A rank that a failed test left paused would block each later test until it timed out."""
    yield
    if paused():
        command("debug", stdin="continue\n")


class Terminal:
    def __init__(self, count):
        eventually(lambda: len(paused()) == count)
        self.child = pexpect.spawn(
            MONARCH[0],
            [*MONARCH[1:], "debug", "--pid", str(os.getpid())],
            env=os.environ | {"TERM": "dumb"},
            encoding="utf-8",
            timeout=PATIENCE,
            dimensions=(50, 200),
        )
        self.child.delaybeforesend = None
        self.greeting = self.until(TOP)

    def until(self, prompt):
        self.child.expect_exact(prompt)
        return self.child.before.replace("\r", "")

    def enter(self, line, prompt=TOP):
        """Type a line; return what is printed between its echo and `prompt`."""
        self.child.sendline(line)
        return self.until(prompt).partition("\n")[2]

    def quit(self):
        self.enter("quit", pexpect.EOF)
        assert self.child.wait() == 0
        self.child.close()


def test_each_command(actors):
    result = actors.work.call()
    terminal = Terminal(4)
    assert re.search(r"debugee +3 +hosts=1,gpus=1 .*\.work", terminal.enter("list"))
    assert "cast [ACTOR]" in terminal.enter("help")
    assert "Error parsing input" in terminal.enter("cast nonsense")
    assert "No debug session" in terminal.enter("attach debugee 9")

    terminal.enter("attach debugee 2", PDB)
    assert terminal.enter("p value", PDB) == "2\n"
    assert "monarch/_core" not in terminal.enter("where", PDB)
    assert "NameError" in terminal.enter("p missing", PDB)
    terminal.enter("value = 50", PDB)
    assert terminal.enter("print('seen', value)", PDB) == "seen 50\n"
    terminal.enter("detach")
    assert "seen 50" in terminal.enter("attach debugee 2", PDB)
    terminal.enter("detach")

    assert terminal.enter("cast debugee ranks(:) p value > 10") == (
        "[debugee ranks 0-1, 3] False\n[debugee rank 2] True\n"
    )
    assert "[debugee ranks 1, 3]" in terminal.enter("cast debugee ranks(gpus=1) n")
    lines = [session.lineno for session in paused()]
    assert lines[0] == lines[2] < lines[1] == lines[3]
    assert "Breakpoint 1" in terminal.enter(f"cast ranks(0) b {lines[1] + 1}")
    terminal.quit()

    terminal = Terminal(4)
    assert "Resumed 4 ranks" in terminal.enter("continue")
    assert result.get(PATIENCE).values() == [100, 101, 150, 103]
    assert "No rank is paused" in terminal.enter("l")
    terminal.quit()


def test_post_mortem_and_stepping_off_the_end(actors):
    failing = actors.slice(hosts=1, gpus=1).work.call_one(bad_rank=0)
    fine = actors.slice(hosts=0, gpus=0).work.call_one()
    terminal = Terminal(2)
    terminal.enter("attach debugee 3", PDB)
    assert "ValueError: bad value 100" in terminal.enter("c", PDB)
    assert paused()[1].function.endswith(".explode")
    assert "explode(value)" in terminal.enter("up", PDB)
    assert "Detached" in terminal.enter("c")
    with pytest.raises(ActorError, match="bad value"):
        failing.get(PATIENCE)

    terminal.enter("attach debugee 0", PDB)
    assert "--Return--" in terminal.enter("return", PDB)
    assert "Detached" in terminal.enter("n")
    assert fine.get(PATIENCE) == 100
    terminal.quit()
    # A later failure, with no breakpoint in its own call, does not pause.
    with pytest.raises(ActorError):
        actors.run.call(lambda: explode(1)).get(PATIENCE)


def test_async_endpoints_step_over_await(procs):
    result = procs.slice(hosts=1, gpus=0).spawn("waiter", AsyncDebugee).work.call_one()
    terminal = Terminal(1)
    terminal.enter(f"attach waiter {paused()[0].rank}", PDB)
    while "-> return answer" not in terminal.enter("n", PDB):
        assert paused()[0].function.endswith(".work")
    assert terminal.enter("p answer", PDB) == "42\n"
    assert "Detached" in terminal.enter("c")
    assert result.get(PATIENCE) == 42
    terminal.quit()


def test_source_that_only_the_controller_has(actors, tmp_path, monkeypatch):
    name = str(tmp_path / "absent.py")
    source = "def function():\n    breakpoint()\n    return 1\n# a line outside the function\n"
    monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))

    def compile_and_call():
        # Compiled on the rank, because pickled code would bring its source along.
        namespace = {"__name__": "absent"}
        exec(compile(source, name, "exec"), namespace)
        return namespace["function"]()

    result = actors.slice(hosts=1, gpus=0).run.call_one(compile_and_call)
    terminal = Terminal(1)
    terminal.enter("attach debugee 2", PDB)
    assert "# a line outside the function" in terminal.enter("list", PDB)
    terminal.enter("c")
    assert result.get(PATIENCE) == 1
    terminal.quit()


def test_a_lost_debugger_or_rank_leaves_the_rest_usable(hosts):
    procs = hosts.spawn_procs()
    pair = extension.spawn_service(procs, "pair", Debugee)
    pids = pair.run.call(os.getpid).get(PATIENCE).values()
    results = [pair.slice(hosts=host).work.call_one() for host in range(2)]
    terminal = Terminal(2)
    terminal.enter("attach pair 0", PDB)
    terminal.child.close(force=True)

    terminal = Terminal(2)
    terminal.enter("attach pair 1", PDB)
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(SupervisionError):
        results[1].get(PATIENCE)
    eventually(lambda: len(paused()) == 1)
    assert "SIGKILL" in terminal.enter("n")
    terminal.enter("continue")
    assert results[0].get(PATIENCE) == 100
    terminal.quit()
    procs.stop().get(PATIENCE)


def command(*words, stdin="", **env):
    return subprocess.run(
        [*MONARCH, *words, "--pid", str(os.getpid())],
        env=os.environ | env,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.fixture
def blocked(tmp_path):
    """Make ranks block, and return once each is inside its read."""
    calls = []

    def block(actors):
        for rank in range(len(actors)):
            os.mkfifo(tmp_path / f"fifo{rank}")
        pids = actors.run.call(os.getpid).get(PATIENCE).values()
        port, entered = Channel.open()
        calls.append(actors.block.call(port, str(tmp_path / "fifo")))
        for _ in pids:
            entered.recv().get(PATIENCE)
        return pids

    yield block
    for fifo in tmp_path.glob("fifo*"):
        fifo.write_text("x")
    for call in calls:
        call.get(PATIENCE)


def groups_of(mesh, **env):
    """Return the innermost function by ranks, once every rank has reached its read."""
    found = {
        tuple(group["ranks"]): group["threads"] and group["threads"][0][-1]["function"]
        for group in json.loads(command("stacks", "--json", **env).stdout)
        if group["mesh"] == mesh
    }
    return found if sorted(map(len, found)) == [1, 3] and "hold_the_gil" in found.values() else None


def test_stacks_single_out_a_rank_that_holds_the_gil(actors, blocked):
    blocked(actors)
    expected = [((3,), "hold_the_gil"), ((0, 1, 2), "wait_politely")]
    eventually(lambda: list((groups_of("grid") or {}).items()) == expected)
    shown = command("stacks")
    assert shown.returncode == 0
    assert "in hold_the_gil" in shown.stdout  # Looking did not interrupt its read.
    assert "grid ranks 0-2:" in shown.stdout
    assert "os.read(descriptor, 1)" in shown.stdout


def test_stacks_without_py_spy_and_with_a_chosen_one(blocked, tmp_path):
    procs = this_host().spawn_procs({"gpus": 4}, name="near")
    blocked(procs.spawn("debugee", Debugee))
    expected = {(3,): "hold_the_gil", (0, 1, 2): "wait_politely"}
    eventually(lambda: groups_of("near", PYSPY_BIN=str(tmp_path / "missing")) == expected)

    spy = tmp_path / "spy"
    frames = [{"frames": [{"filename": "a.py", "line": 1, "name": "seen_by_my_spy"}]}]
    spy.write_text(f"#!/bin/sh\necho '{json.dumps(frames)}'\n")
    spy.chmod(0o755)
    assert "in seen_by_my_spy" in command("stacks", PYSPY_BIN=str(spy)).stdout


def test_ps_shows_queues_and_endpoints(actors, blocked):
    busy = actors.slice(hosts=0)
    pids = blocked(busy)
    busy.nothing.broadcast()
    busy.nothing.broadcast()

    def rows():
        [program] = json.loads(command("ps", "--json", "--timeout", "60").stdout)
        return [
            (proc["pid"], proc["memory_bytes"] > 0, actor["queued"], actor["endpoint"])
            for proc in program["procs"]
            for actor in proc["actors"]
            if (proc["mesh"], actor["name"]) == ("grid", "debugee") and proc["rank"] < 2
        ]

    eventually(lambda: rows() == [(pid, True, 2, "block") for pid in pids])
    assert re.search(r"grid +1 .* MiB +debugee +2 +block", command("ps", "--timeout", "60").stdout)


def test_an_unknown_pid_is_an_error(procs):
    for name in "debug", "stacks", "ps":
        done = subprocess.run([*MONARCH, name, "--pid", "0"], capture_output=True, text=True)
        assert (done.returncode, "pid 0" in done.stderr) == (1, True)
