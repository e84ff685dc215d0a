"""Unchanged programs that branch on values, or ask about their device."""

import json

import pytest
import torch
from pytest import approx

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


def test_floats_random_numbers_and_large_tensors_count_as_zeros(simulate):
    simulate()
    counts = torch.ones(3, dtype=torch.long)
    assert torch.isfinite(torch.randn(3).sum())
    assert (counts // torch.randint(1, 9, (3,))).tolist() == [0] * 3
    assert counts.random_(1, 9).tolist() == [0] * 3
    assert not torch.ones(2**40, dtype=torch.bool).all()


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
