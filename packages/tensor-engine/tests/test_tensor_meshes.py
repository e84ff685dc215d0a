"""Meshes, collectives, streams, recordings and gradient generators, in one process."""

import asyncio
import gc

import pytest
import torch
from in_process import InProcessBackend
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

import monarch
import monarch.actor
from monarch import Stream, coalescing, fetch_shard, grad_function, grad_generator, inspect
from monarch.actor.extension import Shape
from monarch.common._coalescing import compile
from monarch.tensor_engine import connect
from monarch.tensor_engine.backend import Reduce


@pytest.fixture(scope="module")
def root():
    mesh = connect(InProcessBackend(Shape.of({"host": 2, "gpu": 2})))
    yield mesh
    mesh.exit()


@pytest.fixture
def mesh(root):
    with root.activate():
        yield root


def shards(tensor):
    mesh = tensor.mesh
    points = map(mesh._shape.coordinates, mesh._shape.ranks())
    return [inspect(tensor, point).tolist() for point in points]


def test_ranks(mesh):
    assert shards(mesh.rank(("gpu", "host"))) == [0, 2, 1, 3]
    with mesh.slice(host=1).activate() as part:
        assert shards(mesh.ranks["host"]) == [1, 1]
        assert shards(part.rank("gpu")) == [0, 1]
        assert shards(part.process_idx()) == [2, 3]
    with pytest.raises(ValueError, match="have no rank"):
        part.rank("gpu")
    assert "1.gpu[0] | 1.gpu[1]" in mesh.to_table()


def test_a_fetch_names_a_whole_shard(mesh):
    x = mesh.process_idx()
    assert inspect({"x": x, "y": "kept"}, host=1, gpu=0) == {"x": 2, "y": "kept"}
    for shard, error in [
        ({"host": 0}, ValueError),
        ({"host": 0, "gpu": 0, "tpu": 0}, KeyError),
        ({"host": 0, "gpu": 2}, IndexError),
    ]:
        with pytest.raises(error):
            fetch_shard(x, shard)


def test_a_future_can_be_awaited_and_called_back(mesh, patience):
    async def wait():
        loop, called = asyncio.get_running_loop(), asyncio.Event()
        future = fetch_shard(torch.ones(()) + 1)
        future.add_callback(lambda _: loop.call_soon_threadsafe(called.set))
        value = await future
        await asyncio.wait_for(called.wait(), patience)
        return value.item(), future.done(), future.exception()

    assert asyncio.run(wait()) == (2, True, None)


def test_fetches_are_waited_for_like_calls(mesh, patience):
    futures = [fetch_shard(torch.ones(2) * n) for n in range(3)]
    finished = monarch.actor.as_completed(futures, patience)
    assert sorted(future.get().sum().item() for future in finished) == [0, 2, 4]


def test_every_form_of_reduce(mesh):
    x = mesh.process_idx() * 10 + torch.arange(2)
    assert shards(x.reduce("gpu")) == [[10, 12]] * 2 + [[50, 52]] * 2
    assert shards(x.reduce((), "max")) == [[30, 31]] * 4
    assert shards(x.reduce("host", scatter=True)) == [20, 40, 22, 42]
    assert shards(x.reduce("gpu", "stack"))[3] == [[20, 21], [30, 31]]
    assert shards(x.clone().reduce_("gpu", "stack", True)) == [[0, 10], [1, 11], [20, 30], [21, 31]]
    out = torch.zeros(2, 2, dtype=torch.long)
    x.reduce("gpu", out=out[:, 1])
    assert shards(out)[0] == [[0, 10], [0, 12]]


@pytest.mark.parametrize(
    ("misuse", "error", "phrase"),
    [
        (lambda x: x.reduce("tpu"), KeyError, "tpu"),
        (lambda x: x.reduce("gpu", scatter=True), TypeError, "When scattering"),
        (lambda x: x.reduce((), "stack"), ValueError, "is not valid for multiple dimensions"),
        (lambda x: x.reduce(("gpu", "gpu")), ValueError, "same dimension twice"),
        (lambda x: x.reduce("gpu", "median"), ValueError, "not supported"),
        (lambda x: x.reduce_("gpu", "stack"), ValueError, "not valid for in-place"),
        (lambda x: x.reduce("gpu", out=x[:1]), ValueError, "Reduce expects the shape to be"),
        (lambda x: x.requires_grad_().reduce("gpu"), TypeError, "REQUIRES_GRAD"),
        (lambda x: x.to_mesh(x.mesh.slice(gpu=0)), ValueError, "does not have dimensions"),
        (lambda x: x.to_mesh(x.mesh.slice(gpu=slice(1))), ValueError, "has a different length"),
    ],
)
def test_a_bad_collective_is_refused(mesh, misuse, error, phrase):
    with pytest.raises(error, match=phrase):
        misuse(torch.ones(3))


def test_a_pytree_is_reduced_in_buckets_and_each_tensor_once(mesh):
    tree = {"a": torch.ones(2), "b": [torch.ones(3, 2).t(), None], "c": torch.ones(1).long()}
    tree["tied"] = tree["a"].detach()
    with coalescing():
        monarch.reduce_(tree, "gpu")
        assert sum(type(command) is Reduce for command in mesh._engine.queue) == 2
    assert [t.tolist() for t in (tree["a"], tree["b"][0], tree["c"])] == [
        [2, 2],
        [[2] * 3] * 2,
        [2],
    ]


def test_to_mesh_pairs_dimensions_and_broadcasts(mesh):
    x = mesh.process_idx()
    assert shards(x.slice_mesh(host=1).to_mesh(mesh)) == [2, 3, 2, 3]
    (moved,) = monarch.to_mesh(monarch.slice_mesh([x], gpu=1), mesh.slice(gpu=0))
    copy = x.to_mesh(mesh).add_(1)
    assert (shards(moved), shards(copy), shards(x)) == ([1, 3], [1, 2, 3, 4], [0, 1, 2, 3])


def test_a_shared_borrow_allows_only_reads(mesh):
    other, x = Stream("other"), torch.ones(2)
    alias, borrow = other.borrow(x)
    with borrow:
        with other.activate():
            assert monarch.get_active_stream() is other
            assert inspect(alias + 1).tolist() == [2, 2]
            with pytest.raises(TypeError, match="would be mutated"):
                alias.add_(1)
        with pytest.raises(TypeError, match="MUTATING_BORROW"):
            x[0].add_(1)
        with pytest.raises(RuntimeError, match="Cannot borrow this tensor mutably"):
            other.borrow(x, mutable=True)
    assert alias.dropped
    assert x.add_(1).tolist() == [2, 2]


def test_a_mutable_borrow_gives_its_writes_back(mesh):
    other, x = Stream("other"), torch.tensor([1, 1])
    alias, borrow = other.borrow(x, mutable=True)
    with pytest.raises(TypeError, match="BORROWED"):
        x.add(1)
    with other.activate():
        alias.reduce_("gpu")
    with pytest.warns(UserWarning, match=r"borrow.drop\(\) must be called"):
        del borrow
        gc.collect()
    assert x.tolist() == [2, 2]


def test_coalescing_refuses_fetches_and_open_borrows(mesh):
    x = torch.ones(2)
    with coalescing(), coalescing():
        y = x + 1
        with pytest.raises(NotImplementedError, match="coalescing"):
            inspect(y)
    assert y.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="need to be dropped"), coalescing():
        _kept = Stream("other").borrow(x)


def test_a_compiled_function_is_replayed(mesh):
    total, other, runs, leaked = torch.tensor(0.0), Stream("other"), [], []

    @compile
    def step(x, scale):
        runs.append(scale)
        leaked.append(x * scale)
        alias, borrow = other.borrow(leaked[-1], mutable=True)
        with borrow, other.activate():
            alias.reduce_("gpu")
        total.add_(leaked[-1].sum())
        x.add_(torch.tensor(1.0))
        fresh = x * 2
        return {"view": x[:1], "pair": (fresh, fresh[1:]), "note": scale}

    x = torch.ones(2)
    results = [step(x, 3) for _ in range(4)]
    assert runs == [3, 3]
    assert (total.item(), x.tolist()) == (120, [5, 5])
    assert [result["pair"][0].tolist() for result in results] == [[n, n] for n in (4, 6, 8, 10)]
    results[0]["pair"][1].drop()
    assert results[0]["pair"][0].dropped
    assert results[1]["view"].tolist() == [5]
    with pytest.raises(TypeError, match="DROPPED"):
        leaked[0].add(1)
    assert step(x, 4)["note"] == 4
    total.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        step(x, 3)


def test_a_compiled_function_is_checked(mesh):
    x, numbers = torch.ones(2), iter(range(9))
    changing = compile(lambda x: x + next(numbers))
    changing(x)
    with pytest.raises(RuntimeError, match="diverges"):
        changing(x)
    with pytest.raises(TypeError, match="REQUIRES_GRAD"):
        compile(torch.neg)(x.clone().requires_grad_())
    writes = compile(lambda x: x.add_(1), verify=False)
    writes(x)
    with Stream("other").borrow(x)[1], pytest.raises(TypeError, match="MUTATING_BORROW"):
        writes(x)
    with pytest.raises(NotImplementedError, match="compiled"):
        compile(lambda x: x.sum().item())(x)


def test_a_compiled_training_step(mesh):
    def train(wrap):
        weight = torch.linspace(0, 1, 4).requires_grad_()

        @wrap
        def step(x):
            loss = (weight * x).sum() ** 2
            (grad,) = torch.autograd.grad(loss, weight)
            weight.detach().sub_(grad, alpha=0.01)
            return loss.detach()

        return [step(torch.full((4,), n / 2)).item() for n in range(1, 5)]

    assert train(compile) == train(lambda function: function)


def logged(log, name):
    @grad_function
    def multiply(a, b):
        def backward(grad):
            log.append(name)
            return grad * b, grad * a

        return a * b, backward

    return multiply


@pytest.mark.parametrize("distributed", [False, True])
def test_gradients_come_in_order_and_no_sooner_than_needed(root, distributed):
    log = []
    with (root if distributed else monarch.no_mesh).activate():
        a, b, c, d, unused = (torch.full((2,), float(n), requires_grad=True) for n in range(2, 7))
        left, right = logged(log, "left")(a, b), logged(log, "right")(c, d)
        wanted = [get_gradient_edge(right), a, unused, d, b]
        grads = grad_generator(logged(log, "top")(left, right).sum(), wanted)
        steps = [(next(grads), list(log)) for _ in wanted]
    assert [grad if grad is None else grad[0].item() for grad, _ in steps] == [6, 60, None, 24, 40]
    order = ["top", "left", "right"]
    assert [ran for _, ran in steps] == [order[:n] for n in (1, 2, 2, 3, 3)]
    assert a.grad is None
    assert list(grads) == []


def test_a_generator_follows_forward_across_meshes(mesh):
    first, second = mesh.slice(host=0), mesh.slice(host=1)

    @grad_function
    def send(x):
        return x.to_mesh(second), lambda grad: grad.to_mesh(first)

    with first.activate():
        x = torch.arange(4.0, requires_grad=True)
        hidden = send(x.as_strided((2,), (2,)) * 3)
    with second.activate():
        w = torch.ones(2, requires_grad=True)
    for_w, for_x = grad_generator(hidden * w, [w, x])
    assert (for_w.mesh, for_x.mesh) == (second, first)
    assert_close([for_w.tolist(), for_x.tolist()], [[0.0, 6.0], [3.0, 0.0, 3.0, 0.0]])


def test_a_generator_passes_on_errors_and_can_be_abandoned():
    log = []
    a, b, c = (torch.ones(1, requires_grad=True) for _ in range(3))
    grads = grad_generator(logged(log, "top")(logged(log, "below")(a, b), c), [c, a])
    next(grads)
    grads.close()
    assert log == ["top"]
    product = logged(log, "stale")(a, held := b * 1)
    held.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        next(grad_generator(product, [a]))
