"""Train a model whose two stages live on different processes, and check it against one process.

The controller does not wait for an op, so the first stage starts on a microbatch while the second
is still busy with the one before.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import monarch
from monarch.actor import this_host

MICROBATCHES = 4


@monarch.grad_function
def send(x, *, to):
    origin = x.mesh
    return x.to_mesh(to), lambda grad: grad.to_mesh(origin)


def train(stages, inputs, targets, between):
    optimizers = [torch.optim.SGD(stage.parameters(), lr=0.1) for stage in stages]
    history = []
    for _ in range(10):
        pairs = zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True)
        losses = [F.mse_loss(stages[1](between(stages[0](x))), y) for x, y in pairs]
        loss = torch.stack(losses).mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        history.append(loss.item())
    return history


def main() -> None:
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(8, 32), nn.Tanh()), nn.Linear(32, 1)]
    inputs = torch.randn(32, 8)
    targets = inputs.sum(1, keepdim=True).sin()
    expected = train(copy.deepcopy(stages), inputs, targets, lambda x: x)

    procs = this_host().spawn_procs(per_host={"stage": 2})
    first, second = procs.slice(stage=0), procs.slice(stage=1)
    stages[0], inputs = monarch.distribute((stages[0], inputs), first)
    stages[1], targets = monarch.distribute((stages[1], targets), second)
    losses = train(stages, inputs, targets, lambda x: send(x, to=second))

    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, as in one process")


if __name__ == "__main__":
    main()
