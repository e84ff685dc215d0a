"""Unmodified models train on two procs as they do in one process."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import monarch
from monarch import distribute, inspect
from monarch.actor import Actor, endpoint, this_host


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs(per_host={"dp": 2})


def train(model, loss_of, batches, optimizer_of, average=lambda tensors: None):
    optimizer = optimizer_of(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, len(batches))
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        losses.append(loss.detach())
        average([losses[-1], *(p.grad for p in model.parameters())])
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return [loss.item() for loss in losses]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def train_both(procs, model, loss_of, batches, optimizer_of, split):
    """Train a copy here and the model on the mesh. With `split`, each proc has half a batch."""
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = train(plain, loss_of, batches, optimizer_of)
    distribute(model, procs)
    shards = distribute(batches, procs, split={"dp": 0} if split else None)
    with procs.activate():
        torch.manual_seed(1)
        losses = train(
            model, loss_of, shards, optimizer_of, lambda ts: monarch.reduce_(ts, "dp", "avg")
        )
    assert_close(losses, expected, rtol=1e-3, atol=1e-4)
    if optimizer_of is sgd:  # Adam magnifies the rounding in a gradient that is nearly zero
        assert_close(inspect(model.state_dict(), dp=1), plain.state_dict(), rtol=1e-3, atol=1e-4)
    return plain


def check_language_model(procs, model):
    def loss_of(model, tokens, mask):
        labels = tokens.masked_fill(mask == 0, -100)
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    mask = (torch.arange(12) < torch.tensor([[12], [8], [12], [8]])).long()
    batches = [(torch.randint(60, (4, 12)), mask) for _ in range(3)]
    plain = train_both(procs, model.eval(), loss_of, batches, adamw, split=True)
    plain.load_state_dict(inspect(model.state_dict()))
    prompt, options = batches[0][0][:1], {"max_new_tokens": 4, "pad_token_id": 0}
    expected = plain.generate(prompt, **options).tolist()
    with procs.activate():
        assert model.generate(distribute(prompt), **options).tolist() == expected


def test_a_tiny_gpt2(procs):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 32, "vocab_size": 64}
    check_language_model(
        procs, GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    )


@pytest.mark.slow
def test_distilgpt2(procs):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    check_language_model(procs, AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out.relu_()


def test_a_resnet_with_batch_norm(procs):
    def layer(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(*layer(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(Residual(*layer(8), nn.ReLU(), *layer(8)) for _ in range(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    batches = [(torch.randn(4, 3, 8, 8), torch.randint(5, (4,))) for _ in range(3)]
    train_both(procs, model, lambda m, x, y: F.cross_entropy(m(x), y), batches, sgd, split=False)


def test_an_encoder_decoder_with_dropout(procs):
    def loss_of(model, source, target):
        causal = model.generate_square_subsequent_mask(target.size(1))
        padding = torch.arange(6).expand(4, 6) > 4
        return F.mse_loss(
            model(source, target, tgt_mask=causal, src_key_padding_mask=padding), target
        )

    torch.manual_seed(0)
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.1, batch_first=True)
    batches = [(torch.randn(4, 6, 16), torch.randn(4, 5, 16)) for _ in range(3)]
    train_both(procs, model, loss_of, batches, sgd, split=False)


@pytest.mark.parametrize("packed", [False, True])
def test_an_lstm(procs, packed):
    def loss_of(model, x):
        if not packed:
            return model(x)[0].square().mean()
        sequence = pack_padded_sequence(x, [3, 5, 2, 4], batch_first=True, enforce_sorted=False)
        output, (hidden, _) = model(sequence)
        padded, lengths = pad_packed_sequence(output, batch_first=True, padding_value=0.5)
        assert lengths.tolist() == [3, 5, 2, 4]
        return padded.square().mean() + hidden.mean()

    torch.manual_seed(0)
    model = nn.LSTM(4, 8, num_layers=2, batch_first=True, bidirectional=True)
    batches = [(torch.randn(4, 5, 4),) for _ in range(3)]
    train_both(procs, model, loss_of, batches, sgd, split=not packed)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_its_dropout(procs, reentrant):
    def loss_of(model, x):
        return checkpoint(model[1:], model[0](x), use_reentrant=reentrant).square().mean()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
    train_both(procs, model, loss_of, [(torch.randn(4, 4),)] * 2, sgd, split=False)


def test_the_default_dtype_reaches_the_workers(procs):
    def thirds():
        return (torch.arange(2) / 3).tolist()

    with procs.activate():
        single = thirds()
        torch.set_default_dtype(torch.float64)
        try:
            assert thirds() == [0, 1 / 3] != single
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_custom_op_reaches_workers_that_never_registered_it(procs):
    @torch.library.custom_op("monarch_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor, times: int) -> torch.Tensor:
        return x.repeat(times) * 2

    with procs.activate():
        assert doubled(torch.ones(1), 2).tolist() == [2, 2]
        doubled.register_fake(lambda x, times: x.repeat(times))
        assert doubled(torch.ones(1), 3).tolist() == [2, 2, 2]


def test_slices_of_a_proc_mesh_share_its_engine(procs):
    rank = procs.rank_tensor("dp")
    moved = rank.slice_mesh(dp=1).to_mesh(procs.slice(dp=0))
    with procs.slice(dp=0).activate():
        assert (moved + torch.ones(())).item() == 2


def test_work_starts_without_a_fetch(procs, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with procs.slice(dp=0).activate():
        monarch.remote(lambda: pipe.write_text("ran"), propagate="inspect")()
    assert pipe.read_text() == "ran"


class Controller(Actor):
    @endpoint
    async def total(self):
        with monarch.local_mesh(gpus_per_host=2) as mesh, mesh.activate():
            return (await monarch.fetch_shard(mesh.rank("gpu").add(1).reduce("gpu"))).item()


def test_an_actor_can_be_the_controller(procs, patience):
    controller = procs.slice(dp=0).spawn("controller", Controller)
    assert controller.total.call_one().get(timeout=patience) == 3


def test_leaving_a_local_mesh_raises_a_failure_that_nothing_fetched():
    with (
        pytest.raises(monarch.RemoteException, match="ZeroDivisionError"),
        monarch.local_mesh(gpus_per_host=1) as mesh,
        mesh.activate(),
    ):
        assert mesh.sizes == {"host": 1, "gpu": 1}
        torch.ones(1, dtype=torch.long) // 0
