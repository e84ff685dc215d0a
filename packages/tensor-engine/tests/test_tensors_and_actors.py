"""Distributed tensors in actor messages, and meshes whose processes die."""

import asyncio
import os
import signal

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch import DeviceException, RemoteException, inspect, remote
from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    as_endpoint,
    current_rank,
    endpoint,
    local_proc_mesh,
    this_host,
)
from monarch.actor.extension import Shape
from monarch.tensor_engine._worker import service

PATIENCE = 120


class Adder(Actor):
    def __init__(self, base=0):
        self.base, self.seen = base, []

    @endpoint
    def note(self, value):
        self.seen.append(float(value + self.base))
        return list(self.seen)

    @endpoint
    def fill(self, holder):
        holder["x"].fill_(current_rank().rank + 5)

    @endpoint(propagate=lambda x: {"sum": torch.empty_like(x)})
    def add(self, amount, x):
        if amount < 0 and current_rank().rank == 1:
            raise ValueError("negative amount")
        return {"sum": x + amount + self.base}

    def plain(self):
        return torch.tensor([1.0 + current_rank().rank])


class AsyncAdder(Actor):
    @endpoint(propagate=torch.empty_like)
    async def double(self, x):
        await asyncio.sleep(0)
        return x * 2


@pytest.fixture(scope="module", params=["processes", "in-process"])
def started(request):
    if request.param == "processes":
        procs = this_host().spawn_procs({"gpus": 2})
    else:
        procs = local_proc_mesh(gpus=2)
    yield procs
    monarch.tensor_engine.spawn_tensor_engine(procs).exit()
    procs.stop().get(PATIENCE)


@pytest.fixture
def procs(started):
    with started.activate():
        yield started


def shards(tensor):
    return remote(lambda x: x.tolist()).call(tensor).get(PATIENCE).values()


def test_messages_keep_order_with_the_stream_and_each_other(procs):
    x = procs.rank_tensor("gpus") * 1.0
    adders = procs.spawn("adders", Adder, x * 100)
    for _ in range(2):
        adders.note.broadcast(x)
        adders.note.broadcast(7)
        x += 1
    assert adders.note.call(x).get(PATIENCE).values() == [
        [0, 7, 1, 7, 2],
        [101, 107, 102, 107, 103],
    ]


def test_the_stream_sees_what_an_endpoint_writes(procs):
    x = torch.zeros(1)
    procs.spawn("fillers", Adder).fill.broadcast({"x": x})
    assert shards(x + 1) == [[6], [7]]


def test_actors_on_part_of_the_mesh_get_their_own_shards(procs):
    second = procs.slice(gpus=1)
    adder = second.spawn("second", Adder)
    assert adder.note.call_one(procs.rank_tensor("gpus")).get(PATIENCE) == [1]
    with procs.slice(gpus=0).activate(), pytest.raises(ValueError, match="located on the same pro"):
        adder.note.call(torch.ones(()))


def test_rref(procs):
    adders, x = procs.spawn("adders", Adder), torch.ones(2)
    assert shards(adders.add.rref(2, x)["sum"].reduce("gpus")) == [[6, 6]] * 2
    assert shards(as_endpoint(adders.plain, propagate=lambda: torch.empty(1)).rref()) == [[1], [2]]
    assert shards(procs.spawn("async", AsyncAdder).double.rref(x)) == [[2, 2]] * 2
    with pytest.raises(NotImplementedError, match="Cached propagation is not implemented for act"):
        adders.note.rref(x)


def test_failures_cross_between_actors_and_tensors(procs):
    adders = procs.spawn("adders", Adder)
    spoiled = adders.add.rref(-1, torch.ones(()))["sum"]
    with pytest.raises(ActorError, match="negative amount"):
        adders.note.call(spoiled).get(PATIENCE)
    with pytest.raises(RemoteException, match="negative amount"):
        inspect(adders.add.rref(1, spoiled)["sum"])
    assert shards(adders.add.rref(1, torch.ones(()))["sum"]) == [2, 2]


def test_a_stopped_actor_does_not_hold_up_the_stream(procs):
    adders = procs.spawn("stopped", Adder)
    adders.stop().get(PATIENCE)
    with pytest.raises(RemoteException, match="stopped or failed before it answered"):
        inspect(adders.add.rref(1, torch.ones(()))["sum"])


class Controller(Actor):
    @endpoint
    def total(self):
        with monarch.local_mesh(gpus_per_host=2) as mesh, mesh.activate():
            return inspect((mesh.rank("gpu") + 1).reduce("gpu")).item()


def test_the_controller_may_be_an_actor():
    with this_host().spawn_procs() as procs:
        assert procs.spawn("controller", Controller).total.call_one().get(PATIENCE) == 3


def test_a_death_in_a_collective_frees_the_survivors():
    def last_rank_stalls(x, group, entered):
        dist.barrier(group)
        if dist.get_rank(group) == 2:
            entered.send(os.getpid())
            signal.sigwait([signal.SIGUSR2])
        dist.all_reduce(x, group=group)

    # A classic mesh, so that the death cannot interrupt this test before a fetch reports it.
    procs = monarch.actor.proc_mesh(gpus=3)
    mesh = monarch.tensor_engine.spawn_tensor_engine(procs).slice(hosts=0)
    port, entered = Channel.open()
    with mesh.activate():
        x = torch.ones(1)
        stall = remote(last_rank_stalls, propagate=lambda x, *_: x.add_(1) is None)
        stall(x, mesh.process_group("gpus"), port)
        pending = monarch.fetch_shard(torch.ones(1).reduce("gpus"))
    survivors = mesh.slice(gpus=slice(0, 2))
    moved = x.slice_mesh(gpus=0).to_mesh(survivors)
    os.kill(entered.recv().get(PATIENCE), signal.SIGKILL)
    with pytest.raises(DeviceException, match="SIGKILL"):
        pending.result(PATIENCE)
    with pytest.raises(DeviceException, match="Rank 2"):
        monarch.fetch_shard(moved).result(PATIENCE)
    with survivors.activate():
        assert shards(torch.ones(1).reduce("gpus")) == [[2], [2]]
    mesh.exit()
    procs.stop().get(PATIENCE)


@pytest.mark.parametrize(
    ("hosts", "network", "expected"),
    [
        (("tcp://10.0.0.1:7",), "elsewhere", "127.0.0.1"),
        (("tcp://10.0.0.1:7", "tcp://node2:7@tcp://0.0.0.0:7"), "elsewhere", "node2"),
        (("ipc://a", "tcp://127.0.0.1:9"), service.network_identity(), "127.0.0.1"),
        (("tcp://127.0.0.1:8", "tcp://127.0.0.1:9"), "elsewhere", None),
    ],
    ids=["one host", "named hosts", "one machine", "tunnels"],
)
def test_collectives_listen_only_where_peers_can_reach(hosts, network, expected):
    plan = service.Plan(b"", Shape.of({"hosts": len(hosts)}), hosts, False, False, network)
    assert service.place(plan, len(hosts) - 1).interface == expected
