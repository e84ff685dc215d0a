"""Unchanged programs that branch on values, or ask about their device."""

import json

import pytest
import torch
from pytest import approx
from torch import nn

import monarch


def test_a_loop_on_an_integer_flag_ends(simulate):
    simulate(1, 2)
    left = torch.tensor([2, 3], device="cuda")
    seen = []
    for _ in range(5):
        if left.max() == 0:
            break
        left.sub_(1).clamp_(min=0)
        seen.append(left.tolist())
    assert seen == [[1, 2], [0, 1], [0, 0]]


def test_values_follow_views_borrows_and_transfers(simulate):
    mesh = simulate(2, 4).mesh
    mask = torch.zeros(2, 3, dtype=torch.long, device="cuda")
    mask[0] = 1
    assert mask.sum().reduce(("host", "gpu")).item() == 24
    side = monarch.Stream("side")
    alias, borrow = side.borrow(mask, mutable=True)
    with side.activate():
        alias.add_(1)
    borrow.drop()
    assert mask.slice_mesh(host=0).to_mesh(mesh.slice(host=1)).tolist() == [[2] * 3, [1] * 3]


def test_random_numbers_and_large_tensors_count_as_zeros(simulate):
    simulate()
    counts = torch.ones(3, dtype=torch.long)
    assert torch.isfinite(torch.randn(3).sum())
    assert (counts // torch.randint(1, 9, (3,))).tolist() == [0] * 3
    assert counts.random_(1, 9).tolist() == [0] * 3
    assert not torch.ones(2**40, dtype=torch.bool).all()


def test_floats_made_from_constants_are_followed_and_others_never_become_nan(simulate):
    simulate(1, 2)
    scale = torch.ones(3, device="cuda")
    assert scale.bool().all()
    assert scale.sum().reduce("gpu").item() == 6
    assert torch.distributions.Normal(0 * scale, scale).rsample().shape == (3,)
    first, noise = scale[0], torch.randn(3, device="cuda")
    scale.mul_(noise)
    assert [first.item(), (first / first).item(), noise.log().sum().item()] == [0, 0, 0]


def test_reading_from_a_tensor_larger_than_ram_allocates_nothing(simulate):
    simulate()
    table = torch.empty(2**20, 2**20, device="cuda")
    assert table[torch.arange(2**20, device="cuda") < 3].shape == (3, 2**20)


def test_a_model_is_built_on_cuda_in_each_usual_way(simulate):
    simulator = simulate()
    torch.cuda.set_device(torch.cuda.current_device())
    with torch.device("cuda"), torch.cuda.device(0), torch.cuda.nvtx.range("build"):
        models = [nn.Linear(1000, 1000, bias=False)]
        assert torch.tensor([1, 2]).is_cuda
        assert torch.tensor([1, 2]).tolist() == [1, 2]
        assert not torch.ones(1, device="cpu").is_cuda
    models.append(nn.Linear(1000, 1000, bias=False, device="meta").to_empty(device="cuda"))
    assert simulator.report().peak_memory_bytes == approx(8e6)
    batch = torch.ones(2, 1000).pin_memory().to("cuda", non_blocking=True)
    nn.Sequential(*models)(batch).sum().backward()
    assert all(model.weight.grad.is_cuda for model in models)


def test_the_default_device_may_be_cuda(simulate):
    simulate()
    torch.set_default_device("cuda")
    try:
        made = [torch.ones(2), torch.tensor([1, 2]), torch.as_tensor(torch.ones(2, device="cpu"))]
        assert all(tensor.is_cuda for tensor in made)
        assert made[1][[1]].item() == 2
    finally:
        torch.set_default_device(None)


def test_a_resized_tensor_counts_at_its_new_size(simulate):
    simulator = simulate()
    x = torch.empty(250, device="cuda").resize_(1000)
    assert simulator.report().peak_memory_bytes == 1000 + 4000
    del x
    torch.empty(2000, device="cuda")
    assert simulator.report().peak_memory_bytes == 8000


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_remote_function_with_no_propagator_costs_its_ops(simulate, device):
    def power(x, times):
        y = x
        for _ in range(times):
            y = y @ x
        return y.sum()

    reports = []
    for function in (power, monarch.remote(power)):
        simulator = simulate(simulate_mode="everything")
        x = torch.empty(1000, 1000, device=device)
        for times in (3, 1, 3):
            function(x, times)
        reports.append(simulator.report())
    inline, remote = reports
    assert remote.seconds == approx(inline.seconds)
    assert remote.peak_memory_bytes == inline.peak_memory_bytes == 12e6
    assert remote.groups[0].flop_utilization == approx(inline.groups[0].flop_utilization)
    assert remote.opaque_functions == ()
    simulator.mesh.exit()
    replayed = monarch.Simulator.replay(
        "command_history.pkl", hardware=simulator._timeline.hardware
    )
    assert replayed.report() == remote


def test_the_report_names_ops_whose_arithmetic_is_not_counted(simulate):
    simulator = simulate()
    x = torch.empty(100, 100, device="cuda")
    torch.linalg.matrix_exp(x).norm()
    assert simulator.report().opaque_functions == ("aten.linalg_matrix_exp",)


def test_an_integer_product_runs_at_the_rate_of_the_narrowest_float(simulate):
    simulator = simulate()
    x = torch.empty(4096, 4096, dtype=torch.int8, device="cuda")
    torch._int_mm(x, x)
    assert simulator.report().seconds == approx(2 * 4096**3 / 4e12)


@pytest.mark.parametrize(("hardware", "capability"), [("a100", (8, 0)), ("h100", (9, 0))])
def test_torch_describes_the_simulated_device(simulate, hardware, capability):
    simulate(hardware=hardware)
    assert torch.cuda.get_device_capability() == capability
    assert hardware.upper() in torch.cuda.get_device_name()
    assert torch.cuda.get_device_properties(0).total_memory == 80 * 2**30


def test_a_grouped_product_counts_each_row_once(simulate):
    simulator = simulate()
    rows, experts = (
        torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((4096, 1024), (8, 1024, 2048))
    )
    torch._grouped_mm(rows, experts, torch.empty(8, dtype=torch.int32, device="cuda"))
    assert simulator.report().seconds == approx(2 * 4096 * 1024 * 2048 / 4e12)


def test_a_hugging_face_model_trains_and_generates(simulate, tmp_path):
    transformers = pytest.importorskip("transformers")
    simulator = simulate(2, 8, hardware="h100")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(1000, (2, 128), device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    weights = sum(weight.numel() for weight in model.parameters())
    assert simulator.report().peak_memory_bytes == approx(16 * weights, rel=0.01)
    simulator.save_trace(tmp_path / "trace.json")
    names = {e["name"] for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    # A mask that was taken for zeros would rule this kernel out.
    assert "aten._scaled_dot_product_flash_attention_backward" in names
    assert model.eval().generate(tokens[:1, :5], max_new_tokens=2).shape == (1, 7)


def test_composite_ops_work_with_and_without_tensors(simulate):
    simulate()
    assert torch.promote_types(torch.bfloat16, torch.float32) is torch.float32
    assert not torch.can_cast(torch.float32, torch.int32)
    x = torch.empty(2, 3, device="cuda", dtype=torch.bfloat16)
    assert torch.result_type(x, 1.0) is torch.bfloat16
    with torch.inference_mode():
        assert nn.functional.linear(x.reshape(2, 3), x).shape == (2, 2)
