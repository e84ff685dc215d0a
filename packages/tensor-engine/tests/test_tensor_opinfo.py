"""PyTorch's own samples for each op, forward and backward, on a mesh against eager.

CI runs a seeded subset. `-m slow` runs every op, and holds docs/tensor-ops.md to the result.
"""

import itertools
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[3] / "docs" / "tensor-ops.md"

# Their results are uninitialised memory.
UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
# LAPACK does not promise the same digits on every run, so only the full survey has these.
UNSTEADY = ("linalg.", "svd", "pca", "pinverse", "cholesky", "lu")


def compare(op, sample, mesh):
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    import monarch

    def copied(tensor, move):
        if tensor.layout is not torch.strided:
            return move(tensor)
        # The whole storage, so that strides and offsets are the sample's.
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        flat = move(tensor.detach().as_strided((length,), (1,), 0).clone())
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.detach().requires_grad_(tensor.requires_grad)

    def arguments(move):
        given = (sample.input, sample.args, sample.kwargs)
        return tree_map(lambda x: copied(x, move) if isinstance(x, torch.Tensor) else x, given)

    def differentiable(tree):
        return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]

    def run(given):
        first, args, kwargs = given
        torch.manual_seed(0)
        result = op(first, *args, **kwargs)
        outputs, inputs = differentiable(result), differentiable(given)
        if op.name in UNINITIALISED:
            return torch.zeros_like(result)
        grads = ()
        if outputs and inputs:
            seeds = [torch.linspace(0.5, 1.5, t.numel()).to(t.dtype).view(t.shape) for t in outputs]
            grads = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        changed = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor)]
        return tree_leaves(result), grads, changed

    try:
        expected = run(arguments(lambda tensor: tensor))
    except Exception:
        return  # eager has no answer to compare with
    given = arguments(lambda tensor: monarch.distribute(tensor, mesh))
    with mesh.activate():
        actual = monarch.inspect(run(given))
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    except (AssertionError, TypeError) as difference:
        raise Wrong(str(difference)) from None


class Wrong(Exception):
    pass


def survey(count, samples_each, only=None):
    """Print a line for each op. Importing the samples changes torch, so this runs apart."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    import monarch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    ops = [op for op in ops if op.full_name in only] if only else ops
    if count < len(ops):
        ops = [op for op in ops if not op.name.startswith(UNSTEADY)]
    mesh = monarch.python_local_mesh(gpus=1)
    with mesh.activate():
        monarch.remote("torch.set_num_threads", propagate="inspect")(1)
    for op in random.Random(0).sample(ops, min(count, len(ops))):
        torch.manual_seed(0)
        grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32, grad), 200))
        verdict, detail = "agrees", ""
        for sample in random.Random(0).sample(samples, min(samples_each, len(samples))):
            try:
                compare(op, sample, mesh)
            except Exception as error:
                verdict = "wrong" if isinstance(error, Wrong) else "raises"
                detail = " ".join(f"{type(error).__name__}: {error}".split())[-300:]
                if verdict == "wrong":
                    break
        print("OP", verdict, op.full_name, detail, flush=True)


def check(count, samples_each, timeout):
    command = [sys.executable, __file__, str(count), str(samples_each)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    verdicts = re.findall(r"^OP (\w+) (\S+) (.*)$", done.stdout, re.MULTILINE)
    listed = set(re.findall(r"`([\w.]+)`", MANUAL.read_text(encoding="utf-8")))
    surprises = [
        v for v in verdicts if v[0] == "wrong" or (v[0] == "raises" and v[1] not in listed)
    ]
    assert surprises == []
    return [verdict for verdict, _, _ in verdicts]


def test_a_sample_of_ops_agrees_with_eager():
    assert len(check(80, 2, timeout=280)) == 80


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_op_agrees_with_eager_or_raises():
    verdicts = check(10_000, 12, timeout=3500)
    assert verdicts.count("agrees") >= 0.95 * len(verdicts) > 500


if __name__ == "__main__":
    survey(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
