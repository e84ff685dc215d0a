"""One-sided transfers between hosts in network namespaces, and the example that uses them."""

import os
import subprocess
import sys
from pathlib import Path

from rigs.namespaces import Network

ENV = {**os.environ, "MONARCH_SECRET": "a secret for tests"}
EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "rl.py"

WORKER = """
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(address="tcp://*:7000", on_ready=lambda at: print(at, flush=True))
"""

CLIENT = """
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


def test_bytes_cross_three_hosts():
    with Network(3) as net:
        workers = [
            host.start([sys.executable, "-c", WORKER], stdout=subprocess.PIPE, env=ENV)
            for host in net.hosts[1:]
        ]
        assert all(worker.stdout.readline() for worker in workers)
        done = net.hosts[0].run([sys.executable, "-c", CLIENT], env=ENV)
    assert done.stdout.splitlines() == ["tcp tcp", "tcp True", "True"]


def test_rl_example_learns(run_script):
    """The run is seeded. Guessing earns 0.1, and no answer that ignores the digits beats 0.19."""
    lines = run_script(EXAMPLE.read_text(), timeout=250).stdout.splitlines()
    rewards = [float(line.split()[-1]) for line in lines if line.startswith("round")]
    assert rewards[0] < 0.25
    assert rewards[-1] > 0.5
