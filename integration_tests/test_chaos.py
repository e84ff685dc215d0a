"""Kill and restart random ranks under mixed traffic.

Every call must end in a result or an error. Each incarnation checks that a
sender's messages arrive in order, once, and with no gap.
"""

import os
import queue
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import monarch.actor
from monarch.actor import Actor, SupervisionError, current_rank, endpoint, this_host

RANKS = 4
SENDERS = 3


class Checker(Actor):
    def __init__(self):
        self.rank = current_rank().rank
        self.last = {}
        self.problems = []

    @endpoint
    def take(self, sender, numbers, payload):
        number = numbers[self.rank]
        if self.last.setdefault(sender, number - 1) != number - 1:
            self.problems.append(f"{sender} sent {number} after {self.last[sender]}")
        if not (payload == sender).all():
            self.problems.append(f"{sender} sent other bytes")
        self.last[sender] = number
        return self.rank, number, self.problems

    @endpoint
    def pid(self):
        return os.getpid()


def send_until(over, sender, seed, actors, patience):
    rng = random.Random(seed)
    numbers, results = [0] * RANKS, 0
    while True:
        last_round = over.is_set()
        waiting = []
        for _ in range(8):
            start = rng.randrange(RANKS)
            ranks = range(start, rng.randint(start + 1, RANKS))
            view = actors.slice(n=slice(ranks.start, ranks.stop))
            for rank in ranks:
                numbers[rank] += 1
            payload = numpy.full(rng.choice([1, 1, 100, 300_000]), sender, numpy.int32)
            if rng.random() < 0.3:
                view.take.broadcast(sender, numbers, payload)
            else:
                expected = [(rank, numbers[rank], []) for rank in ranks]
                waiting.append((view.take.call(sender, numbers, payload), expected))
        for future, expected in waiting:
            try:
                assert future.get(patience).values() == expected
                results += 1
            except SupervisionError:
                assert not last_round
        if last_round:
            return results


@pytest.mark.parametrize(
    "kills", [10, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_nothing_is_duplicated_reordered_or_lost_unreported(kills, monkeypatch, patience):
    failures = queue.SimpleQueue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", failures.put)
    rng, over = random.Random(0), threading.Event()
    with this_host().spawn_procs({"n": RANKS}) as procs, ThreadPoolExecutor(SENDERS) as pool:
        actors = procs.spawn("checker", Checker)
        senders = [pool.submit(send_until, over, i, i, actors, patience) for i in range(SENDERS)]
        try:
            for _ in range(kills):
                rank = rng.randrange(RANKS)
                os.kill(actors.slice(n=rank).pid.call_one().get(patience), signal.SIGKILL)
                assert failures.get(timeout=patience).crashed_ranks == [rank]
                actors.restart().get(patience)
        finally:
            over.set()
        assert all(sender.result() > 0 for sender in senders)
    assert failures.empty()
