"""One-sided transfers between hosts in network namespaces, and the example that uses them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from rigs.namespaces import Network

from monarch.transport import nixl_package

ENV = {**os.environ, "MONARCH_SECRET": "a secret for tests", "UCX_TCP_BRIDGE_ENABLE": "y"}
EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "rl.py"

WORKER = """
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(address="tcp://*:7000", on_ready=lambda at: print(at, flush=True))
"""

SETUP = """
import random
from monarch.actor import Actor, attach_to_workers, endpoint
from monarch.rdma import RDMABuffer, TransferError

class Node(Actor):
    @endpoint
    def expose(self, size):
        return RDMABuffer(bytearray(size))

    @endpoint
    def copy(self, source, target):
        data = bytearray(source.size())
        source.read_into(data).get()
        target.write_from(data).get()
        return source.backend, target.backend

procs = attach_to_workers(workers=["tcp://h1:7000", "tcp://h2:7000"]).spawn_procs()
nodes = procs.spawn("node", Node)
"""

ROUND_TRIP = """
data = random.Random(0).randbytes((20 << 20) + 1)
theirs = nodes.slice(hosts=0).expose.call_one(len(data)).get()
print(*nodes.slice(hosts=1).copy.call_one(RDMABuffer(data), theirs).get())
copy = bytearray(len(data))
theirs.read_into(copy).get()
print(theirs.backend, copy == data)
procs.stop().get()
try:
    theirs.read_into(copy).get()
except TransferError as error:
    print("owner" in str(error))
"""


PARTITION = """
import monarch.actor
monarch.actor.unhandled_fault_hook = lambda failure: None
theirs = nodes.slice(hosts=0).expose.call_one(100).get()
theirs.read_into(bytearray(100)).get()
input("ready\\n")
try:
    theirs.read_into(bytearray(100), timeout=None).get()
except TransferError as error:
    print("owner" in str(error))
"""


@contextmanager
def three_hosts():
    with Network(3) as net:
        workers = [
            host.start([sys.executable, "-c", WORKER], stdout=subprocess.PIPE, env=ENV)
            for host in net.hosts[1:]
        ]
        assert all(worker.stdout.readline() for worker in workers)
        yield net


@pytest.mark.parametrize(("paths", "way"), [("", "tcp"), ("nixl", "nixl")])
def test_bytes_cross_three_hosts(paths, way):
    if way == "nixl" and not nixl_package():
        pytest.skip("needs NIXL: install the `nixl` extra")
    # Without the second setting, a machine with an RDMA adapter would not choose TCP.
    choose = f"import monarch; monarch.configure(rdma_paths={paths!r}, rdma_disable_ibverbs=True)"
    with three_hosts() as net:
        if way == "nixl":  # UCX finds interfaces in /sys, which shows those of whoever mounted it.
            for host in net.hosts:
                host.run(["mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys"])
        done = net.hosts[0].run([sys.executable, "-c", choose + SETUP + ROUND_TRIP], env=ENV)
    assert done.stdout.splitlines() == [f"{way} {way}", f"{way} True", "True"]


@pytest.mark.slow
def test_partition_ends_a_transfer_that_has_no_timeout(patience):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with three_hosts() as net:
        client = net.hosts[0].start([sys.executable, "-c", SETUP + PARTITION], env=ENV, **pipes)
        assert client.stdout.readline() == "ready\n"
        net.partition(net.hosts[0], net.hosts[1])
        assert client.communicate("\n", timeout=patience)[0] == "True\n"


def test_rl_example_learns(run_script):
    """The run is seeded. Guessing earns 0.1, and no answer that ignores the digits beats 0.19."""
    lines = run_script(EXAMPLE.read_text(), timeout=250).stdout.splitlines()
    rewards = [float(line.split()[-1]) for line in lines if line.startswith("round")]
    assert rewards[0] < 0.25
    assert rewards[-1] > 0.5
