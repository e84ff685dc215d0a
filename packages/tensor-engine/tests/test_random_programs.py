"""Random programs on a 2 x 2 mesh against plain tensors, one for each rank."""

import functools
import math
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from in_process import InProcessBackend

import monarch
from monarch.actor.extension import Shape
from monarch.tensor_engine import connect

RANKS = range(4)
GROUPS = {("a",): [(0, 2), (1, 3)], ("b",): [(0, 1), (2, 3)], ("a", "b"): [(0, 1, 2, 3)]}
FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bxor": torch.bitwise_xor,
}
SOUND = math.inf


@dataclass
class Value:
    tensor: torch.Tensor
    shards: list
    failures: list  # by rank, the number of the earliest; one list for all views of a storage


@monarch.remote(propagate=lambda x, *_: torch.empty_like(x))
def copy_unless(x, rank, victim, number):
    if rank.item() == victim:
        raise ValueError(f"injected #{number}#")
    return x.clone()


@monarch.remote(propagate=lambda x, *_: x.add_(1))
def bump_unless(x, rank, victim, number):
    if rank.item() == victim:
        raise ValueError(f"injected #{number}#")
    return x.add_(1)


@monarch.remote(propagate=lambda x, *_: x.new_empty(x.shape))
def sum_unless(x, group, rank, victim, number):
    if rank.item() == victim:
        raise ValueError(f"injected #{number}#")
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def members(dims, rank):
    return next(group for group in GROUPS[dims] if rank in group)


class Program:
    def __init__(self, mesh, side, seed):
        self.mesh, self.side, self.random = mesh, side, random.Random(seed)
        self.values, self.injected = [], 0
        self.outcomes = set()
        with mesh.activate():
            self.rank = mesh.rank(("a", "b"))

    def add(self, tensor, shards, failures):
        self.values.append(Value(tensor, shards, failures))

    def pick(self):
        return self.random.choice(self.values[-8:])

    def partner(self, x):
        return self.random.choice([y for y in self.values if y.tensor.shape == x.tensor.shape])

    def new(self):
        shape = self.random.choice([(2, 2), (2, 3), (2, 2, 2), (4,)])
        start = self.random.randrange(50)

        def make(rank):
            return torch.arange(start, start + math.prod(shape)).reshape(shape) * (rank + 1)

        with self.mesh.activate():
            tensor = make(self.rank)
        self.add(tensor, [make(rank) for rank in RANKS], [SOUND] * 4)

    def view(self):
        x = self.pick()
        views = [lambda t: t[None], lambda t: t.detach()]
        if x.tensor.dim():
            views += [lambda t: t[-1], lambda t: t[..., 1:], lambda t: t.transpose(0, -1)]
            views += [lambda t: t[::2]]
        view = self.random.choice(views)
        if x.tensor.numel() and x.tensor.dim() < 5:
            self.add(view(x.tensor), [view(shard) for shard in x.shards], x.failures)

    def binary(self):
        y = self.partner(x := self.pick())
        op = self.random.choice([torch.add, torch.mul, torch.sub, torch.maximum])
        shards = list(map(op, x.shards, y.shards))
        self.add(op(x.tensor, y.tensor), shards, list(map(min, x.failures, y.failures)))

    def in_place(self):
        y = self.partner(x := self.pick())
        name = self.random.choice(["add_", "mul_", "copy_"])
        for target, source in zip([x.tensor, *x.shards], [y.tensor, *y.shards], strict=True):
            getattr(target, name)(source.clone())
        x.failures[:] = map(min, x.failures, y.failures)

    def free(self):
        if len(self.values) > 1:
            self.values.pop(self.random.randrange(len(self.values)))

    def _reduced(self, x, dims, reduction):
        def combine(shards):
            if reduction == "stack":
                return torch.stack(shards)
            return functools.reduce(FOLDS[reduction], shards)

        shards = [combine([x.shards[peer] for peer in members(dims, rank)]) for rank in RANKS]
        return shards, [min(x.failures[peer] for peer in members(dims, rank)) for rank in RANKS]

    def reduce(self):
        x, dims = self.pick(), self.random.choice(list(GROUPS))
        reduction = self.random.choice([*FOLDS, "stack"] if len(dims) == 1 else list(FOLDS))
        scatter = len(dims) == 1 and x.tensor.shape[:1] == (2,) and self.random.random() < 0.5
        shards, failures = self._reduced(x, dims, reduction)
        if scatter:
            axis = 1 if reduction == "stack" else 0
            shards = [shards[r].select(axis, members(dims, r).index(r)).clone() for r in RANKS]
        if x.tensor.dim() < 5:
            self.add(x.tensor.reduce(dims, reduction, scatter=scatter), shards, failures)

    def reduce_in_place(self):
        x, dims = self.pick(), self.random.choice(list(GROUPS))
        y = self.pick()
        chosen = [x] if y.failures is x.failures else [x, y]
        monarch.reduce_([each.tensor for each in chosen], dims, "sum")
        for each in chosen:
            shards, each.failures[:] = self._reduced(each, dims, "sum")
            for target, source in zip(each.shards, shards, strict=True):
                target.copy_(source)

    def broadcast(self):
        x, row = self.pick(), self.random.randrange(2)
        senders = [2 * row + rank % 2 for rank in RANKS]
        tensor = x.tensor.slice_mesh(a=row).to_mesh(self.mesh)
        self.add(tensor, [x.shards[s].clone() for s in senders], [x.failures[s] for s in senders])

    def shared_borrow(self):
        x = self.pick()
        main = monarch.get_active_stream()
        alias, borrow = self.side.borrow(x.tensor)
        with borrow, self.side.activate():
            tensor = (alias * 3).to_mesh(self.mesh, stream=main)
        self.add(tensor, [shard * 3 for shard in x.shards], list(x.failures))

    def mutable_borrow(self):
        x = self.pick()
        alias, borrow = self.side.borrow(x.tensor, mutable=True)
        rank, rank_borrow = self.side.borrow(self.rank)
        with borrow, rank_borrow, self.side.activate():
            bump_unless(alias, rank, *self._inject(x.failures))
        for shard in x.shards:
            shard.add_(1)

    def _inject(self, failures, dims=None):
        """Choose whether a rank raises, and note it in `failures`."""
        self.injected += 1
        victim = self.random.randrange(16)
        if victim in RANKS and failures[victim] == SOUND:
            for rank in members(dims, victim) if dims else [victim]:
                failures[rank] = self.injected
        return victim, self.injected

    def remote_call(self):
        x = self.pick()
        failures = list(x.failures)
        tensor = copy_unless(x.tensor, self.rank, *self._inject(failures))
        self.add(tensor, [shard.clone() for shard in x.shards], failures)

    def group_call(self):
        x, dims = self.pick(), self.random.choice(list(GROUPS))
        shards, failures = self._reduced(x, dims, "sum")
        group = self.mesh.process_group(dims)
        tensor = sum_unless(x.tensor, group, self.rank, *self._inject(failures, dims))
        self.add(tensor, shards, failures)

    def check(self, x=None):
        x, rank = x or self.pick(), self.random.choice(RANKS)
        fetched = monarch.fetch_shard(x.tensor, a=rank // 2, b=rank % 2)
        self.outcomes.add(min(x.failures) == SOUND)
        if min(x.failures) == SOUND:
            torch.testing.assert_close(fetched.result(timeout=120), x.shards[rank])
        else:
            with pytest.raises(monarch.RemoteException, match=f"#{min(x.failures)}#"):
                fetched.result(timeout=120)

    def run(self, steps):
        actions = [self.new, self.new, self.view, self.view, self.binary, self.in_place, self.free]
        actions += [self.reduce, self.reduce_in_place, self.broadcast, self.shared_borrow]
        actions += [self.mutable_borrow, self.remote_call, self.group_call, self.check]
        self.new()
        for _ in range(steps):
            self.random.choice(actions)()
        for value in self.values:
            self.check(value)


@pytest.fixture(scope="module")
def grid():
    mesh = connect(InProcessBackend(Shape.of({"a": 2, "b": 2})))
    yield mesh, monarch.Stream("side")
    try:
        mesh.exit()
    except monarch.RemoteException as unseen:  # its tensor was freed before any fetch
        assert "injected" in str(unseen)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_programs_agree_with_a_reference(grid, seeds):
    outcomes = set()
    for seed in seeds:
        program = Program(*grid, seed)
        print("seed", seed)
        program.run(80)
        outcomes |= program.outcomes
    assert outcomes == {True, False}, "both sound and poisoned values should have been fetched"
