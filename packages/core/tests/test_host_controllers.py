"""Finding a running controller from another process, and looking inside it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from monarch.actor import extension, get_or_spawn_controller

PATIENCE = 120

PROGRAM = """
import os, sys
from monarch.actor import *

class Nest(Actor):
    @endpoint
    def nest(self):
        this_host().spawn_procs(name="nested").initialized.get()

    @endpoint
    def pid(self):
        return os.getpid()

address = ChannelAddr.any(ChannelTransport.Unix)
start_worker_loop_forever(address=address)
far = attach_to_workers(workers=[address]).spawn_procs({"gpus": 2}, name="far")
far.spawn("nest", Nest).slice(gpus=0).nest.call().get()
this_host().spawn_procs(name="near").initialized.get()
this_host().spawn_procs(name="gone").stop().get()
far.initialized.get()
get_or_spawn_controller("service", Nest).get()
print("ready", flush=True)
sys.stdin.read()
"""


def find(pid):
    return [controller for controller in extension.live_controllers() if controller.pid == pid]


@pytest.fixture(scope="module")
def controller():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PROGRAM, "an argument"], **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        (found,) = find(process.pid)
        yield found
    with pytest.raises(ConnectionError, match="has ended"):
        found.procs()
    assert not find(process.pid)


def test_a_controller_is_described(controller):
    assert controller.argv[-1] == "an argument" and controller.cwd == os.getcwd()
    assert psutil.boot_time() - 1 < controller.started <= time.time()


def test_procs_are_listed_while_the_controller_is_stuck(controller):
    os.kill(controller.pid, signal.SIGSTOP)
    try:
        procs = controller.procs(PATIENCE)
        os.waitid(os.P_PID, controller.pid, os.WSTOPPED)
        with pytest.raises(TimeoutError):
            controller.run(int, timeout=0.01)
    finally:
        os.kill(controller.pid, signal.SIGCONT)
    assert [(proc.mesh, proc.coords) for proc in procs] == [
        ("far", {"hosts": 0, "gpus": 0}),
        ("far", {"hosts": 0, "gpus": 1}),
        ("near", {}),
        ("nested", {}),
    ]
    assert all(proc.memory > 0 and psutil.pid_exists(proc.pid) for proc in procs)


def test_a_function_runs_in_the_controller_and_reaches_its_services(controller):
    def call_service():
        return (
            get_or_spawn_controller("service", sys.modules["__main__"].Nest)
            .get()
            .pid.call_one()
            .get()
        )

    assert controller.run(call_service) == controller.pid
    assert controller.run(bytes, 1 << 21) == bytes(1 << 21)
    with pytest.raises(ZeroDivisionError):
        controller.run(divmod, 1, 0)
    with pytest.raises(TypeError, match="pickle"):
        controller.run(lambda: __import__("threading").Lock())


def test_live_meshes_can_be_used(controller):
    def visit():
        nest = sys.modules["__main__"].Nest
        meshes = extension.live_proc_meshes().get()
        calls = [extension.spawn_service(mesh, "visit", nest).pid.call() for mesh in meshes]
        helper = extension.host_named(extension.live_procs().get()[0].address[0]).spawn_procs()
        helper.initialized.get()
        helper.stop().get()
        return sorted(pid for call in calls for pid in call.get().values())

    assert controller.run(visit) == sorted(proc.pid for proc in controller.procs(PATIENCE))
