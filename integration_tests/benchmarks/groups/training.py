"""Whole training steps on 2 procs, against the same model under torchrun."""

import contextlib
import math
import subprocess
import sys
from collections import deque
from pathlib import Path

from harness.model import Row, check, millis, within

EXAMPLES = str(Path(__file__).resolve().parents[3] / "docs/examples")

example = Row("example_step", "The training example's step", "ms", [within("torchrun", 1.05)], 5)
gpt2 = Row("gpt2_step", "A distilgpt2 step, tensor engine", "ms", [within("torchrun", 1.1)], 5)


def load_example():
    sys.path.append(EXAMPLES)
    import train

    return train, (train.default_text(), 800, 32, 0)


def distilgpt2():
    """The architecture, with random weights: speed is the same and nothing is downloaded."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=6)), torch.randint(50257, (8, 128))


def gpt2_step(model, tokens, around_backward=contextlib.nullcontext, read=float):
    """Return a function that takes one step and gives its loss."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        with around_backward():
            loss.backward()
        optimizer.step()
        return read(loss.detach())

    # DDP lays out its buckets anew in its second step, which this makes the warm-up round.
    first = step()

    def learning_step():
        loss = step()
        check(loss < first, True)
        return loss

    return learning_step


def checked(loss):
    check(math.isfinite(loss) and loss > 0, True)


@example.case("ours")
def _(effort):
    from monarch.actor import this_host
    from monarch.spmd import setup_torch_elastic_env

    train, arguments = load_example()
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    setup_torch_elastic_env(procs)
    trainers, count = procs.spawn("trainer", train.Trainer, *arguments), effort(20)

    def steps(i):
        # One call ahead, as the example runs them.
        pending = deque([trainers.step.call()])
        for step in range(count):
            if step + 1 < count:
                pending.append(trainers.step.call())
            checked(sum(pending.popleft().get().values()))

    yield from (total / count for total in millis(steps, 1))


@gpt2.case("ours")
def _(effort):
    import monarch
    from monarch.actor import this_host

    sys.path.append(EXAMPLES)
    from finetune_gpt2 import averaging_gradients

    model, tokens = distilgpt2()
    procs = this_host().spawn_procs(per_host={"gpus": 2})
    model = monarch.distribute(model, procs)
    tokens = monarch.distribute(tokens, procs, split={"gpus": 0})

    stream = monarch.Stream("communication")

    def read(loss):
        # A worker runs commands in order, so the loss arrives after the optimizer's step.
        return monarch.inspect(loss).item()

    with procs.activate():
        step = gpt2_step(model, tokens, lambda: averaging_gradients(model, "gpus", stream), read)
        for sample in millis(lambda i: checked(step()), 1):
            model.transformer.ln_f.weight.tolist()  # raises unless the ranks agree
            yield sample


def under_torchrun(name, count):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, *launch, "-m", "groups.training", name, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        try:
            while True:
                run.stdin.write(b"\n")
                yield next(float(line.split()[1]) for line in run.stdout if line[:3] == b"ms ")
        finally:
            run.stdin.close()


@example.case("torchrun", system="floor")
def _(effort):
    yield from under_torchrun("example", effort(20))


@gpt2.case("torchrun", system="floor")
def _(effort):
    yield from under_torchrun("gpt2", 1)


def torchrun_rank(name, count):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if name == "example":
        train, arguments = load_example()
        step = train.Learner(*arguments).step
    else:
        model, tokens = distilgpt2()
        step = gpt2_step(torch.nn.parallel.DistributedDataParallel(model), tokens.chunk(2)[rank])
    samples = millis(lambda i: checked(step()), int(count))
    while True:
        wanted = [rank == 0 and bool(sys.stdin.readline())]
        dist.broadcast_object_list(wanted)
        if not wanted[0]:
            return dist.destroy_process_group()
        sample = next(samples)
        if rank == 0:
            print("ms", sample, flush=True)


if __name__ == "__main__":
    torchrun_rank(*sys.argv[1:])
