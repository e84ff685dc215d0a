"""The tensor engine's cost for each op, against eager PyTorch."""

import contextlib
import time

from harness.model import Row, beats, check, micros, millis, under, within

from groups.failure import growth

tiny = Row("tiny_op", "A tiny tensor op", "µs", [within("eager", 6), beats("torchmonarch", 25)], 5)
compiled = Row("compiled_op", "A tiny op replayed by compile", "µs", [within("eager", 2)], 5)
mlp = Row("mlp_step", "An 8-layer MLP's training step", "ms", [within("eager", 1.25)], 5)
wide = Row("op_cpu_16", "Controller CPU an op, 16 procs", "µs", [within("1 proc", 1.5)], 5)
leak = Row("leak_steps", "Memory growth, 2,000 steps", "MiB", [under(10, "MiB")], 1)


def mesh(count=1):
    import torch  # noqa: F401

    from monarch.actor import this_host

    return this_host().spawn_procs(per_host={"gpus": count})


def add_ones(x, count):
    for _ in range(count):
        x = x + 1
    return x


def chains(procs, length, advance=None, **options):
    """Microseconds an op, from the first op of a chain until its result is back here."""
    import torch

    advance = advance or (lambda x: add_ones(x, length))
    if procs is None:
        active, fetch = contextlib.nullcontext, torch.clone
    else:
        import monarch

        active, fetch = procs.activate, monarch.inspect

    def chain(i):
        with active():
            result = fetch(advance(torch.zeros(4)))
        check(result.tolist(), [length] * 4)

    return micros(chain, 2, per=length, **options)


@tiny.case("ours")
def _(effort):
    yield from chains(mesh(), effort(5000))


@tiny.case("torchmonarch")
def _(effort):
    yield from chains(mesh(), effort(250))


@tiny.case("eager", system="floor")
@compiled.case("eager", system="floor")
def _(effort):
    yield from chains(None, effort(5000))


@compiled.case("ours")
def _(effort):
    import monarch

    block, replays = monarch.compile(lambda x: add_ones(x, 100)), effort(50)

    def advance(x):
        for _ in range(replays):
            x = block(x)
        return x

    yield from chains(mesh(), 100 * replays, advance)


@wide.case("ours")
def _(effort):
    yield from chains(mesh(effort(16)), effort(2000), clock=time.process_time)


@wide.case("1 proc", system="ours")
def _(effort):
    yield from chains(mesh(), effort(2000), clock=time.process_time)


def training_step(width):
    """Build a model wherever tensors are now made. Return a function that takes one step."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(width, width), nn.ReLU())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, wanted = torch.randn(width, width), torch.rand(width, width)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), wanted)
        loss.backward()
        optimizer.step()
        return loss.item()

    first = step()
    return lambda i=0: check(0 < step() < first, True)


@mlp.case("ours")
def _(effort):
    with mesh().activate():
        yield from millis(training_step(256), effort(20))


@mlp.case("eager", system="floor")
def _(effort):
    yield from millis(training_step(256), effort(20))


@leak.case("ours")
def _(effort):
    with mesh().activate():
        yield growth(training_step(32), effort(2000))
