"""CUDA programs on a controller with no GPU, seen through the commands that they issue."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import monarch
from monarch.actor.extension import Shape
from monarch.tensor_engine import connect
from monarch.tensor_engine.backend import Define


class Listener:
    shape = Shape.of({"host": 2048, "gpu": 8})
    cuda, computes = True, False

    def __init__(self):
        self.ops = []

    def submit(self, batch):
        self.ops += [command.op for command in batch if type(command) is Define]

    def close(self):
        self.ops.clear()


@pytest.fixture
def issued():
    """Activate a mesh, and give a function that finds the ops of a name."""
    backend = Listener()
    mesh = connect(backend)

    def issued(name):
        mesh.flush()
        return [op for op in backend.ops if op.name.startswith(f"aten.{name}.")]

    with mesh.activate():
        yield issued
    mesh.exit()


def test_every_way_to_ask_for_cuda(issued):
    x = torch.ones(2).cuda()
    tensors = [
        *(x, torch.ones(2, device="cuda:0"), torch.ones(2).to("cuda"), torch.ones(2).to(x)),
        *(torch.tensor([1, 2], device=x.device), x.new_tensor([1]), x.new_zeros(3), x[[0]]),
        *(torch.arange(3, device=0), x.reduce("gpu"), x * torch.tensor(2.0), x.nonzero()),
    ]
    with torch.device("cuda"):
        tensors += [torch.empty(2), torch.tensor(1.0)]
    assert [(t.is_cuda, t.is_meta, t.device.type) for t in tensors] == [(True, False, "cuda")] * 14
    assert x.cuda() is x
    assert x.cpu().device.type == "cpu"
    assert monarch.inspect(x).tolist() == x.tolist() == [0, 0]
    assert issued("arange")[0].kwargs["device"] == torch.device("cuda")
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(2)
    torch.cuda.synchronize()


def test_a_model_trains_under_autocast(issued):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(10, 32), layer, nn.Linear(32, 10))
    model[2].weight = model[0].weight
    model.cuda()
    assert model[2].weight is model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.zeros(2, 8, dtype=torch.long, device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert (logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    assert {(p.grad.device.type, p.grad.dtype) for p in model.parameters()} == {
        ("cuda", torch.float32)
    }
    assert issued("_scaled_dot_product_flash_attention_backward")
    assert issued("_foreach_addcdiv_")


def test_kernels_and_propagators_that_index_or_copy(issued):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, device="cuda"), nn.BatchNorm2d(4, device="cuda"))
    y = model(torch.rand(2, 3, 5, 5, device="cuda"))
    y[y > 0].sum().backward()
    first = monarch.remote(print, propagate=lambda x: x[0].contiguous())(y.detach())
    assert (first.shape, first.is_cuda, model[0].weight.grad.is_cuda) == ((4, 3, 3), True, True)


def test_masked_attention_is_fused_too(issued):
    q = torch.rand(1, 2, 5, 8, device="cuda", requires_grad=True)
    mask = torch.ones(5, 5, dtype=torch.bool, device="cuda")
    F.scaled_dot_product_attention(q, q, q, mask).sum().backward()
    assert issued("_scaled_dot_product_efficient_attention_backward")
    assert not issued("bmm")


def test_backward_may_ask_for_cuda(issued):
    x = torch.rand(4, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: x * torch.rand(4, device=x.device), x, use_reentrant=False)
    y.as_strided((2,), (2,)).sum().backward()
    assert x.grad.is_cuda


@pytest.mark.gpu
def test_a_real_gpu_gives_what_the_cpu_does():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0), torch.randn(8, 2, 32)
    expected = model(x).detach()
    with monarch.local_mesh(gpus_per_host=1) as mesh, mesh.activate():
        actual = monarch.inspect(monarch.distribute(model).cuda()(x.cuda()))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)
