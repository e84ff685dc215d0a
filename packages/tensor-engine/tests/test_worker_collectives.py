"""Process groups, odd reductions and the interpreter's limits, with three ranks on threads."""

import threading

import pytest
import torch
import torch.distributed as dist
from in_process import InProcessBackend

import monarch
from monarch import RemoteException, inspect, remote
from monarch.actor.extension import Shape
from monarch.common.process_group import SingleControllerProcessGroupWrapper
from monarch.tensor_engine import connect
from monarch.tensor_engine._worker import hub
from monarch.worker import _testing_function as wrappers

PATIENCE = 120
GATES = {}

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


@pytest.fixture
def mesh():
    mesh = connect(InProcessBackend(Shape.of({"gpu": 3})))
    with mesh.activate():
        yield mesh
    mesh.exit()
    assert not dist.is_initialized()


def shards(tensor):
    return remote(lambda x: x.tolist()).call(tensor).get(PATIENCE).values()


def test_every_collective(mesh):
    group, rank = mesh.process_group("gpu"), mesh.rank("gpu")

    def row():
        return torch.arange(3.0) + 10 * rank

    def pieces():
        return [torch.zeros(1) for _ in range(3)]

    own, gathered = row()[:1], [[0, 10, 20]] * 3
    assert shards(wrappers.all_reduce(row(), dist.ReduceOp.AVG, group)) == [[10, 11, 12]] * 3
    assert shards(wrappers.reduce(row(), dst=2, group=group))[2] == [30, 33, 36]
    assert shards(wrappers.broadcast(row(), src=1, group=group)) == [[10, 11, 12]] * 3
    assert shards(torch.cat(wrappers.all_gather(pieces(), own, group=group))) == gathered
    assert shards(wrappers.all_gather_into_tensor(torch.zeros(3), own, group)) == gathered
    stacked = wrappers.all_gather_into_tensor(torch.zeros(3, 3), row(), group)
    assert shards(stacked[:, 0]) == gathered
    assert shards(torch.cat(wrappers.gather(own, pieces(), dst=1, group=group)))[1] == gathered[0]
    dealt = wrappers.scatter(torch.zeros(1), list(row().split(1)), group_src=2, group=group)
    assert shards(dealt) == [[20], [21], [22]]
    sums = [[30], [33], [36]]
    assert (
        shards(wrappers.reduce_scatter(torch.zeros(1), list(row().split(1)), group=group)) == sums
    )
    assert shards(wrappers.reduce_scatter_tensor(torch.zeros(1), row(), group=group)) == sums
    columns = [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
    assert shards(torch.cat(wrappers.all_to_all(pieces(), list(row().split(1)), group))) == columns
    assert shards(wrappers.all_to_all_single(torch.zeros(3), row(), group=group)) == columns
    assert shards(wrappers.barrier(group, device_ids=[0])) == [[0]] * 3


def test_global_and_group_ranks_differ_on_a_slice(mesh):
    def describe(group):
        assert isinstance(group, SingleControllerProcessGroupWrapper)
        heard = [dist.get_rank()]
        dist.broadcast_object_list(heard, src=2, group=group.process_group)
        return dist.get_rank(group), dist.get_world_size(group), heard[0]

    pair = mesh.slice(gpu=slice(1, 3))
    with pair.activate():
        described = remote(describe).call(pair.process_group("gpu")).get(PATIENCE).values()
    assert described == [(0, 2, 2), (1, 2, 2)]


@remote(propagate=lambda x, group, sound=True: None)
def send_to_last(x, group, sound=True):
    assert sound, "the sender gave up"
    dist.isend(x, 2, group=group)  # neither waited for nor kept


@remote(propagate=lambda group: torch.empty(2))
def receive_from_first(group):
    x = torch.empty(2)
    request = dist.irecv(x, 0, group=group)
    while not request.is_completed():
        threading.Event().wait(0.001)
    request.wait()
    return x


def test_ends_of_a_message_on_different_slices(mesh):
    def exchange(group, sound):
        with mesh.slice(gpu=2).activate():
            received = receive_from_first(group)
        with mesh.slice(gpu=0).activate():
            send_to_last(torch.full((2,), 7.0), group, sound)
        return monarch.fetch_shard(received).result(PATIENCE).tolist()

    group = mesh.process_group("gpu")
    assert exchange(group, True) == [7, 7]
    with pytest.raises(RemoteException, match="the sender gave up"):
        exchange(group, False)
    wrappers.barrier(group)  # a call by the whole group repairs it
    assert exchange(group, True) == [7, 7]


@pytest.mark.parametrize("moment", ["before", "between", "after"])
def test_a_rank_that_raises_frees_its_peers(mesh, moment):
    class Summer:
        def __init__(self, group):
            self.group = group

        def twice(self, x, failing):
            for now in ("before", "between", "after"):
                if now == failing and dist.get_rank() == 1:
                    raise ValueError(f"failed {now}")
                if now != "after":
                    dist.all_reduce(x, group=self.group)
            return x

    summer = monarch.tensor_engine.OpaqueObject(Summer, mesh.process_group("gpu"))
    spoiled, sound = (
        summer.call_method("twice", lambda _, x, when: x.add_(1), torch.ones(1), failing)
        for failing in (moment, None)
    )
    assert shards(sound) == [[9]] * 3
    with pytest.raises(RemoteException, match=f"failed {moment}") as caught:
        shards(spoiled)
    assert caught.value.rank == 1


def test_the_default_group_refuses_collectives(mesh):
    with pytest.raises(RemoteException, match="use it as group="):
        careless = remote(lambda x, group: dist.all_reduce(x))
        careless.call(torch.ones(1), mesh.process_group("gpu")).get(PATIENCE)


@pytest.mark.parametrize(
    ("dtype", "reduction", "expected"),
    [
        (torch.bool, "sum", True),
        (torch.bool, "product", False),
        (torch.int16, "sum", 3),
        (torch.int64, "avg", 1),
        (torch.complex64, "avg", 1),
        (torch.bfloat16, "max", 2),
        (torch.int32, "bor", 3),
    ],
)
def test_reductions_of_any_dtype(mesh, dtype, reduction, expected):
    result = mesh.rank("gpu").to(dtype).reduce("gpu", reduction)
    assert shards(result) == [expected] * 3
    assert shards(torch.empty(0, dtype=dtype).reduce("gpu", reduction)) == [[]] * 3


def meet(name):
    GATES[name].wait(PATIENCE)


def test_streams_run_python_at_the_same_time(mesh):
    GATES["both"] = threading.Barrier(6)
    with monarch.Stream("side").activate():
        side = remote(meet).call("both")
    remote(meet).call("both").get(PATIENCE)
    assert len(side.get(PATIENCE).values()) == 3


def test_the_controller_waits_for_workers_that_fall_behind(mesh, monkeypatch):
    monkeypatch.setattr(hub, "_MILESTONE_COMMANDS", 1)
    backend, GATES["held"] = mesh._engine.backend, threading.Event()
    leads, wait = [], backend._await

    def release_then_wait(milestone, timeout):
        leads.append(len(backend._lead))
        GATES["held"].set()
        return wait(milestone, PATIENCE)

    monkeypatch.setattr(backend, "_await", release_then_wait)
    x = torch.zeros(())
    remote(meet).broadcast("held")
    for _ in range(3 * hub.LEAD):
        x += 1
        mesh.flush()
    assert inspect(x).item() == 3 * hub.LEAD
    assert max(leads) == hub.LEAD + 1
