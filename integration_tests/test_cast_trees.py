"""Casts down a tree of real agents, on hosts in network namespaces.

With a fan-out of 2, five hosts make a tree in which h1 relays for h2, and h3 for h4 and h5.
"""

import os
import sys
import textwrap

import pytest
from rigs.namespaces import Network

ENV = {**os.environ, "MONARCH_SECRET": "a secret for tests"}
HOSTS = 5

WORKER = """
from monarch.actor import run_worker_loop_forever
run_worker_loop_forever(address="tcp://*:7000", on_ready=lambda at: print(at, flush=True))
"""

PRELUDE = """
import asyncio, os, queue, random, signal, threading, psutil, pytest, monarch
from monarch._core.runtime import slot
from monarch.actor import *

class Node(Actor):
    def __init__(self):
        self.log = []

    @endpoint
    def note(self, number, padding=b""):
        self.log.append(number)
        return self.log

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint(explicit_response_port=True)
    def hand_on(self, port, other):
        other.answer.broadcast(port, current_rank().rank)

    @endpoint
    def answer(self, port, value):
        port.send(value)

def rank():
    return current_rank().rank

def agent():
    return next(p.pid for p in psutil.Process().parents() if p.name() == "monarch-agent")

def linked():
    return len(slot.runtime().links.open) - 1

failures = queue.SimpleQueue()
monarch.actor.unhandled_fault_hook = failures.put
monarch.configure(cast_fanout=2, host_timeout="2m")
hosts = attach_to_workers(workers=[f"tcp://h{n}:7000" for n in range(1, 6)])
procs = hosts.spawn_procs({"n": 2})
nodes = procs.spawn("node", Node)
EVERY = list(range(10))
"""


@pytest.fixture
def run(patience):
    with Network(HOSTS + 1) as net:
        pipes = {"stdout": -1, "text": True, "env": ENV}
        workers = [host.start([sys.executable, "-c", WORKER], **pipes) for host in net.hosts[1:]]
        for worker in workers:
            assert worker.stdout.readline()

        def run(program):
            text = PRELUDE + textwrap.dedent(program)
            client = net.hosts[0].start([sys.executable, "-c", text], stderr=-1, **pipes)
            _, errors = client.communicate(timeout=2 * patience)
            assert client.returncode == 0, errors
            return errors

        yield run


def test_every_adverb_takes_the_tree(run):
    errors = run("""
        assert nodes.run.call(rank).get().values() == EVERY
        assert sorted(each.get() for each in nodes.run.stream(rank)) == EVERY
        nodes.note.broadcast(1)
        assert nodes.note.call(2).get().values() == [[1, 2]] * 10
        with pytest.raises(ActorError, match=r"(?s)rank 7.*ZeroDivisionError"):
            nodes.run.call(lambda: 1 / (rank() - 7)).get()

        class Sleeper(Actor):
            @endpoint
            async def sleep(self, seconds, started):
                started.send(None)
                await asyncio.sleep(seconds)

        assert linked() == 0
        sleepers = procs.spawn("sleeper", Sleeper)
        port, started = Channel.open()
        sleeping = sleepers.sleep.call(3600, port)
        for _ in EVERY:
            started.recv().get()
        assert sleeping.cancel()
        sleepers.sleep.call(0, port).get()

        large = nodes.run.call(lambda: bytes([rank()]) * 100_000).get().values()
        assert large == [bytes([n]) * 100_000 for n in EVERY]
        assert nodes.hand_on.call(nodes.slice(hosts=2, n=0)).get().values() == EVERY
        sleepers.stop().get()
        with pytest.raises(SupervisionError, match="stopped"):
            sleepers.sleep.call(0, port).get()
        procs.stop().get()
        with pytest.raises(SupervisionError, match="stopped"):
            nodes.run.call(rank).get()
        assert failures.empty()
    """)
    assert not errors


def test_casts_and_direct_calls_stay_in_order_from_any_sender(run):
    run("""
        def mix(nodes):
            rng, meant = random.Random(0), [[] for _ in EVERY]
            flat = nodes.flatten("rank")
            for number in range(300):
                start = rng.choice([0, 0, 1, rng.randrange(10)])
                stop = rng.choice([10, 10, start + 1])
                view = flat.slice(rank=slice(start, stop)).note
                padding = bytes(rng.choice([0] * 20 + [20_000, 400_000]))
                rng.choice([view.broadcast, view.call])(number, padding)
                for log in meant[start:stop]:
                    log.append(number)
            assert nodes.note.call(-1).get().values() == [[*log, -1] for log in meant]

        mix(nodes)
        nodes.slice(hosts=3, n=1).run.call_one(mix, procs.spawn("others", Node)).get()
    """)


def test_a_killed_rank_fails_the_call_and_is_restarted(run):
    run("""
        nodes.note.broadcast(1)
        for _ in range(2):
            with pytest.raises(SupervisionError, match=r"(?s)rank 7.*SIGKILL"):
                nodes.run.call(lambda: rank() == 7 and os.kill(os.getpid(), 9)).get()
            assert failures.get().crashed_ranks == [7]
            nodes.restart().get()
        assert nodes.note.call(2).get().values() == [[1, 2]] * 7 + [[2]] + [[1, 2]] * 2

        nodes.run.broadcast(lambda: 1 / (rank() - 4))
        assert failures.get().crashed_ranks == [4]
        nodes.restart().get()
        assert nodes.run.call(rank).get().values() == EVERY
    """)


def test_a_killed_relay_cuts_off_no_other_host(run):
    run("""
        relay = psutil.Process(nodes.run.call(agent).get().item(hosts=2, n=0))
        relay.suspend()
        for number in range(20):
            nodes.note.broadcast(number)
        replies = list(nodes.run.stream(rank))
        relay.kill()
        errors = [reply.exception() for reply in replies if reply.exception()]
        assert len(errors) == 2 and all("h3" in str(error) for error in errors)
        assert sorted(r.get() for r in replies if not r.exception()) == [0, 1, 2, 3, 6, 7, 8, 9]
        assert {*failures.get().crashed_ranks, *failures.get().crashed_ranks} == {4, 5}
        nodes.note.broadcast(20)
        for survivors in (slice(0, 2), slice(3, 5)):
            logs = nodes.slice(hosts=survivors).note.call(21).get().values()
            assert logs == [list(range(22))] * 4
    """)


def test_a_deadlock_through_a_tree_is_found(run):
    run("""
        monarch.configure(deadlock_timeout="200ms")
        stuck = hosts.spawn_procs({"n": 2}).spawn("stuck", Node)
        with pytest.raises(ActorError, match="Deadlock"):
            stuck.run.call(lambda: rank() == 3 and stuck.run.call(rank).get()).get()
    """)


def test_tensors_work_through_a_tree(run):
    run("""
        import torch

        mesh = hosts.spawn_procs()
        monarch.configure(cast_fanout=1)
        with mesh.activate():
            total = (torch.ones(3) * (mesh.rank_tensor("hosts") + 1)).reduce("hosts", "sum")
            assert total.tolist() == [15, 15, 15]
    """)
