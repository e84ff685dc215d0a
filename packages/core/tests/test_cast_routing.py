"""The routing of casts, on a cluster without sockets: order, repairs, back-pressure and scale."""

import pickle
import random

import pytest
from cast_model import CLIENT, Cluster, Echo, Outcomes

from monarch._core import settings
from monarch._core.casts.branches import count_below
from monarch._core.casts.inbound import LARGEST_ANSWER
from monarch._core.casts.sender import LARGEST_CAST
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.runtime import link
from monarch._core.runtime.link import Loss
from monarch._core.shape import Shape, Slice


@pytest.fixture
def fanout(monkeypatch):
    return lambda value: monkeypatch.setitem(settings._values, "cast_fanout", value)


def any_view(rng, shape):
    """Return the whole of `shape`, one rank, or a strided slice that may be transposed."""
    kind = rng.random()
    if kind < 0.3:
        return shape
    if kind < 0.6:
        return Shape([], Slice(rng.randrange(len(shape)), [], []))
    offset, dims = 0, []
    for size, stride in zip(shape.ndslice.sizes, shape.ndslice.strides, strict=True):
        start = rng.randrange(size) // 2
        kept = range(start, rng.randint(max(start + 1, size // 2), size), rng.choice([1, 1, 2]))
        offset += start * stride
        dims.append((len(kept), kept.step * stride))
    rng.shuffle(dims)
    return Shape(["a", "b"], Slice(offset, *zip(*dims, strict=True)))


def test_ranks_are_counted_without_being_listed():
    rng = random.Random(0)
    for _ in range(200):
        view = any_view(rng, Shape.of({"hosts": 7, "gpus": 5})).ndslice
        for limit in range(37):
            expected = sum(rank < limit for rank in view)
            assert count_below((view.offset, view.sizes, view.strides), limit) == expected


def disturb(rng, cluster):
    hosts = cluster.placement.hosts
    rank = rng.randrange(len(cluster.procs))
    match rng.randrange(4):
        case 0:
            cluster.kill_host(rng.choice(hosts))
        case 1:
            cluster.kill_proc(cluster.procs[rank])
        case 2:
            for _ in range(5):
                cluster.partition(*rng.sample(hosts, 2))
        case 3:
            for rank, proc in enumerate(cluster.procs):
                if proc in cluster.client.heard_of and proc.agent.alive:
                    cluster.restart(rank)


@pytest.mark.parametrize("faults", [0, 0.08])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.slow)]
)
def test_order_holds_across_casts_slices_and_direct_calls(monkeypatch, fanout, seeds, faults):
    for seed in seeds:
        rng = random.Random(seed)
        fanout(rng.choice([1, 2, 3]))
        cluster = Cluster(monkeypatch, rng.randint(5, 14), 3, seed)
        meant = {}
        calls = []
        for number in range(60):
            view = any_view(rng, cluster.shape)
            width = rng.choice([1] * 18 + [LARGEST_ANSWER + 1, LARGEST_CAST + 1])
            body = b"%d" % number + b" " * width
            procs = [cluster.procs[rank] for rank in view.ranks()]
            for proc in procs:
                meant.setdefault(proc, []).append(number)
            if rng.random() < 0.5:
                cluster.cast(view, body)
            else:
                calls.append((procs, body, cluster.cast(view, body, Outcomes())))
            for _ in range(rng.choice([0, 0, 3, 20, 200])):
                cluster.net.step()
            if rng.random() < faults:
                disturb(rng, cluster)
        cluster.net.settle()

        for proc in {*meant, *cluster.procs}:
            expected = meant.get(proc, [])
            assert proc.log == (expected[: len(proc.log)] if proc.death else expected), seed
        for procs, body, outcomes in calls:
            assert len(outcomes) == len(procs), seed
            for rank, proc in enumerate(procs):
                is_lost = proc.death and isinstance(outcomes[rank], Loss)
                assert is_lost or outcomes[rank] == body, seed


def test_a_cast_on_its_way_never_reaches_a_restarted_rank(monkeypatch):
    cluster = Cluster(monkeypatch, 10, 4)
    early = cluster.cast(cluster.shape, b"1", Outcomes())
    old = cluster.procs[39]
    old.death = ("killed", False)
    cluster.client.hear_of(old)
    cluster.restart(39)
    late = cluster.cast(cluster.shape, b"2", Outcomes())
    cluster.net.settle()
    assert cluster.procs[39].log == [2] and cluster.procs[38].log == [1, 2]
    assert isinstance(early[39], Loss) and late[39] == b"2"


def test_workers_that_cannot_reach_each_other_are_served_by_the_root(monkeypatch, fanout):
    fanout(2)
    cluster = Cluster(monkeypatch, 12, 1)
    hosts = cluster.placement.hosts
    cluster.partitions = [{one, other} for one in hosts for other in hosts if one != other]
    outcomes = cluster.cast(cluster.shape, b"1", Outcomes())
    cluster.net.settle()
    assert outcomes == dict.fromkeys(range(12), b"1")


def test_a_slow_rank_holds_back_the_sender_and_not_the_other_replies(monkeypatch):
    monkeypatch.setitem(settings._values, "max_pending_bytes", 1 << 20)
    cluster = Cluster(monkeypatch, 10, 4)
    slow = cluster.procs[17]
    slow.is_busy = True
    outcomes = cluster.cast(cluster.shape, b"0", Outcomes())
    cluster.net.settle()
    assert outcomes.keys() == set(range(40)) - {17}

    backlogs = []

    def catch_up(room, timeout):
        cluster.net.settle()
        assert not room.done()
        backlogs.append(sum(len(frame[6]) for _, frame in slow.unread))
        slow.work()
        cluster.net.settle()
        assert room.done()

    monkeypatch.setattr(link.Settable, "_block", catch_up)
    for number in range(1, 100):
        cluster.cast(cluster.shape, b"%d" % number + b" " * 50_000)
    assert len(backlogs) == 4 and max(backlogs) < (1 << 20) + 51_000
    cluster.net.settle()
    slow.work()
    cluster.net.settle()
    assert slow.log == list(range(100))
    (root,) = cluster.agents[CLIENT[0]].casts._roots.values()
    assert sum(len(cast.body) for cast in root._unfinished.values()) <= link.CREDIT_STEP
    for host in cluster.placement.hosts:
        (relay,) = cluster.agents[host].casts._relays.values()
        assert not relay.leaves._records and not relay._gathers


def test_a_mesh_of_100_000_ranks_costs_each_node_its_fanout(monkeypatch):
    fanout = settings.get("cast_fanout")
    cluster = Cluster(monkeypatch, 12_500, 8, proc=Echo)
    net, client = cluster.net, cluster.client
    outcomes = cluster.cast(cluster.shape, b"7", Outcomes())
    net.settle()
    assert outcomes == dict.fromkeys(range(100_000), b"7")
    assert net.sent[client, "up"] == 3  # The host list, the call, and that it has finished.
    assert net.sent[client, "down"] <= fanout

    net.sent.clear()
    part = Shape(["hosts", "gpus"], Slice(8 * 100 + 3, [1200, 2], [80, 4]))
    monkeypatch.setattr(Slice, "tolist", None)  # Nobody may list the ranks.
    cluster.cast(part, b"8")
    net.settle()
    assert net.sent[client, "up"] == 1 and not client.links.open
    frames = dict.fromkeys(cluster.agents, 0)
    for (source, _), count in net.sent.items():
        if source in frames:
            frames[source] += count
    assert max(frames.values()) <= fanout
    reached = [rank for rank, proc in enumerate(cluster.procs) if proc.received == 2]
    assert reached == [part.rank_at(rank) for rank in range(2400)]

    reference = pickle.dumps(ProcMesh(cluster.placement, cluster.shape, False).slice(gpus=3))
    assert len(reference) < 50 * 12_500
