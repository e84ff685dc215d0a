"""Attaching to workers on loopback: trust, connections in each direction, stops and losses."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

import monarch
from monarch._core.runtime.client import stop_children
from monarch.actor import (
    Actor,
    ChannelAddr,
    ChannelTransport,
    Future,
    SupervisionError,
    attach_to_workers,
    endpoint,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
    this_host,
    this_proc,
)

PATIENCE = 120
SECRET = b"a secret for tests"


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


class Worker:
    def __init__(self, address="tcp://127.0.0.1:0", *, env=None, **options):
        code = (
            "from monarch.actor import run_worker_loop_forever as run\n"
            f"run(address={address!r}, on_ready=lambda a: print(a, flush=True), **{options!r})"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "MONARCH_SECRET": SECRET.decode(), **(env or {})},
        )
        self.address = self.process.stdout.readline().strip()
        assert self.address

    def close(self):
        self.process.kill()
        with self.process:
            self.process.stdout.read()  # Its agent holds the pipe until all is cleaned up.


def settle():
    """Leave no mesh that could fail later, and no failure on its way to the hook."""
    stop_children()
    for thread in threading.enumerate():
        if thread.name == "monarch-faults":
            thread.join(PATIENCE)


@pytest.fixture(autouse=True)
def faults_are_expected(monkeypatch):
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", lambda failure: None)
    yield
    settle()


@pytest.fixture
def start():
    workers = []
    yield lambda *args, **options: workers.append(Worker(*args, **options)) or workers[-1]
    settle()
    for worker in workers:
        worker.close()


@pytest.fixture(scope="module")
def pair():
    workers = [Worker(env={"WORKER": name}) for name in "ab"]
    yield workers
    for worker in workers:
        worker.close()


def attach(*workers, secret=SECRET, **options):
    return attach_to_workers(workers=[each.address for each in workers], secret=secret, **options)


def probes(hosts, per_host=None):
    # With a bootstrap, no host loads torch just because another test imported it here.
    return hosts.spawn_procs(per_host, bootstrap=int).spawn("probe", Probe)


def run(probe, function, *args):
    return probe.run.call(function, *args).get(PATIENCE).values()


def pid_through(probe):
    return probe.run.call_one(os.getpid).get(PATIENCE)


def wait_until_gone(process):
    deadline = time.monotonic() + PATIENCE
    while process.is_running():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_procs_run_on_their_hosts_with_the_workers_environment(pair, monkeypatch):
    monkeypatch.setenv("WORKER", "client")
    hosts = attach(*pair)
    assert hosts.sizes == {"hosts": 2}
    assert run(probes(hosts, {"n": 2}), os.getenv, "WORKER") == ["a", "a", "b", "b"]
    assert run(probes(hosts.slice(hosts=1)), os.getenv, "WORKER") == ["b"]
    assert hosts.initialized.get(PATIENCE) is True


def test_every_kind_of_process_reaches_every_other(pair):
    remote = probes(attach(*pair))
    everyone = [
        remote.slice(hosts=0),
        remote.slice(hosts=1),
        probes(this_host()),
        this_proc().spawn("here", Probe),
    ]
    pids = [pid_through(probe) for probe in everyone]
    for caller in everyone:
        for callee, pid in zip(everyone, pids, strict=True):
            if callee is not caller:
                assert run(caller, pid_through, callee) == [pid]
    payload = bytes(range(256)) * 20_000
    assert run(everyone[0], run, everyone[1], bytes, payload) == [[payload]]


def test_workers_with_different_secrets_reach_each_other(pair, start):
    ours = probes(attach(pair[0]))
    theirs = probes(attach(start(secret=b"other"), secret=b"other"))
    assert run(ours, pid_through, theirs) == [pid_through(theirs)]


def test_a_wrong_secret_is_refused_and_the_worker_carries_on(pair):
    for options in [{"secret": b"wrong"}, {"secret": b"wrong", "ca": "trust_all_connections"}]:
        hosts = attach(pair[0], **options)
        with pytest.raises(ConnectionError, match=f"{pair[0].address}.*secret"):
            hosts.initialized.get(PATIENCE)
        with pytest.raises(SupervisionError, match="secret"):
            run(probes(hosts), os.getpid)
    host, port = pair[0].address.removeprefix("tcp://").split(":")
    with socket.create_connection((host, int(port))) as stranger:
        stranger.sendall(b"GET / HT")
        assert stranger.recv(1) == b""
    assert run(probes(attach(pair[0])), os.getenv, "WORKER") == ["a"]


def test_trusting_everyone_needs_no_secret(start):
    trust = {"ca": "trust_all_connections"}
    both = probes(attach(start(**trust), start(**trust), secret=b"ignored", **trust))
    assert run(both.slice(hosts=0), pid_through, both.slice(hosts=1)) == run(both, os.getpid)[1:]


def test_tls_carries_every_connection(start, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "own").write_text((tmp_path / "key").read_text() + (tmp_path / "cert").read_text())
    tls = {"private_key": str(tmp_path / "own"), "ca": str(tmp_path / "cert")}
    workers = [start("tls://127.0.0.1:0", **tls) for _ in range(2)]
    hosts = attach(*workers, secret=None, **tls)
    both = probes(hosts)
    payload = bytes(range(256)) * 20_000
    assert run(both.slice(hosts=0), run, both.slice(hosts=1), bytes, payload) == [[payload]]
    with pytest.raises(ConnectionError, match="certificates"):
        attach(workers[0]).initialized.get(PATIENCE)
    hosts.shutdown().get(PATIENCE)
    assert [worker.process.wait(PATIENCE) for worker in workers] == [0, 0]


def test_an_unreachable_address_is_named():
    address = f"ipc://@monarch-test-{os.urandom(8).hex()}"
    with monarch.configured(host_spawn_ready_timeout="100ms"):
        hosts = attach_to_workers(workers=[address])
    with pytest.raises(ConnectionError, match=f"{address}.*host_spawn_ready_timeout"):
        hosts.initialized.get(PATIENCE)


def test_an_attach_waits_for_a_worker_and_for_a_future_address(pair):
    address = ChannelAddr.any(ChannelTransport.Unix)
    later = monarch.actor.extension.Promise()
    with monarch.configured(host_spawn_ready_timeout="2m"):
        hosts = attach_to_workers(workers=[address, later.future], secret=SECRET)
    call = probes(hosts).run.call(os.getenv, "WORKER")
    served = start_worker_loop_forever(address=address)
    later.set_result(pair[1].address)
    assert call.get(PATIENCE).values() == [None, "b"]
    hosts.stop().get(PATIENCE)
    attach_to_workers(workers=[address]).shutdown().get(PATIENCE)
    assert served.get(PATIENCE) is None


def test_an_address_that_fails_to_come_fails_the_attach():
    async def address():
        raise KeyError("no such node")

    with pytest.raises(ConnectionError, match="no such node"):
        attach_to_workers(workers=[Future(impl=address)], secret=SECRET).initialized.get(PATIENCE)


def test_a_client_dials_the_second_of_two_addresses(pair):
    entry = f"tcp://advertised.invalid:1@{pair[0].address}"
    probe = probes(attach_to_workers(workers=[entry], secret=SECRET))
    here = this_proc().spawn("here", Probe)
    assert run(probe, pid_through, here) == [os.getpid()]


def test_stop_ends_only_that_attachments_procs(pair):
    first, second = attach(*pair), attach(*pair)
    stopped, kept = probes(first), probes(second)
    processes = list(map(psutil.Process, run(stopped, os.getpid)))
    first.stop().get(PATIENCE)
    assert not any(process.is_running() for process in processes)
    with pytest.raises(SupervisionError, match="stopped"):
        run(stopped, os.getpid)
    with pytest.raises(RuntimeError, match="already been"):
        first.spawn_procs()
    assert run(kept, os.getenv, "WORKER") == ["a", "b"]


def test_shutdown_ends_the_workers_with_status_0(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("w") / "s"
    workers = [start(), start(f"ipc://{path}")]
    hosts = attach(*workers)
    run(probes(hosts), os.getpid)
    with pytest.raises(RuntimeError, match="is a reference instead of owned"):
        hosts.slice(hosts=0).shutdown().get(PATIENCE)
    hosts.shutdown().get(PATIENCE)
    assert [worker.process.wait(PATIENCE) for worker in workers] == [0, 0]
    assert not path.exists()
    with pytest.raises(RuntimeError, match="HostMesh has already been shut down"):
        hosts.spawn_procs()


@pytest.mark.parametrize("victim", ["worker", "agent"])
def test_a_killed_host_fails_its_ranks_and_no_others(pair, start, victim):
    worker = start()
    both = probes(attach(pair[0], worker))
    survivor, lost = both.slice(hosts=0), both.slice(hosts=1)
    proc = psutil.Process(run(survivor, pid_through, lost)[0])
    pending = lost.run.call_one(time.sleep, 1000)
    (worker.process if victim == "worker" else proc.parent().parent()).kill()
    with pytest.raises(SupervisionError, match=f"{worker.address} was lost"):
        pending.get(PATIENCE)
    wait_until_gone(proc)
    assert worker.process.wait(PATIENCE) != 0
    assert run(survivor, lambda: type(lost.run.call_one(int).exception())) == [SupervisionError]


def test_a_remote_rank_restarts_for_its_peers_too(pair):
    both = probes(attach(*pair))
    caller, callee = both.slice(hosts=0), both.slice(hosts=1)
    pids = run(caller, pid_through, callee)
    for _ in range(2):
        with pytest.raises(SupervisionError, match="exited with non-zero code 3"):
            run(callee, os._exit, 3)
        both.restart().get(PATIENCE)
        pids += run(callee, os.getpid)
    assert len(set(pids)) == 3
    assert run(caller, pid_through, callee) == pids[-1:]


def test_procs_end_with_their_owner_on_another_host(pair):
    hosts = attach(*pair)
    owner = probes(hosts.slice(hosts=0))
    child = psutil.Process(run(owner, lambda: pid_through(probes(hosts.slice(hosts=1))))[0])
    psutil.Process(pid_through(owner)).kill()
    wait_until_gone(child)


def test_a_worker_ends_a_killed_clients_procs_and_serves_the_next(pair):
    code = f"""
import os, sys
from monarch.actor import Actor, attach_to_workers, endpoint
class Pid(Actor):
    @endpoint
    def pid(self): return os.getpid()
hosts = attach_to_workers(workers=[{pair[0].address!r}], secret={SECRET!r})
print(hosts.spawn_procs().spawn("pid", Pid).pid.call_one().get(), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as client:
        proc = psutil.Process(int(client.stdout.readline()))
        client.kill()
    wait_until_gone(proc)
    assert run(probes(attach(pair[0])), os.getenv, "WORKER") == ["a"]


def test_an_exclusive_worker_gives_way_to_the_newest_attachment(start):
    worker = start(exclusive=True)
    old = probes(attach(worker))
    proc = psutil.Process(pid_through(old))
    assert run(probes(attach(worker)), int) == [0]
    wait_until_gone(proc)
    with pytest.raises(SupervisionError, match="a new allocation took its place"):
        run(old, int)


def test_an_idle_worker_returns():
    ready = []
    run_worker_loop_until_shutdown(
        address="tcp://127.0.0.1:0", secret=SECRET, idle_timeout=0.01, on_ready=ready.append
    )
    assert len(ready) == 1 and not ready[0].endswith(":0")


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"workers": []}, ValueError, "at least one"),
        ({"workers": "tcp://a:1"}, TypeError, "list"),
        ({"workers": ["nonsense"]}, ValueError, "no such channel type"),
        ({"workers": ["tcp://127.0.0.1:0"]}, ValueError, "port"),
        ({"workers": ["ipc://x"], "private_key": "key.pem"}, NotImplementedError, "both"),
        ({"workers": ["ipc://x"], "private_key": "k", "ca": "c"}, FileNotFoundError, "PEM"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, phrase):
    with pytest.raises(error, match=phrase):
        attach_to_workers(**options)


def test_the_transport_is_chosen_once_and_first(run_script):
    run_script(
        """
        import pytest
        from monarch.actor import ChannelTransport, enable_transport, this_host

        with pytest.raises(ValueError, match="no such channel type"):
            enable_transport("pigeon")
        enable_transport("tcp")
        enable_transport(ChannelTransport.TcpWithHostname)
        with pytest.raises(RuntimeError, match="Only one transport type"):
            enable_transport("ipc")
        this_host().spawn_procs().initialized.get()
        enable_transport("tcp")
        """
    )
    this_proc()
    with pytest.raises(RuntimeError, match="must be called before any other calls"):
        monarch.actor.enable_transport("tcp")
