import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from monarch.actor import Actor, ProcMesh, endpoint
from monarch.allocator import (
    AllocConstraints,
    AllocSpec,
    RemoteAllocator,
    RemoteAllocInitializer,
    StaticRemoteAllocInitializer,
)
from monarch.config import configured

DAEMON = str(Path(sys.executable).with_name("process_allocator"))


@contextlib.contextmanager
def daemon(*arguments, **env):
    command = [DAEMON, *map(str, arguments)]
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child.stdout.readline().removeprefix("listening on ").strip()
        finally:
            child.terminate()


@pytest.fixture(scope="module")
def addresses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONARCH_SECRET", os.urandom(16).hex())
        with (
            daemon("--addr=tcp!127.0.0.1:0", DAEMON="a") as a,
            daemon("--addr=127.0.0.1:0", DAEMON="b") as b,
        ):
            yield [a.replace("://", "!"), b]


def allocate(initializer, labels=None, **dims):
    spec = AllocSpec(AllocConstraints(labels), **dims)
    return RemoteAllocator("world", initializer).allocate(spec).get()


def daemons_of(alloc):
    class Probe(Actor):
        @endpoint
        def daemon(self):
            return os.environ["DAEMON"]

    procs = ProcMesh.from_alloc(alloc).get()
    try:
        return procs.sizes, "".join(procs.spawn("probe", Probe).daemon.call().get().values())
    finally:
        procs.stop().get()


@pytest.mark.parametrize(
    ("dims", "placed"),
    [
        ({"host": 2, "gpu": 2}, "aabb"),
        ({"replica": 1, "hosts": 2, "gpus": 1}, "ab"),
        ({"hosts": 2}, "aa"),
    ],
)
def test_the_last_dimension_is_procs_per_host(addresses, dims, placed):
    assert daemons_of(allocate(StaticRemoteAllocInitializer(*addresses), **dims)) == (dims, placed)


def test_labels_reach_the_initializer_and_its_errors_the_caller(addresses):
    class ByLabel(RemoteAllocInitializer):
        async def initialize_alloc(self, match_labels):
            return {"second": addresses[1:], "none": []}[match_labels["pool"]]

    assert daemons_of(allocate(ByLabel(), {"pool": "second"}, gpus=1))[1] == "b"
    with pytest.raises(RuntimeError, match="initializer must return non-empty list of addresses"):
        allocate(ByLabel(), {"pool": "none"}, gpus=1)
    with pytest.raises(RuntimeError, match="KeyError: 'other'"):
        allocate(ByLabel(), {"pool": "other"}, gpus=1)
    with pytest.raises(RuntimeError, match="needs 2 hosts, but the initializer gave 1"):
        allocate(ByLabel(), {"pool": "second"}, hosts=2, gpus=1)
    with pytest.raises(RuntimeError, match="no such channel type"):
        allocate(StaticRemoteAllocInitializer("carrier!pigeon"), gpus=1)


def test_a_dead_address_fails_when_the_procs_are_wanted(addresses):
    address = f"unix!@absent-{os.urandom(8).hex()}"
    alloc = allocate(StaticRemoteAllocInitializer(address), gpus=1)
    with (
        configured(host_spawn_ready_timeout="1s"),
        pytest.raises(RuntimeError, match="no process has ever been allocated.*absent"),
    ):
        ProcMesh.from_alloc(alloc).get()


def test_the_daemon_runs_its_program_for_each_proc(addresses, tmp_path):
    program = tmp_path / "my program"
    program.write_text(f'#!/bin/sh\nDAEMON=p exec "{sys.executable}" -m monarch.bootstrap_main\n')
    program.chmod(0o755)
    with daemon("--addr=tcp!127.0.0.1:0", "--program", program) as address:
        assert daemons_of(allocate(StaticRemoteAllocInitializer(address), gpus=2))[1] == "pp"


def test_a_proc_that_fails_to_start_says_why(addresses):
    with daemon(
        "--addr=tcp!127.0.0.1:0", MONARCH_ERROR_DURING_BOOTSTRAP_FOR_TESTING="1"
    ) as address:
        alloc = allocate(StaticRemoteAllocInitializer(address), gpus=1)
        with pytest.raises(RuntimeError, match="Error during bootstrap for testing"):
            ProcMesh.from_alloc(alloc).get()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--timeout-sec=0.1"], 0, ""),
        (["--program=no-such-program"], 2, "not an executable"),
        (["--addr=carrier!pigeon"], 1, "no such channel type"),
    ],
)
def test_how_the_daemon_exits(addresses, arguments, code, message, patience):
    command = [DAEMON, "--addr=tcp!127.0.0.1:0", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=patience)
    assert done.returncode == code and message in done.stderr, done.stderr
