"""Compare ways to train a Llama-style 8B model on a cluster that you do not have.

    python docs/examples/compare_layouts.py --hosts 8 --plot layouts.png

Each layout takes one training step over the same batch, with gradients averaged either after
the backward pass or during it, on a second stream. No GPU is needed and no weight is allocated.
"""

import argparse
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import monarch

GPUS_PER_HOST = 8
ON_DEVICE = {"device": "cuda", "dtype": torch.bfloat16}


@dataclass(frozen=True)
class Config:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    length: int = 2048


@dataclass(frozen=True)
class Layout:
    """Ranks that neither `tp` nor `pp` accounts for are data-parallel replicas."""

    name: str
    tp: int = 1
    pp: int = 1
    overlap: bool = False


class Spread(torch.autograd.Function):
    """Enter a tensor-parallel block: every shard's gradient counts."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.reduce("tp")


class Join(torch.autograd.Function):
    """Leave a tensor-parallel block: add up the shards' results."""

    @staticmethod
    def forward(ctx, x):
        return x.reduce("tp")

    @staticmethod
    def backward(ctx, grad):
        return grad


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, **ON_DEVICE)


def rotate(x, cos, sin):
    left, right = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-right, left], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, config, tp):
        super().__init__()
        self.head_width = config.width // config.heads
        self.widths = [config.width // tp] + 2 * [config.kv_heads // tp * self.head_width]
        self.spread, self.join = (Spread.apply, Join.apply) if tp > 1 else (nn.Identity(),) * 2
        self.norms = nn.ModuleList(nn.RMSNorm(config.width, **ON_DEVICE) for _ in range(2))
        self.qkv = linear(config.width, sum(self.widths))
        self.out = linear(config.width // tp, config.width)
        self.up = linear(config.width, 2 * config.hidden // tp)
        self.down = linear(config.hidden // tp, config.width)

    def forward(self, x, cos, sin):
        parts = self.qkv(self.spread(self.norms[0](x))).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.join(self.out(h.transpose(1, 2).flatten(2)))
        gate, h = self.up(self.spread(self.norms[1](x))).chunk(2, dim=-1)
        return x + self.join(self.down(F.silu(gate) * h))


class Stage(nn.Module):
    """Some consecutive layers. The first stage takes tokens and the last gives the loss."""

    def __init__(self, config, layout, index):
        super().__init__()
        self.tp = layout.tp
        self.blocks = nn.ModuleList(
            Block(config, layout.tp) for _ in range(config.layers // layout.pp)
        )
        self.embed = self.head = None
        if index == 0:
            self.embed = nn.Embedding(config.vocabulary, config.width, **ON_DEVICE)
        if index == layout.pp - 1:
            self.norm = nn.RMSNorm(config.width, **ON_DEVICE)
            self.head = linear(config.width, config.vocabulary // layout.tp)
        half = config.width // config.heads // 2
        rates = 500_000 ** (-torch.arange(half, device="cuda") / half)
        angles = torch.outer(torch.arange(config.length, device="cuda"), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def forward(self, x, targets):
        x = self.embed(x) if self.embed else x
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        if not self.head:
            return x
        x = self.norm(x)
        # Under tensor parallelism each shard scores its own part of the vocabulary. The few
        # bytes a token that would combine their softmaxes are left out.
        logits = self.head(Spread.apply(x) if self.tp > 1 else x)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Trainer:
    """A GPipe schedule with AdamW. Every GPU adds one sequence to the batch."""

    def __init__(self, mesh, config, layout):
        self.config, self.layout = config, layout
        mesh = mesh.flatten("rank").split(rank=("pp", "dp", "tp"), pp=layout.pp, tp=layout.tp)
        self.meshes = [mesh.slice(pp=index) for index in range(layout.pp)]
        self.stages, self.optimizers = [], []
        for index, stage_mesh in enumerate(self.meshes):
            with stage_mesh.activate():
                self.stages.append(Stage(config, layout, index))
            self.optimizers.append(torch.optim.AdamW(self.stages[-1].parameters(), foreach=False))
        self.network = monarch.Stream("network")
        self.borrows = []

    def tokens(self, mesh):
        with mesh.activate():
            shape = (self.layout.tp, self.config.length)
            return torch.randint(self.config.vocabulary // self.layout.tp, shape, device="cuda")

    def forward(self):
        """One microbatch. Give each stage's input and output."""
        x, targets = self.tokens(self.meshes[0]), self.tokens(self.meshes[-1])
        ends = []
        for mesh, stage in zip(self.meshes, self.stages, strict=True):
            if ends:
                x = ends[-1][1].detach().to_mesh(mesh).requires_grad_()
            with mesh.activate():
                ends.append((x, stage(x, targets)))
        return ends

    def backward(self, ends):
        grad = None
        for mesh in reversed(self.meshes):
            x, y = ends.pop()
            with mesh.activate():
                y.backward(None if grad is None else grad.to_mesh(mesh))
            grad = x.grad

    def average_on_network_stream(self, weight):
        grad, borrow = self.network.borrow(weight.grad, mutable=True)
        with self.network.activate():
            grad.reduce_("dp", "avg")
        self.borrows.append(borrow)

    def step(self):
        with monarch.set_meta("forward"):
            microbatches = [self.forward() for _ in range(self.layout.pp)]
        weights = [weight for stage in self.stages for weight in stage.parameters()]
        with monarch.set_meta("backward"):
            for ends in microbatches[:-1]:
                self.backward(ends)
            # A gradient is final once the last microbatch has added to it.
            hooks = [
                weight.register_post_accumulate_grad_hook(self.average_on_network_stream)
                for weight in (weights if self.layout.overlap else [])
            ]
            self.backward(microbatches[-1])
        for hook in hooks:
            hook.remove()
        while self.borrows:
            self.borrows.pop().drop()
        for weight in [] if self.layout.overlap else weights:
            weight.grad.reduce_("dp", "avg")
        for mesh, optimizer in zip(self.meshes, self.optimizers, strict=True):
            with mesh.activate(), monarch.set_meta("optimizer"):
                optimizer.step()
                optimizer.zero_grad()


def simulate(hosts, config, layout, hardware="h100"):
    """Give the report and the page of a second step, when the optimizer's state exists."""
    options = {"hardware": hardware, "simulate_mode": "simulate_with_report_only"}
    with monarch.Simulator(hosts, GPUS_PER_HOST, **options) as simulator:
        trainer = Trainer(simulator.mesh, config, layout)
        trainer.step()
        first = simulator.report()
        trainer.step()
        return simulator.report(since=first), simulator.display(since=first)


def plot(reports, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    for overlap, label in ((False, "after backward"), (True, "overlapped")):
        chosen = {layout.name: r for layout, r in reports.items() if layout.overlap == overlap}
        places = [row + (0.2 if overlap else -0.2) for row in range(len(chosen))]
        seconds = [report.seconds for report in chosen.values()]
        gib = [report.peak_memory_bytes / 2**30 for report in chosen.values()]
        time.bar_label(time.barh(places, seconds, 0.4, label=label), fmt=" %.2f")
        memory.bar_label(memory.barh(places, gib, 0.4), fmt=" %.0f")
    limit = next(iter(reports.values())).device_memory_bytes / 2**30
    memory.axvline(limit, color="firebrick", linestyle="--", label="device memory")
    time.set(yticks=range(len(chosen)), yticklabels=list(chosen), xlabel="Step time (s)")
    memory.set(xlabel="Peak memory of a GPU (GiB)")
    time.margins(x=0.15)
    time.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=8, help="of 8 GPUs each")
    parser.add_argument("--hardware", default="h100")
    parser.add_argument("--layers", type=int, default=32, help="a multiple of 4")
    parser.add_argument("--plot", metavar="PNG", help="needs matplotlib")
    parser.add_argument("--html", metavar="PATH", help="the timeline of the last layout")
    args = parser.parse_args()
    if args.layers < 4 or args.layers % 4:
        parser.error("--layers must be a multiple of 4, the number of pipeline stages")

    reports = {}
    for name, split in (("data", {}), ("tensor 8", {"tp": 8}), ("pipeline 4", {"pp": 4})):
        for overlap in (False, True):
            layout = Layout(name, overlap=overlap, **split)
            config = Config(layers=args.layers)
            reports[layout], page = simulate(args.hosts, config, layout, args.hardware)
            print(f"{name}{', overlapped' if overlap else ''}: {reports[layout]}\n")
    if args.plot:
        plot(reports, args.plot)
    if args.html:
        page.save(args.html)


if __name__ == "__main__":
    main()
