"""Hosts in network namespaces: partitions that heal, and partitions that do not."""

import os
import subprocess
import sys
import time

import pytest
from rigs.namespaces import Network

PATIENCE = 120
ENV = {**os.environ, "MONARCH_SECRET": "a secret for tests"}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": ENV}

WORKER = """
import sys
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(address="tcp://*:7000", on_ready=lambda at: print(at, flush=True))
"""

# Evaluates each line that the test sends, and prints the outcome.
CLIENT = """
import socket, sys, monarch
from monarch.actor import Actor, attach_to_workers, endpoint

class Node(Actor):
    count = 0

    @endpoint
    def step(self):
        self.count += 1
        return socket.gethostname(), self.count

    @endpoint
    def relay(self, other):
        return other.step.call_one().get()

monarch.actor.unhandled_fault_hook = lambda failure: None
monarch.configure(host_timeout=sys.argv[1])
nodes = attach_to_workers(workers=sys.argv[2:]).spawn_procs().spawn("node", Node)
one, two = nodes.slice(hosts=0), nodes.slice(hosts=1)
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print(repr(f"{type(error).__name__}: {error}"), flush=True)
"""


@pytest.fixture
def net():
    with Network(3) as network:
        workers = [
            host.start([sys.executable, "-c", WORKER], **PIPES) for host in network.hosts[1:]
        ]
        for worker, host in zip(workers, network.hosts[1:], strict=True):
            assert worker.stdout.readline() == f"tcp://{host.name}:7000\n"
        yield network


def connect(net, host_timeout, addresses=("tcp://h1:7000", "tcp://h2:7000")):
    client = net.hosts[0].start([sys.executable, "-c", CLIENT, host_timeout, *addresses], **PIPES)

    def evaluate(line):
        print(line, file=client.stdin, flush=True)
        return eval(client.stdout.readline())

    assert evaluate("nodes.step.call().get().values()") == [("h1", 1), ("h2", 1)]
    assert evaluate("one.relay.call_one(two).get()") == ("h2", 2)
    return evaluate


def test_hosts_are_reached_by_ipv4_and_ipv6_address(net):
    if not net.has_ipv6:
        pytest.skip("this machine has no IPv6")
    connect(net, "2m", [f"tcp!{net.hosts[1].ip}:7000", f"tcp://[{net.hosts[2].ipv6}]:7000"])


def check_healing(net, host_timeout, seconds):
    evaluate = connect(net, host_timeout)
    h0, h1, h2 = net.hosts
    net.partition(h0, h2)
    net.partition(h1, h2)
    assert evaluate("len(calls := [two.step.call_one() for _ in range(20)])") == 20
    assert evaluate("(relayed := one.relay.call_one(two)) is None") is False
    assert evaluate(f"calls[0].get({seconds})").startswith("TimeoutError")
    net.heal(h0, h2)
    net.heal(h1, h2)
    counts = evaluate("[call.get()[1] for call in calls]")
    assert counts == sorted(counts)
    assert sorted([*counts, evaluate("relayed.get()[1]")]) == list(range(3, 24))


def test_a_partition_that_heals_loses_nothing(net):
    check_healing(net, "2m", 0.5)


@pytest.mark.slow
def test_a_partition_that_outlasts_tcps_early_retries_loses_nothing(net):
    check_healing(net, "10s", 7)


def test_a_host_that_stays_cut_off_is_reported_and_ends_its_procs(net):
    evaluate = connect(net, "5s")
    h0, _, h2 = net.hosts
    net.partition(h0, h2)
    error = evaluate("two.step.call_one().get()")
    assert error.startswith("SupervisionError") and "tcp://h2:7000 was lost" in error
    assert "no heartbeat for 5 s" in error
    assert evaluate("one.step.call_one().get()") == ("h1", 2)
    deadline = time.monotonic() + PATIENCE
    while len(h2.pids()) > 2:  # The worker and its agent.
        assert time.monotonic() < deadline
        time.sleep(0.05)
    net.heal(h0, h2)
    connect(net, "2m")


def test_a_partition_between_workers_fails_only_the_calls_that_cross_it(net):
    evaluate = connect(net, "5s")
    net.partition(*net.hosts[1:])
    error = evaluate("one.relay.call_one(two).get()")
    assert "tcp://h2:7000 was lost to host h1" in error and "no heartbeat" in error
    assert evaluate("nodes.step.call().get().values()") == [("h1", 2), ("h2", 3)]
