"""Train a small transformer language model with DDP, on a mesh of actors.

    python train.py                    # on Python's own documentation topics
    python train.py --text book.txt    # on your text

`Learner` is ordinary PyTorch and would run under torchrun too. `Trainer` puts one on each proc,
and `train` drives them. Give `train` a cluster's hosts in place of `this_host()` and nothing else
changes.
"""

import argparse
import codecs
import math
import os
import sys
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from monarch.actor import Actor, HostMesh, endpoint, this_host
from monarch.spmd import setup_torch_elastic_env

CONTEXT = 64
WIDTH = 128
HEADS = 4
LAYERS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


class Learner:
    """A character-level model, and this rank's share of every batch."""

    def __init__(self, text, steps, batch, seed, device="cpu"):
        self.alphabet = sorted(set(text))
        index = {character: i for i, character in enumerate(self.alphabet)}
        self.data = torch.tensor([index[character] for character in text], device=device)
        self.batch = batch
        # Every rank draws the same batch, so results do not depend on how many ranks there are.
        self.random = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        self.forward = self.model = LanguageModel(len(self.alphabet)).to(device)
        self.share = slice(None)
        if dist.is_initialized():
            self.forward = DistributedDataParallel(self.model)
            self.share = slice(dist.get_rank(), None, dist.get_world_size())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=4e-3, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / 10, 1.05 - step / steps)
        )

    def step(self):
        starts = torch.randint(len(self.data) - CONTEXT, (self.batch, 1), generator=self.random)
        rows = self.data[starts[self.share] + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(self.forward(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.item()

    @torch.no_grad()
    def sample(self, length):
        tokens = self.data[:16].tolist()
        while len(tokens) < length:
            logits = self.model(self.data.new_tensor([tokens[-CONTEXT:]]))[0, -1].cpu()
            tokens.append(
                int(torch.multinomial((logits / 0.7).softmax(0), 1, generator=self.random))
            )
        return "".join(self.alphabet[token] for token in tokens)


def join_process_group():
    """Use NCCL if this host has a GPU for each of its procs, and gloo if not. Return the device."""
    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    return device


class Trainer(Actor):
    def __init__(self, text, steps, batch, seed):
        self.learner = Learner(text, steps, batch, seed, join_process_group())

    @endpoint
    def step(self) -> float:
        return self.learner.step()

    @endpoint
    def sample(self, length: int) -> str:
        return self.learner.sample(length)

    def __cleanup__(self, exc):
        dist.destroy_process_group()


class Result(NamedTuple):
    losses: list[float]
    sample: str


def train(
    hosts: HostMesh, text=None, *, procs_per_host=2, steps=800, batch=32, seed=0, progress=True
) -> Result:
    """Train on `procs_per_host` procs of each host. `batch` is rounded up to share out evenly."""
    text = default_text() if text is None else text
    procs = hosts.spawn_procs(per_host={"gpus": procs_per_host})
    try:
        setup_torch_elastic_env(procs, use_ipaddr=True)
        batch = math.ceil(batch / len(procs)) * len(procs)
        trainers = procs.spawn("trainer", Trainer, text, steps, batch, seed)

        losses = []
        # Calls run in order, so we keep one ahead and the trainers never wait for us.
        pending = deque([trainers.step.call()])
        with tqdm(range(steps), "training", unit="step", disable=not progress) as bar:
            for step in bar:
                if step + 1 < steps:
                    pending.append(trainers.step.call())
                losses.append(sum(pending.popleft().get().values()) / len(procs))
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

        first = trainers.slice(**dict.fromkeys(trainers.sizes, 0))
        return Result(losses, first.sample.call_one(300).get())
    finally:
        procs.stop().get()


def default_text():
    from pydoc_data.topics import topics

    lines = (line for name in sorted(topics) for line in topics[name].splitlines())
    # Tables and rules would teach the model little but long runs of one character.
    return "\n".join(line.strip() for line in lines if line.strip()[:1] not in set("|+*=-"))


def read_text(path):
    """Read text as editors save it, or raise ValueError saying why it will not do."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if len(text) <= CONTEXT:
        raise ValueError(
            f"{path} is too short: it has {len(text)} characters, and training needs at least "
            f"{CONTEXT + 1}"
        )
    return text


def positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", metavar="FILE", help="default: Python's documentation topics")
    parser.add_argument("--procs", type=positive, help="default: one for each GPU, or else 2")
    parser.add_argument("--steps", type=positive, default=800, help="default: %(default)s")
    parser.add_argument("--batch", type=positive, default=32, help="in all; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    try:
        text = default_text() if args.text is None else read_text(args.text)
    except ValueError as error:
        parser.error(str(error))

    procs = args.procs or torch.cuda.device_count() or 2
    print(f"Training on {len(text):,} characters with {procs} procs", flush=True)
    losses, sample = train(
        this_host(), text, procs_per_host=procs, steps=args.steps, batch=args.batch, seed=args.seed
    )
    print(f"Loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    encoding = sys.stdout.encoding
    print(f"Sample:\n{sample.encode(encoding, errors='replace').decode(encoding)}")


if __name__ == "__main__":
    main()
