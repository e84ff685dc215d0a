"""How procs start, what they inherit, how their deaths read, and that nothing outlives them."""

import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import monarch
from monarch._core.host.tuning import divide_threads, parse_numbers
from monarch._core.runtime.client import stop_children
from monarch.actor import (
    Actor,
    SupervisionError,
    default_bootstrap_cmd,
    endpoint,
    this_host,
)

PATIENCE = 120


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


def settle():
    """Leave no mesh that could fail later, and no failure on its way to the hook."""
    stop_children()
    for thread in threading.enumerate():
        if thread.name == "monarch-faults":
            thread.join(PATIENCE)


@pytest.fixture(autouse=True)
def faults_are_expected(monkeypatch):
    stop_children()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", lambda failure: None)
    yield
    settle()


def spawn(*args, **options):
    # With a bootstrap, no template loads torch just because another test imported it here.
    return this_host().spawn_procs(*args, bootstrap=int, **options)


def on_each(procs, function, *args):
    return procs.spawn("probe", Probe).run.call(function, *args).get(PATIENCE).values()


def wait_until_gone(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + PATIENCE
    while left := [process for process in processes if lives(process)]:
        assert time.monotonic() < deadline, f"still running: {left}"
        time.sleep(0.01)


@pytest.mark.parametrize("method", ["fork", "exec"])
def test_procs_inherit_the_present_environment_and_directory(method, monkeypatch, tmp_path):
    monkeypatch.setenv("EARLIER", "1")
    assert on_each(spawn(), lambda: os.environ["EARLIER"]) == ["1"]
    monkeypatch.delenv("EARLIER")
    monkeypatch.setenv("LATER", "a b\n€")
    monkeypatch.chdir(tmp_path)
    with monarch.configured(proc_start_method=method):
        procs = spawn({"n": 2})

    def look():
        return os.getenv("EARLIER"), os.getenv("LATER"), os.getcwd(), sys.stdin.read()

    assert on_each(procs, look) == [(None, "a b\n€", str(tmp_path), "")] * 2


def test_a_variable_that_python_reads_at_start_gets_its_own_template(monkeypatch):
    monkeypatch.setenv("PYTHONINTMAXSTRDIGITS", "1234")
    assert on_each(spawn(), sys.get_int_max_str_digits) == [1234]


def test_a_site_hook_with_a_thread_makes_procs_start_afresh(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import threading\n"
        "hook = threading.Thread(target=threading.Event().wait, daemon=True)\nhook.start()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    procs = spawn()
    assert on_each(procs, lambda: sys.modules["sitecustomize"].hook.is_alive()) == [True]


def test_a_host_with_no_room_for_a_process_says_so(monkeypatch, tmp_path):
    # Root is exempt from `ulimit -u`, so the template's fork is made to fail as it then would.
    (tmp_path / "sitecustomize.py").write_text(
        "import errno, os\ndef fork(): raise OSError(errno.EAGAIN, 'no room')\nos.fork = fork\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(SupervisionError, match="could not be started.*ulimit -u"):
        on_each(spawn(), os.getpid)


def test_the_limit_on_procs_counts_every_mesh_of_a_host():
    with monarch.configured(max_procs_per_host=2):
        first, second = spawn({"n": 2}), spawn()
    with pytest.raises(SupervisionError, match="3 procs, and max_procs_per_host is 2"):
        on_each(second, int)
    assert on_each(first, int) == [0, 0]


def test_bootstrap_commands_set_variables_for_each_rank():
    def command(point):
        return default_bootstrap_cmd().with_env({"MINE": str(point.rank), "HOME": None})

    procs = spawn({"n": 2}, bootstrap_command=command)
    found = on_each(procs, lambda: (os.environ["MINE"], os.getenv("HOME")))
    assert found == [("0", None), ("1", None)]


def test_a_missing_interpreter_is_named():
    procs = this_host().with_python_executable("/no/such/python").spawn_procs()
    with pytest.raises(SupervisionError, match="could not run '/no/such/python'"):
        on_each(procs, os.getpid)


def test_a_command_that_never_becomes_a_proc_is_reported(tmp_path):
    program = tmp_path / "idle"
    program.write_text("#!/bin/sh\nexec sleep 1000\n")
    program.chmod(0o755)
    with monarch.configured(host_spawn_ready_timeout="200ms"):
        procs = this_host().with_python_executable(str(program)).spawn_procs()
    with pytest.raises(SupervisionError, match="host_spawn_ready_timeout"):
        on_each(procs, os.getpid)


def test_proc_bind_pins_each_proc():
    cores = sorted(os.sched_getaffinity(0))
    binding = [{"cpus": str(cores[0])}, {"physcpubind": str(cores[-1])}]
    procs = spawn({"n": 2}, proc_bind=binding)
    assert on_each(procs, os.sched_getaffinity, 0) == [{cores[0]}, {cores[-1]}]


@pytest.mark.parametrize("text", ["", "a", "3-1", "1,,2", "-1"])
def test_a_bad_list_of_cores_is_refused(text):
    with pytest.raises(ValueError, match="0-3,8"):
        parse_numbers(text)


def test_cores_are_divided_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    cases = [({}, 1, None), ({}, 4, "4"), ({}, 32, "1"), ({"OMP_NUM_THREADS": "7"}, 4, "7")]
    for env, procs, expected in cases:
        divide_threads(env, procs, 16)
        assert env.get("OMP_NUM_THREADS") == expected


def test_procs_forked_with_torch_have_their_own_seeds_and_working_threads(run_script):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    run_script(
        """
        import os, random, sys, numpy, torch
        from monarch.actor import Actor, endpoint, this_host

        class Probe(Actor):
            @endpoint
            def look(self):
                assert "torch._dynamo" in sys.modules and "OPENBLAS_NUM_THREADS" not in os.environ
                assert torch.get_num_threads() == 2
                assert torch.ones(1 << 20).sum() == 1 << 20
                assert (numpy.ones((300, 300)) @ numpy.ones((300, 300))).min() == 300
                return torch.initial_seed(), numpy.random.bytes(16), random.getrandbits(128)

        os.environ.pop("OPENBLAS_NUM_THREADS", None)
        os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
        one, other = this_host().spawn_procs({"n": 2}).spawn("p", Probe).look.call().get().values()
        assert all(a != b for a, b in zip(one, other))
        """
    )


def exits():
    print("a last word", file=sys.stderr)
    os._exit(7)


def crashes():
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("death", "phrases"),
    [
        (exits, ["exited with non-zero code 7", "a last word"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL (signal 9)"]),
        (crashes, ["SIGSEGV (signal 11)", "in crashes"]),
    ],
    ids=["exit", "kill", "segfault"],
)
def test_a_death_says_where_and_why(death, phrases):
    probe = spawn().spawn("probe", Probe)
    pid = probe.run.call_one(os.getpid).get(PATIENCE)
    error = probe.run.call_one(death).exception(PATIENCE)
    assert isinstance(error, SupervisionError)
    for phrase in [*phrases, f"pid {pid}", os.uname().nodename]:
        assert phrase in str(error)


BROOD = """
import os, subprocess, time

def brood():
    "Start one of each kind of descendant, and return their pids."
    sleep = ["sleep", "1000"]
    pids = [subprocess.Popen(sleep).pid, subprocess.Popen(sleep, start_new_session=True).pid]
    daemon = subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True)
    if not (fork := os.fork()):
        time.sleep(1000)
    return [os.getpid(), *pids, int(daemon), fork]
"""


def start_brood(procs):
    scope = {}
    exec(BROOD, scope)
    return [psutil.Process(pid) for pid in on_each(procs, scope["brood"])[0]]


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_what_a_proc_started_ends_with_it_and_not_with_another(end):
    doomed, spared = spawn(), spawn()
    victims, survivors = start_brood(doomed), start_brood(spared)
    if end == "stop":
        doomed.stop().get(PATIENCE)
    else:
        victims[0].kill()
    wait_until_gone(victims)
    assert on_each(spared, os.getpid) == [survivors[0].pid]
    assert all(process.status() != psutil.STATUS_ZOMBIE for process in survivors)
    spared.stop().get(PATIENCE)
    wait_until_gone(survivors)


def test_a_proc_that_ignores_stop_is_killed():
    with monarch.configured(stop_actor_timeout="50ms", cleanup_timeout="50ms"):
        procs = spawn()
        process = psutil.Process(on_each(procs, os.getpid)[0])
        process.suspend()
        procs.stop().get(PATIENCE)
    assert not process.is_running()


CONTROLLER = BROOD + textwrap.dedent(
    """
    import sys, monarch.actor
    from monarch.actor import Actor, endpoint, this_host

    class Parent(Actor):
        @endpoint
        def breed(self):
            return brood()

        @endpoint
        def nest(self):
            self.child = this_host().spawn_procs().spawn("child", Parent)
            return self.child.breed.call_one().get()

    monarch.actor.unhandled_fault_hook = lambda failure: None
    parent = this_host().spawn_procs().spawn("parent", Parent)
    try:
        print(*parent.breed.call_one().get(), *parent.nest.call_one().get(), flush=True)
        time.sleep(1000)
    except KeyboardInterrupt:
        print(len(parent.breed.call_one().get()), flush=True)
    """
)


@pytest.mark.parametrize("victim", ["controller", "agent", "template", "terminal"])
def test_nothing_is_left_whoever_is_killed(victim):
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import signal; signal.signal(2, signal.default_int_handler)\n" + CONTROLLER,
        ],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as controller:
        try:
            family = [psutil.Process(int(pid)) for pid in controller.stdout.readline().split()]
            assert len(family) == 10
            template = family[0].parent()
            agent = template.parent()
            if victim == "terminal":
                os.killpg(controller.pid, signal.SIGINT)
                assert controller.stdout.readline() == "5\n"  # The procs did not hear it.
            else:
                {"controller": controller, "agent": agent, "template": template}[victim].kill()
            wait_until_gone([*family, template])
        finally:
            controller.kill()
    wait_until_gone([agent])


def test_running_out_of_descriptors_is_explained_and_passes(run_script):
    run_script(
        """
        import resource, monarch.actor
        from monarch.actor import Actor, SupervisionError, endpoint, this_host

        class Echo(Actor):
            @endpoint
            def echo(self):
                return 1

        monarch.actor.unhandled_fault_hook = lambda failure: None
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        procs = this_host().spawn_procs({"n": 40})
        error = procs.spawn("echo", Echo).echo.call().exception()
        assert isinstance(error, SupervisionError) and "ulimit -n" in str(error), error
        procs.stop().get()
        echoes = this_host().spawn_procs({"n": 2}).spawn("echo", Echo)
        assert echoes.echo.call().get().values() == [1, 1]
        """
    )


def test_spawning_and_stopping_leaks_no_descriptor_in_the_agent(run_script):
    run_script(
        """
        import contextlib, os, psutil
        from monarch.actor import Actor, endpoint, this_host

        class Echo(Actor):
            @endpoint
            def echo(self):
                return 1

        def count(pid):
            # A file under /proc may be open for a moment.
            targets = []
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
            return sum(not target.startswith("/proc/") for target in targets)

        def cycle():
            procs = this_host().spawn_procs({"n": 2})
            procs.spawn("echo", Echo).echo.call().get()
            procs.stop().get()
            return [count(child.pid) for child in psutil.Process().children(recursive=True)]

        first = cycle()
        assert len(first) == 2 and [cycle() for _ in range(10)] == [first] * 10
        """
    )
