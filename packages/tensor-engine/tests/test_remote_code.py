"""Remote functions, and the state that they keep, on real worker processes."""

import gc
import json
import os
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch import OpaqueRef, RemoteException, call_on_shard_and_fetch, inspect, remote
from monarch.builtins import random as builtin_random
from monarch.cached_remote_function import RemoteAutogradFunction, remote_autograd_function
from monarch.opaque_module import OpaqueModule
from monarch.opaque_object import OpaqueObject, opaque_method
from monarch.remote_class import ControllerRemoteClass, WorkerRemoteClass

PATIENCE = 120
NOTES, FREED = [], []  # each worker has its own


@pytest.fixture(scope="module")
def two_workers():
    with monarch.local_mesh(gpus_per_host=2) as mesh:
        yield mesh.slice(host=0)


@pytest.fixture
def mesh(two_workers):
    with two_workers.activate():
        remote(take_notes).broadcast()
        yield two_workers


def add_note(note):
    # A nested function travels by value, with a copy of any global that it names.
    NOTES.append(note)


def take_notes():
    notes, NOTES[:] = list(NOTES), []
    return notes


def everywhere(function, *args):
    return remote(function).call(*args).get(PATIENCE).values()


def shards(tensor):
    return everywhere(lambda x: x.tolist(), tensor)


@remote
def noted_split(x, parts):
    NOTES.append(parts)
    return {"head": x[:parts], "count": parts, "twice": x * 2}


def test_cached_propagation_runs_once_on_every_rank(mesh):
    x = torch.arange(3.0) + mesh.rank("gpu")
    results = [noted_split(x, parts) for parts in (1, 1, 2)]
    assert everywhere(take_notes) == [[1, 1, 2]] * 2
    assert [result["count"] for result in results] == [1, 1, 2]
    x.add_(10)  # the heads are views of it, whether learnt or remembered
    assert [shards(result["head"]) for result in results[:2]] == [[[10.0], [11.0]]] * 2
    assert shards(results[2]["twice"]) == [[0, 2, 4], [2, 4, 6]]


def test_cached_propagation_remembers_writes(mesh):
    @remote
    def bump(x, limit):
        assert x.add_(1).item() < limit, "too big"

    x = torch.zeros(())
    bump(x, 2)
    bump(x, 2)
    with pytest.raises(RemoteException, match="too big"):
        inspect(x)


def test_cached_propagation_traces_where_it_cannot_wait(mesh):
    @remote
    def total(x, group):
        x = x + dist.get_rank(group)
        dist.all_reduce(x, group=group)
        return x

    with monarch.coalescing():
        y = total(torch.ones(2), mesh.process_group("gpu"))
        with pytest.raises(RuntimeError, match="Give it propagate="):
            remote(lambda x: x.numpy().sum())(y)
    assert shards(y) == [[3, 3]] * 2
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    "target", ["torch.neg", "torch.ops.aten.neg.default", torch.ops.aten.neg, torch.neg]
)
def test_targets(mesh, target):
    assert shards(remote(target)(torch.ones(1))) == [[-1]] * 2


def test_bad_targets_and_propagations(mesh):
    with pytest.raises(TypeError, match="Unsupported target"):
        remote(3)
    with pytest.raises(ValueError, match="not a dotted path"):
        remote("print('x')")
    with pytest.raises(ValueError, match="is not known"):
        remote(print, propagate="guess")
    with pytest.raises(NotImplementedError, match="mocked propagation"):
        remote(print, propagate="mocked")()
    with pytest.raises(RemoteException, match="no_such_module"):
        inspect(remote("no_such_module.f", propagate=lambda: torch.ones(1))())
    with monarch.no_mesh.activate(), pytest.raises(ValueError, match="require an active device"):
        remote(print, propagate="inspect")()


@pytest.mark.parametrize(
    ("real", "complaint"),
    [
        (lambda: torch.ones(3), r"shape \(3,\), but its propagator promised .* \(2,\)"),
        (lambda: torch.full((2,), 0.1, dtype=torch.float64), "torch.float64"),
        (lambda: None, "is None"),
    ],
)
def test_a_broken_promise_is_loud(mesh, real, complaint):
    with pytest.raises(RemoteException, match=complaint):
        inspect(remote(real, propagate=lambda: torch.ones(2))() + 1)


def test_results_are_conformed(mesh):
    x = torch.arange(6.0).reshape(2, 3)
    strided = remote(lambda x: (x + 0).t(), propagate=lambda x: torch.empty(3, 2))(x)
    assert shards(strided.view(6))[0] == [0, 3, 1, 4, 2, 5]
    exact = remote(lambda: torch.tensor([4]), propagate=lambda: torch.ones(1))()
    assert inspect(exact).dtype == torch.float32
    scalar = remote(lambda: torch.tensor(4), propagate=lambda: torch.ones(1))()
    assert shards(scalar) == [[4]] * 2
    undeclared = remote(lambda x: x, propagate=torch.empty_like)(x)
    x.zero_()
    assert inspect(undeclared.sum()).item() == 15
    swapped = remote(
        lambda: {"b": torch.ones(1), "a": torch.zeros(1)},
        propagate=lambda: {"a": torch.empty(1), "b": torch.empty(1)},
    )()
    assert shards(swapped["a"]) == [[0]] * 2
    short = remote(lambda: (torch.ones(1),), propagate=lambda: (torch.ones(1), torch.ones(1)))()
    with pytest.raises(RemoteException, match="structure of the real result"):
        inspect(short[0])


def test_a_failure_on_another_rank_names_both_places(mesh):
    def picky_on_worker(x, rank):
        if rank.item() == 1:
            raise SystemExit("rank one gives up")
        return x + 1

    x = torch.ones(2)
    y = remote(picky_on_worker, propagate=lambda x, rank: x + 1)(x, mesh.rank("gpu"))
    with pytest.raises(RemoteException) as caught:
        inspect(y * 2, gpu=0)
    assert caught.value.rank == 1
    for part in ("names_both_places", "picky_on_worker", "rank one gives up"):
        assert part in str(caught.value)
    assert shards(x) == [[1, 1]] * 2


def test_tensors_inside_objects_and_closures_arrive_as_shards(mesh):
    rank, layer = mesh.rank("gpu"), torch.nn.Linear(1, 1)

    def fill(module):
        torch.nn.init.constant_(module.bias, rank.item())
        return module.bias + 1

    assert shards(remote(fill)(layer)) == [[1], [2]]
    assert shards(layer.bias) == [[0], [1]]
    rank.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        remote(fill, propagate="inspect")(layer)


def test_cached_propagation_does_not_take_a_tensor_for_a_constant(mesh):
    with pytest.raises(RemoteException, match="inside a SimpleNamespace"):
        remote(lambda x: SimpleNamespace(x=x))(torch.ones(1))


def test_a_compiled_function_fails_as_a_whole(mesh):
    total, step = torch.zeros(()), torch.ones(())

    @monarch.compile(verify=False)
    def advance(divisor):
        total.add_(step)
        divisor // divisor
        return step * 2

    assert advance(step.long()).item() == 2
    for spoiled in (advance(step.long() - 1), total):
        with pytest.raises(RemoteException, match="ZeroDivisionError"):
            inspect(spoiled)
    assert inspect(step).item() == 1


def test_endpoint_adverbs(mesh):
    rank, read = mesh.rank("gpu"), remote(lambda rank: rank.item())
    assert read.call(rank).get(PATIENCE).item(gpu=1) == 1
    assert [future.get(PATIENCE) for future in read.stream(rank)] == [0, 1]
    assert read.choose(rank).get(PATIENCE) in (0, 1)
    note = remote(lambda: add_note("sent"))
    with pytest.raises(ValueError, match="call_one"):
        note.call_one()
    note.broadcast()
    assert everywhere(take_notes) == [["sent"]] * 2
    with mesh.slice(gpu=1).activate():
        assert read.call_one(rank).get(PATIENCE) == 1
        partial = torch.ones(())
    with pytest.raises(ValueError, match="is not a subset of the mesh"):
        read.call(partial)
    with monarch.no_mesh.activate(), pytest.raises(ValueError, match="requires an active proc_"):
        note.call()


def test_call_on_shard_runs_there_only(mesh):
    def note(x):
        add_note(x.item())
        return KeyError("a value")

    result = call_on_shard_and_fetch(remote(note), mesh.rank("gpu"), shard={"gpu": 1})
    assert isinstance(result.result(PATIENCE), KeyError)
    assert everywhere(take_notes) == [[], [1]]
    with pytest.raises(RemoteException, match="pickle"):
        call_on_shard_and_fetch(remote(lambda: (n for n in "ab"))).result(PATIENCE)


def test_worker_environment(mesh):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert everywhere(lambda: [os.environ[name] for name in names])[1] == ["1", "2", "1", "2"]
    with pytest.raises(RemoteException, match="are available to monarch worker"):
        everywhere(lambda: torch.cuda.set_device(3))


def has_freed(start):
    return float(start) in FREED


def freed(mesh, start):
    mesh.flush()
    mesh._engine.backend.drain()  # an object goes when every stream has passed its free
    return everywhere(has_freed, start)


class Counter(WorkerRemoteClass):
    def __init__(self, start):
        self.total = start
        weakref.finalize(self, FREED.append, float(start))

    def add(self, amount):
        self.total = self.total + amount
        NOTES.append(float(self.total))
        return torch.as_tensor(self.total).clone()


def test_opaque_ref_lives_until_the_controller_lets_go(mesh):
    make = remote(lambda x: OpaqueRef(Counter(x)), propagate=lambda x: OpaqueRef(None))
    start = mesh.rank("gpu") + 20
    box = make(start)
    with monarch.Stream("other").activate():
        assert everywhere(lambda box: box.value.total.item(), box) == [20, 21]
    with pytest.raises(RuntimeError, match="Client is attempting to"):
        _ = box.value
    assert freed(mesh, start) == [False, False]
    del box
    assert freed(mesh, start) == [True, True]


def test_a_failed_constructor_poisons_its_object(mesh):
    with pytest.raises(RemoteException, match="missing 1 required"):
        OpaqueObject(Counter).call_method_on_shard_and_fetch("add", 1).result(PATIENCE)


def test_opaque_object(mesh):
    class RemoteCounter(OpaqueObject):
        @opaque_method
        def add(self, amount):
            return torch.empty_like(amount)

    counter = RemoteCounter(f"{__name__}.Counter", 1.0)
    assert shards(counter.add(mesh.rank("gpu") * 1.0)) == [1, 2]
    assert shards(counter.call_method("add", "cached", 1)) == [2, 3]
    adopted = OpaqueObject(counter)
    del counter
    assert adopted.call_method_on_shard_and_fetch("add", 1).result(PATIENCE).item() == 3


def test_remote_class(mesh):
    class Tally(ControllerRemoteClass):
        @ControllerRemoteClass.remote_method
        def add(self, amount):
            raise AssertionError("the local body must not run")

    tally = Tally(Counter, 5)
    assert tally.add(mesh.rank("gpu")) is None
    del tally
    gc.collect()
    assert everywhere(take_notes) == [[5], [6]]
    assert freed(mesh, 5) == [True, True]


def small_network():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    network.unused = torch.nn.Parameter(torch.ones(1))
    return network


def test_opaque_module_trains_like_a_local_one(mesh):
    def train(module, call):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        x = torch.ones(4, 3, requires_grad=True)
        for _ in range(2):
            optimizer.zero_grad()
            call(x * 2).square().sum().backward()
            optimizer.step()
        return [x.grad, call(x).detach(), *(p.detach() for p in module.parameters())]

    module = OpaqueModule(small_network)
    got = inspect(train(module, lambda x: module(x, propagator=lambda _, x: x.new_empty(4, 2))))
    assert shards(module.parameters()[0].grad) == [[0]] * 2
    with monarch.no_mesh.activate():
        local = small_network()
        torch.testing.assert_close(got, train(local, local))


def test_remote_autograd_function_keeps_each_ranks_ctx(mesh):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, options):
            assert x.requires_grad
            assert not y.requires_grad
            ctx.group = options["group"]
            ctx.factor = dist.get_rank(ctx.group) + x.max().item()
            ctx.save_for_backward(y, x + 1)
            return x * y, "text"

        @staticmethod
        def backward(ctx, grad, _):
            y, more = ctx.saved_tensors
            total = (grad * y * more * ctx.factor).contiguous()
            dist.all_reduce(total, group=ctx.group)
            return total, None, None

    wrapped = remote_autograd_function(Scale)
    assert wrapped.__name__ == "Remote_Scale"
    assert issubclass(wrapped, RemoteAutogradFunction)
    for value in (1.0, 2.0):
        x = torch.full((2,), value, requires_grad=True)
        out, text = wrapped.apply(x, torch.full((2,), 3.0), {"group": mesh.process_group("gpu")})
        out.sum().backward()
        assert text == "text"
        assert shards(x.grad) == [[3 * (value + 1) * (2 * value + 1)] * 2] * 2
    with pytest.warns(UserWarning, match="already"):
        assert remote_autograd_function(wrapped) is wrapped


def test_pipe_carries_both_ways_then_reports_its_producers_error(mesh):
    def producer(pipe, rounds):
        for _ in range(rounds):
            pipe.send(pipe.recv() + pipe.ranks["gpu"] + pipe.sizes["gpu"])
        raise ValueError("out of data")

    @monarch.remote_generator(producer, max_messages=2)
    def echo(pipe, rounds):
        for _ in range(rounds):
            yield pipe.recv() + 1
        yield torch.empty(1)

    with mesh.slice(gpu=slice(1, 2)).activate():
        pipe, x = echo(3), torch.zeros(2)
        for _ in range(3):
            pipe.send(x)
            x = pipe.recv()
        assert shards(x) == [[3, 3]]
        with pytest.raises(RemoteException, match="out of data"):
            inspect(pipe.recv())
        with pytest.raises(EOFError, match="no more messages"):
            pipe.recv()
    with pytest.raises(ValueError, match="Cannot pass references"):
        echo(torch.ones(1))
    with pytest.raises(ValueError, match="Must specify explicit callable for pipe"):
        monarch.create_pipe(remote(producer))
    with monarch.no_mesh.activate(), pytest.raises(ValueError, match="require an active device"):
        echo(1)


def test_random_builtins(mesh):
    builtin_random.set_manual_seed_remote(6, mesh.process_idx())
    state = builtin_random.get_rng_state_remote()
    first = shards(torch.rand(2))
    builtin_random.seed_remote()
    builtin_random.set_rng_state_remote(state)
    assert state.dtype == torch.uint8
    assert shards(torch.rand(2)) == first
    with monarch.no_mesh.activate():
        assert first[1] == torch.rand(2, generator=torch.Generator().manual_seed(7)).tolist()


def test_random_states(mesh):
    before = monarch.random.get_state()
    seeded = monarch.random.new_state(torch.tensor(3))
    assert shards(monarch.random.get_state().cpu) == shards(before.cpu)
    monarch.random.set_state(seeded)
    drawn = shards(torch.rand(2))
    with monarch.no_mesh.activate():
        assert drawn[0] == torch.rand(2, generator=torch.Generator().manual_seed(3)).tolist()


def test_log_remote(mesh):
    def listen():
        import logging

        handler = logging.Handler()
        handler.emit = lambda record: add_note(record.getMessage())
        logging.getLogger("monarch.builtins.log").addHandler(handler)

    everywhere(listen)
    monarch.builtins.log_remote("rank %d", mesh.rank("gpu"))
    monarch.builtins.set_logging_level_remote(40)
    monarch.builtins.log_remote("hidden")
    assert everywhere(take_notes) == [["rank 0"], ["rank 1"]]


def test_each_rank_writes_its_own_profile_and_snapshot(mesh, tmp_path):
    schedule = monarch.profiler.Schedule(wait=1, warmup=1, active=1, repeat=1)
    with monarch.profiler.profile(on_trace_ready=str(tmp_path), schedule=schedule) as profiler:
        for step in range(3):
            with monarch.profiler.record_function(f"step{step}"):
                torch.ones(2, 2).mm(torch.ones(2, 2))
            profiler.step()
    monarch.memory.record_memory_history()
    monarch.memory.dump_memory_snapshot(dir_snapshots=str(tmp_path))
    everywhere(take_notes)
    for rank in range(2):
        events = json.loads((tmp_path / f"trace_{rank}.json").read_text())["traceEvents"]
        names = {event.get("name") for event in events}
        assert {"aten::mm", "step2"} <= names
        assert "step0" not in names
        assert "segments" in pickle.loads((tmp_path / f"snapshot_{rank}.pickle").read_bytes())
