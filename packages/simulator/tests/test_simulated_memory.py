"""Predicted memory, and CUDA programs on a machine with no GPU."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monarch
from monarch.common import _C
from monarch.common.mock_cuda import mock_cuda, mock_cuda_guard, unmock_cuda
from monarch.simulator import OutOfMemoryWarning
from monarch.simulator._mock_cuda import SkipKernels

MB = 10**6


def megabytes(count, **options):
    return torch.ones(count * MB, dtype=torch.uint8, **options)


def test_a_storage_counts_until_its_last_view_is_released(simulate):
    simulator = simulate(1, 2)
    a = megabytes(10)
    view = a[:5]
    del a
    b = megabytes(20)
    b.add_(1)
    assert simulator.report().peak_memory_bytes == 30 * MB
    del view, b
    megabytes(25)
    assert simulator.report().peak_memory_bytes == 30 * MB
    kept = [megabytes(25), megabytes(6)]
    assert simulator.report().peak_memory_bytes == sum(t.numel() for t in kept)


def test_the_peak_of_a_training_step(simulate):
    simulator = simulate()
    weights = [torch.empty(100, 100, requires_grad=True) for _ in range(3)]
    x = h = torch.empty(5000, 100)
    for weight in weights:
        h = h @ weight
    h.backward(torch.empty_like(x))
    # In the middle layer's backward: x, the first and last activations, the gradients of all
    # three, the weights, and two of their gradients.
    assert simulator.report().peak_memory_bytes == 4 * (6 * x.numel() + 5 * 100 * 100)


def test_a_tensor_that_is_resized_takes_its_new_size(simulate):
    simulator = simulate()
    a, out = megabytes(10), megabytes(0)
    torch.add(a, 1, out=out)
    assert simulator.report().peak_memory_bytes == 20 * MB


def test_memory_is_freed_after_ranks_part_ways(simulate):
    simulator = simulate(1, 4, group_workers=True)
    shared = megabytes(10)
    with simulator.mesh.slice(gpu=2).activate():
        own = megabytes(5)
    del shared
    megabytes(12)
    peaks = {group.ranks: group.peak_memory_bytes for group in simulator.report().groups}
    assert peaks == {(0, 1, 3): 12 * MB, (2,): 12 * MB + own.numel()}


def test_a_borrow_keeps_its_source_alive_and_costs_nothing(simulate):
    simulator = simulate()
    side = monarch.Stream("side")
    alias, borrow = side.borrow(megabytes(10))
    megabytes(3)
    with side.activate():
        alias.view(-1, 2)
    borrow.drop()
    megabytes(12)
    assert simulator.report().peak_memory_bytes == 13 * MB


def test_a_report_since_another_leaves_out_earlier_peaks(simulate):
    simulator = simulate()
    kept = megabytes(1)
    megabytes(50)
    first = simulator.report()
    megabytes(2)
    assert simulator.report(since=first).peak_memory_bytes == kept.numel() + 2 * MB


def test_overflow_warns_with_the_line_at_fault(simulate):
    simulator = simulate(1, 2)
    fits = megabytes(600)
    with simulator.mesh.slice(gpu=1).activate():
        too_much = torch.empty(150 * MB)
    with pytest.warns(OutOfMemoryWarning, match=r"ranks 1: (?s:.*)too_much = torch.empty") as seen:
        report = simulator.report()
    assert not report.fits
    assert report.peak_memory_bytes == fits.numel() + 4 * too_much.numel()
    assert str(seen[0].message) in str(report)


def test_a_cuda_programs_cpu_tensors_are_host_memory(simulate):
    simulator = simulate(hardware="h100")
    host = megabytes(500)
    before = simulator.report()
    device = host[: 100 * MB].cuda()
    assert simulator.report().peak_memory_bytes == device.numel()
    assert simulator.report(since=before).seconds == pytest.approx(100 * MB / 50e9, rel=0.01)


def test_a_model_far_larger_than_ram_trains_under_autocast(simulate):
    simulator = simulate(hardware="h100")
    width = 2**20
    model = nn.Sequential(nn.Linear(width, width, bias=False), nn.GELU()).cuda()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        out = model(torch.randn(8, width, device="cuda"))
    out.float().sum().backward()
    assert (out.dtype, out.device.type) == (torch.bfloat16, "cuda")
    assert model[0].weight.grad.is_cuda
    with pytest.warns(OutOfMemoryWarning):
        assert simulator.report().peak_memory_bytes > 2 * 4 * width**2


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_attention_is_the_fused_kernel(simulate, device):
    simulator = simulate()
    length, options = 16384, {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
    q, k, v = (torch.empty(1, 4, length, 64, **options) for _ in range(3))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    out.backward(torch.empty_like(out))
    report = simulator.report()
    assert report.peak_memory_bytes < 12 * 2 * q.numel()
    assert report.seconds == pytest.approx(3.5 * 2 * length * q.numel() / 4e12, rel=0.01)


def test_fetches_give_zeros_of_the_right_shape(simulate):
    simulate(2, 2)
    x = torch.ones(2, 3, device="cuda")
    fetched, counts = monarch.inspect((x, x.long()))
    with monarch.no_mesh.activate():
        assert torch.equal(fetched, torch.zeros(2, 3))
        assert torch.equal(counts, torch.zeros(2, 3, dtype=torch.long))


def test_mocked_cuda_gives_shapes_through_forward_and_backward():
    _C.patch_cuda()
    with mock_cuda_guard(), torch.autograd.set_multithreading_enabled(False):
        model = nn.Sequential(nn.Linear(3, 5), nn.ReLU()).to("cuda")
        out = model(torch.rand(10, 3).cuda() + torch.ones(3, device="cuda:0"))
        F.cross_entropy(out, torch.randint(5, (10,)).to("cuda")).backward()
        assert (out.shape, out.device.type, out.is_cuda) == ((10, 5), "cuda", True)
        assert model[0].weight.grad.cpu().shape == (5, 3)
        assert (out.sum().item(), out[0].tolist()) == (0, [0] * 5)
        assert (torch.ones(2) + 1).tolist() == [2, 2]


def test_a_mocked_program_may_read_values():
    with mock_cuda_guard():
        x = torch.ones(4, 4, device=0)
        assert f"{x.sum():.1f}" == "0.0"
        assert torch.equal(x, x.to(0))
        chosen = x[x > 0]
        assert (chosen.dim(), chosen.get_device(), x.nonzero().size(1)) == (1, 0, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tells by the absence of a GPU")
def test_the_mock_nests_and_covers_one_thread():
    def works():
        try:
            return torch.ones(1, device="cuda").is_cuda
        except (AssertionError, RuntimeError):
            return False

    elsewhere = []
    mock_cuda()
    try:
        with mock_cuda_guard():
            thread = threading.Thread(target=lambda: elsewhere.append(works()))
            thread.start()
            thread.join()
        assert works()
    finally:
        unmock_cuda()
    assert elsewhere == [False]
    assert not works()


def test_the_mock_of_a_real_device_runs_no_kernel():
    """The CPU stands in for a GPU."""
    x = torch.ones(4, 3)
    with SkipKernels("cpu"):
        same, product = x.add_(1), x.t() @ x
    assert same is x
    assert x.tolist() == [[1] * 3] * 4
    assert (product.shape, product.device.type) == ((3, 3), "cpu")


@pytest.mark.gpu
def test_a_mocked_gpu_launches_nothing():
    x = torch.ones(4, device="cuda")
    with mock_cuda_guard():
        x.add_(1)
    assert x.tolist() == [1] * 4
