"""Split a two-layer MLP across processes, and check it against the whole one.

The first weight is split by rows and the second by columns, so a forward pass needs one reduce.
"""

import torch
import torch.nn.functional as F

import monarch
from monarch.actor import this_host


@monarch.grad_function
def copy_to_shards(x):
    """Every process starts from the same input, so its gradient is the sum of theirs."""
    return x.view_as(x), lambda grad: grad.reduce("tp")


@monarch.grad_function
def sum_shards(x):
    return x.reduce("tp"), lambda grad: grad


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


def main() -> None:
    torch.manual_seed(0)
    x, up, down = (torch.randn(shape, requires_grad=True) for shape in [(4, 8), (32, 8), (8, 32)])
    expected = mlp(x, up, down)
    expected.mean().backward()

    procs = this_host().spawn_procs(per_host={"tp": 2})
    inputs = monarch.distribute(x, procs)
    up_shard = monarch.distribute(up, procs, split={"tp": 0})
    down_shard = monarch.distribute(down, procs, split={"tp": 1})
    with procs.activate():
        output = sum_shards(mlp(copy_to_shards(inputs), up_shard, down_shard))
        output.mean().backward()
        up_grad = up_shard.grad.reduce("tp", "stack").flatten(0, 1)

    actual = monarch.inspect((output, inputs.grad, up_grad))
    torch.testing.assert_close(actual, (expected, x.grad, up.grad), rtol=1e-4, atol=1e-4)
    print("the output and the gradients match the unsplit layer")


if __name__ == "__main__":
    main()
