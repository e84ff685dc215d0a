"""Ops, views, autograd and reading values, on real workers that share this process."""

import copy
import dataclasses
import gc
import io
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from in_process import InProcessBackend
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import monarch
from monarch import distribute, inspect, no_mesh
from monarch.actor.extension import Shape
from monarch.tensor_engine import RanksDisagree, Tensor, connect
from monarch.tensor_engine._controller import plans
from monarch.tensor_engine.backend import Define, Fetch, Forget


class Watched(InProcessBackend):
    def __init__(self, shape):
        super().__init__(shape)
        self.seen = []

    def submit(self, batch):
        self.seen += batch
        super().submit(batch)

    def fetch(self, batch, fetch):
        self.seen += [*batch, fetch]
        return super().fetch(batch, fetch)


@pytest.fixture
def backend():
    return Watched(Shape.of({"dp": 2}))


@pytest.fixture
def mesh(backend):
    mesh = connect(backend)
    yield mesh
    mesh.exit()


def count(backend, kind):
    return sum(type(command) is kind for command in backend.seen)


def views_share_writes():
    x = torch.arange(12.0).view(3, 4)
    x[1].mul_(2)
    x.t()[0] += 100
    x[:, 1:3] = 7
    return x, x.diagonal(), x.unbind(1)


def metadata_changes_in_place():
    x = torch.arange(6.0).view(1, 2, 3)
    before = x.detach()
    x.squeeze_(0).t_().unsqueeze_(1)
    grown = torch.ones(2).resize_(2, 3).fill_(4)
    other = torch.empty(0).set_(x).add_(1)
    return x, before, grown, other, torch.arange(2.0) @ torch.ones(2, 3)


def out_arguments():
    x = torch.arange(6.0).view(2, 3)
    empty, exact, found = torch.empty(0), torch.empty(3, 2).t(), torch.empty(0, dtype=torch.long)
    assert torch.add(x, 1, out=empty) is empty
    torch.mul(x, x, out=exact)
    torch.nonzero(x, out=found)
    return empty, exact, found


def numbers_keep_their_types():
    x = torch.ones(2, dtype=torch.bool)
    zeros = [1 / torch.full((1,), value) for value in (0.0, -0.0)]
    return [x + value for value in (1, 1.0, True, 2, 1j)], zeros, torch.arange(0, 2, 0.5)


def shapes_from_data():
    x = torch.tensor([3, 0, 3, 1])
    return x[x > 0], x.unique(return_counts=True), x.repeat_interleave(x), x.bincount()


def lazy_conjugates():
    x = torch.tensor([1 + 2j, 3 - 1j]).conj()
    return x, x.imag, x * 2, x.clone()


def tensors_as_numbers():
    x = torch.arange(4)
    return torch.tensor([x[1], x[3]]), torch.tensor([x[1] / 2]), torch.zeros(x[2]), x[: x[2]]


def split_by_a_tensor():
    return torch.arange(6).tensor_split(torch.tensor([1, 4]))


def seeded_generator():
    generator = torch.Generator().manual_seed(3)
    return torch.rand(3, generator=generator), torch.randperm(5, generator=generator)


def second_derivative():
    x = torch.arange(4.0, requires_grad=True)
    (slope,) = torch.autograd.grad((x[1:] ** 3).sum(), x, create_graph=True)
    slope.sum().backward()
    return slope.detach(), x.grad


def inference_mode():
    x = torch.arange(6.0)
    with torch.inference_mode():
        y = x.reshape(2, 3)
        z = F.linear(y, y).contiguous().to(torch.float64)
        z.t_()
        return y, z, z.sum().item(), F.dropout(z, training=False)


def autocast():
    w = torch.linspace(0, 1, 16).view(4, 4).requires_grad_()
    with torch.autocast("cpu"):
        y = w @ w
    y.sum().backward()
    return y.detach(), w.grad


def constants_follow_writes():
    step = torch.tensor(1.0)
    step += 1
    known = step.item()
    step.view(1).add_(torch.ones(1))
    other = torch.tensor([1, 2])
    other.copy_(torch.arange(2))
    return known, step.item(), other.tolist()


@pytest.mark.parametrize(
    "program",
    [
        *(views_share_writes, metadata_changes_in_place, out_arguments, numbers_keep_their_types),
        *(shapes_from_data, lazy_conjugates, split_by_a_tensor, seeded_generator),
        *(second_derivative, inference_mode, autocast, constants_follow_writes),
        tensors_as_numbers,
    ],
)
def test_a_program_gives_what_it_gives_in_plain_torch(mesh, program):
    expected = program()
    for _ in range(2):  # the second time from the cache
        with mesh.activate():
            result = program()
        assert_close(inspect(result, dp=1), expected)


def test_activation_nests_and_ops_follow_their_arguments(mesh):
    part = mesh.slice(dp=0)
    with mesh.activate():
        whole = torch.ones(2)
        with part.activate():
            assert torch.ones(2).mesh is mesh.slice(dp=0)
            assert (whole + 1).mesh is mesh
            with no_mesh.activate():
                assert type(torch.ones(2)) is torch.Tensor
        assert monarch.get_active_mesh() is mesh
        assert type(torch.empty(2, device="meta")) is torch.Tensor
    assert isinstance(whole * 2, Tensor)
    mesh.activate()
    assert isinstance(torch.ones(2), Tensor)
    mesh.deactivate()
    with pytest.raises(ValueError, match="no device mesh is active"):
        monarch.get_active_mesh()


def test_refusals_name_their_cause(mesh):
    plain = torch.ones(2)
    with mesh.slice(dp=0).activate():
        elsewhere = torch.ones(2)
    with mesh.activate():
        x = torch.ones(2)
        view = x[:1]
        x.add(x).add(x)
        for other, code in ((plain, "LOCAL_TENSOR"), (elsewhere, "WRONG_MESH")):
            with pytest.raises(TypeError, match=f"(?s)Incorrect arguments to monarch.*{code}"):
                x.add(other)
        with pytest.raises(TypeError, match="LOCAL_TENSOR"):
            plain.copy_(x)
        with monarch.Stream("other").activate(), pytest.raises(TypeError, match="WRONG_STREAM"):
            x.add(x)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
        with pytest.raises(RuntimeError, match="have no GPU|CUDA"):
            x.cuda()
        with pytest.raises(NotImplementedError, match="on the workers"):
            x.apply_(abs)
        x.drop()
        assert view.dropped
        with pytest.raises(TypeError, match=r"(?s)DROPPED.*is dropped at.*x\.drop\(\)"):
            view.add(1)


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split()  # noqa: SIM905


@pytest.mark.parametrize("name", [*OPERATORS, "matmul", "eq", "ne", "lt", "le", "gt", "ge"])
def test_an_operator_computes_or_says_why_not(mesh, name):
    apply = getattr(operator, name)
    plain, seven = torch.tensor([2, 3]), torch.tensor(7)
    x = distribute(plain, mesh)
    for pair in ((x, plain), (plain, x)):
        with pytest.raises(TypeError, match="LOCAL_TENSOR"):
            apply(*pair)
    if name != "matmul":
        for other in (seven, 7):
            assert_close(inspect(apply(other, x)), apply(other, plain), rtol=0, atol=0)
            assert_close(inspect(apply(x, other)), apply(plain, other), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_refused_write_does_not_become_a_copy(mesh, name):
    x = distribute(torch.ones(2, dtype=torch.float if name == "truediv" else torch.long), mesh)
    with monarch.Stream("other").borrow(x)[1], pytest.raises(TypeError, match="MUTATING_BORROW"):
        getattr(operator, f"i{name.rstrip('_')}")(x, 1)
    assert x != "a foreign object"


def test_a_data_loader_gives_plain_batches(mesh):
    loader = DataLoader(TensorDataset(torch.arange(8)), batch_size=4, shuffle=True)
    with mesh.activate():
        batches = [distribute(batch, split={"dp": 0}) for (batch,) in loader]
        assert sorted(torch.cat(batches).reduce("dp", "stack").flatten().tolist()) == [*range(8)]


def test_a_tensor_that_is_on_the_mesh_can_be_split(mesh):
    with mesh.activate():
        assert inspect(distribute(torch.arange(4), split={"dp": 0}), dp=1).tolist() == [2, 3]


def test_a_plain_parameter_cannot_take_distributed_data(mesh):
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        nn.Parameter(torch.ones(2)).data = distribute(torch.ones(2), mesh)


def test_a_plain_tensor_is_copied_when_the_op_is_issued(mesh):
    scale, source = torch.tensor(2.0), torch.arange(2.0)
    with mesh.activate(), monarch.coalescing():
        x = torch.empty(2).copy_(source) * scale
        scale.zero_()
        source.zero_()
    assert x.tolist() == [0, 2]


def test_reading_needs_the_ranks_to_agree(mesh):
    with mesh.activate():
        rank = mesh.rank("dp")
        total = (rank + 0.25).reduce("dp")
        assert (total.item(), f"{total:.2f}", bool(total)) == (1.5, "1.50", True)
        assert np.asarray(total.expand(2)).tolist() == [1.5, 1.5]
        assert torch.equal(total, total)
        for read in (rank.item, rank.tolist, rank.nonzero, lambda: torch.save(rank, io.BytesIO())):
            with pytest.raises(RanksDisagree, match=r"(?s)dp=0.*dp=1.*reduce.*inspect"):
                read()


def test_a_failure_names_the_line_and_spares_other_tensors(mesh):
    with mesh.activate():
        table = torch.arange(3.0)
        picked = table.index_select(0, mesh.rank("dp").view(1) * 9)
        with pytest.raises(monarch.RemoteException, match=r"(?s)picked = table.*out of range"):
            inspect(picked + 1)
        assert table.tolist() == [0, 1, 2]


def test_a_remote_function_may_change_a_constant_unannounced(mesh):
    with mesh.activate():
        x = torch.tensor(1.0)
        monarch.remote(lambda x: x.add_(1), propagate="inspect")(x)
        assert x.item() == 2


def test_save_load_and_deepcopy(mesh):
    model = distribute(nn.Linear(2, 2), mesh)
    file = io.BytesIO()
    with mesh.activate():
        torch.save(model.state_dict(), file)
        twin = copy.deepcopy(model)
        x = torch.zeros(4)
        whole, part = copy.deepcopy((x, x[2:]))
        part += 1
        assert (x.tolist(), whole.tolist()) == ([0, 0, 0, 0], [0, 0, 1, 1])
        nn.init.zeros_(model.weight)
        file.seek(0)
        assert torch.load(file)["weight"].tolist() == twin.weight.tolist()
    assert isinstance(twin.weight, nn.Parameter)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert type(saved["weight"]) is torch.Tensor
    model.load_state_dict(saved)
    assert_close(inspect(model.state_dict()), saved)


def test_distribute_takes_arrays_and_dataclasses(mesh):
    batch = dataclasses.make_dataclass("Batch", ["rows", "name"], frozen=True)
    whole = batch(np.arange(4)[::-1], "kept")
    parts = distribute(whole, mesh, split={"dp": 0})
    assert (inspect(parts.rows, dp=1).tolist(), parts.name) == ([1, 0], "kept")
    assert whole.rows.tolist() == [3, 2, 1, 0]


def test_an_optimizer_that_has_stepped_goes_on_once_distributed(mesh):
    def step(model, optimizer):
        optimizer.zero_grad()
        model.weight.square().sum().backward()
        optimizer.step()

    plain = nn.Linear(3, 2)
    pairs = [(m, torch.optim.AdamW(m.parameters(), 0.1)) for m in (plain, copy.deepcopy(plain))]
    for pair in (*pairs, pairs[0]):
        step(*pair)
    moved = distribute(pairs[1], mesh)
    with mesh.activate():
        step(*moved)
    assert_close(inspect(moved[0].weight), plain.weight.detach())


def test_a_module_that_is_refused_stays_as_it_was(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    inputs = torch.ones(2, requires_grad=True)
    expected = model(inputs).tolist()
    held = model[1](inputs)
    with pytest.raises(RuntimeError, match=r"'1\.weight' while a view"):
        distribute(model, mesh)
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
    del held
    assert distribute(model, mesh)(distribute(inputs, mesh)).tolist() == expected


def test_distribute_splits_and_keeps_ties(mesh):
    whole = torch.arange(8).view(2, 4)
    parts = distribute({"x": whole, "name": "kept"}, mesh, split={"dp": 1})
    assert parts["name"] == "kept"
    assert_close(inspect(parts["x"], dp=1), whole[:, 2:])
    with pytest.raises(ValueError, match="evenly"):
        distribute(torch.ones(3), mesh, split={"dp": 0})

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    weight = model[2].weight = model[0].weight
    assert distribute(model, mesh).bfloat16() is model
    assert model[0].weight is model[2].weight is weight
    assert all(isinstance(t, Tensor) for t in model.state_dict().values())
    assert inspect(weight).dtype is torch.bfloat16


def test_an_optimizer_step_makes_no_round_trip_and_no_new_plan(mesh, backend):
    with mesh.activate():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())

        def step(rate):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            model(torch.ones(2, 4)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            mesh.flush()

        step(0.1)
        step(0.2)
        defined = count(backend, Define)
        step(0.3)
    assert (count(backend, Define), count(backend, Fetch)) == (defined, 0)


def test_shards_are_freed_with_their_last_wrapper(mesh, backend):
    with mesh.activate():
        x = torch.ones(2)
        ref, detached = x._handle.ref, x.detach()
        del x
        mesh.flush()
        assert ref not in backend.seen
        del detached
        mesh.flush()
    assert backend.seen.count(ref) == 1


def test_a_dropped_borrow_lets_go_of_its_tensor(mesh, backend):
    with mesh.activate():
        x = torch.ones(2)
        ref, (_, borrow) = x._handle.ref, monarch.Stream("other").borrow(x)
        del x
        borrow.drop()
        mesh.flush()
    assert ref in backend.seen


def test_the_cache_is_bounded(mesh, backend, monkeypatch):
    monkeypatch.setattr(plans, "CAPACITY", 16)
    plans.cache.clear()
    with mesh.activate():
        total = sum(torch.ones(n).sum() for n in range(100))
        gc.collect()
        assert total.item() == 4950
    assert count(backend, Define) - count(backend, Forget) <= 16


def test_backward_runs_where_forward_did(mesh):
    def stage(part, stream):
        with part.activate(), stream.activate():
            x = torch.arange(6.0).view(2, 3).requires_grad_()
            y = x.as_strided((2,), (2,), 1).sum() + x.unbind()[0].prod() + x.cumprod(1).sum()
            return x, y, torch.ones_like(y)

    streams = monarch.Stream("a"), monarch.Stream("b")
    stages = [stage(mesh.slice(dp=at), streams[at]) for at in range(2)]
    torch.autograd.backward([y for _, y, _ in stages], [seed for *_, seed in stages])
    expected, y, _ = stage(no_mesh, streams[0])
    y.backward()
    for (x, *_), stream in zip(stages, streams, strict=True):
        assert x.grad.stream is stream
        assert x.grad.tolist() == expected.grad.tolist()


def test_an_exited_mesh_says_so(mesh):
    with mesh.activate():
        x = torch.ones(2) + 1
        mesh.exit()
        assert type(torch.ones(2)) is torch.Tensor
    for use in (lambda: x + 1, lambda: inspect(x), mesh.activate):
        with pytest.raises(RuntimeError, match="has exited"):
            use()
