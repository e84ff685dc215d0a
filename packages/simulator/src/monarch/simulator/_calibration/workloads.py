"""Small training steps that exercise common ops over a range of sizes.

Ops are timed inside whole steps, not alone in a loop, so that caches and the allocator are in
the state that a real program leaves them in. Threading: one thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

Make = Callable[..., torch.Tensor]
TrainingStep = Callable[[], None]


class Workload(NamedTuple):
    """`build(make)` gives the step. `flops` and `nbytes` are rough, to skip what is too slow."""

    flops: float
    nbytes: float
    build: Callable[[Make], TrainingStep]


def workloads(scale: int) -> Iterator[Workload]:
    """`scale` multiplies the sides of the tensors: 1 suits a CPU."""
    partial = functools.partial
    for rows in (16 * scale, 96 * scale, 640 * scale, 4096 * scale):
        for width in (48 * scale, 160 * scale, 448 * scale, 1152 * scale):
            flops, nbytes = 36 * rows * width**2, 500 * width * (rows + width)
            yield Workload(flops, nbytes, partial(_dense, rows, width))
    for rows, width in ((8, 64), (96, 192), (320, 512), (1152, 768), (2304, 1536)):
        rows, width = rows * scale, width * scale
        yield Workload(0, 1200 * rows * width, partial(_pointwise, rows, width))
    for rows, words in ((64, 100), (448, 1500), (1536, 7000)):
        rows, words = rows * scale, words * scale
        yield Workload(768 * rows * words, 80 * rows * words, partial(_vocabulary, rows, words))
    for batch, length, width in ((2, 32, 32), (24, 80, 48), (6, 192, 64), (2, 640, 64)):
        length *= scale
        flops = 160 * batch * length**2 * width
        yield Workload(flops, 0, partial(_attention, batch, length, width))
    for batch, channels, side in ((4, 8, 12), (24, 24, 40), (12, 80, 28), (20, 160, 12)):
        batch *= scale
        flops = 180 * batch * channels**2 * side**2
        yield Workload(flops, 0, partial(_convolution, batch, channels, side))


def _training(weights: Sequence[torch.Tensor], loss: Callable[[], torch.Tensor]) -> TrainingStep:
    """A step with AdamW spelled out, because importing torch.optim's dependencies takes seconds."""
    for weight in weights:
        weight.mul_(0.05).requires_grad_()
    moments = [(torch.zeros_like(weight), torch.ones_like(weight)) for weight in weights]

    def step() -> None:
        loss().backward()
        with torch.no_grad():
            for weight, (mean, square) in zip(weights, moments, strict=True):
                assert weight.grad is not None
                weight.mul_(0.9999)
                mean.lerp_(weight.grad, 0.1)
                square.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
                weight.addcdiv_(mean, (square.sqrt() / 0.9).add_(1e-8), value=-1e-4)
                weight.add_(weight.grad, alpha=-1e-4)
                weight.grad = None

    return step


def _dense(rows: int, width: int, make: Make) -> TrainingStep:
    x, target = make(rows, width), make(rows, width)
    weights = [make(width, width) for _ in range(2)]
    weights += [make(2 * width, width), make(width, 2 * width), make(2 * width), make(width)]
    first, last, up, down, up_bias, bias = weights

    def loss() -> torch.Tensor:
        h = F.relu(F.linear(x, first, bias))
        h = h + F.linear(F.gelu(F.linear(F.layer_norm(h, [width], bias, bias), up, up_bias)), down)
        return F.mse_loss(h @ last, target)

    return _training(weights, loss)


def _pointwise(rows: int, width: int, make: Make) -> TrainingStep:
    x, gain = make(rows, width), make(width)

    def loss() -> torch.Tensor:
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        h = F.silu(h) * torch.sigmoid(h) - torch.tanh(h)
        left, right = F.dropout(h, 0.1).chunk(2, dim=1)
        h = torch.cat([-right, left], dim=1).t().contiguous().t().contiguous()
        h = torch.softmax(h, dim=-1).masked_fill(x > 0, 0.5).clone()
        h = torch.where(x < 0, h.exp(), torch.randn_like(x)) / (h + 1).log().clamp(min=0.1)
        return h[:, : width // 2].abs().sum() + h.to(torch.float16).to(h.dtype).mean()

    return _training([x, gain], loss)


def _vocabulary(rows: int, words: int, make: Make) -> TrainingStep:
    table, head = make(words, 128), make(words, 128)
    tokens = torch.arange(rows, device=table.device) * 7919 % words
    return _training(
        [table, head], lambda: F.cross_entropy(F.linear(F.embedding(tokens, table), head), tokens)
    )


def _attention(batch: int, length: int, width: int, make: Make) -> TrainingStep:
    packed = make(batch, length, 3, 4, width)

    def loss() -> torch.Tensor:
        q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = F.scaled_dot_product_attention(h, k, v)
        return (torch.softmax(h @ k.transpose(-1, -2), dim=-1) @ v).square().mean()

    return _training([packed], loss)


def _convolution(batch: int, channels: int, side: int, make: Make) -> TrainingStep:
    images = make(batch, 3, side, side)
    stem, same = make(channels, 3, 3, 3), make(channels, channels, 3, 3)
    wider, gain = make(2 * channels, channels, 3, 3), make(channels)

    def loss() -> torch.Tensor:
        h = F.conv2d(images, stem, gain, padding=1)
        h = F.relu(F.batch_norm(h, None, None, gain, gain, training=True))
        h = F.relu(F.group_norm(F.conv2d(h, same, padding=1), 4, gain, gain) + h)
        return F.avg_pool2d(F.conv2d(F.max_pool2d(h, 2), wider, padding=1), 2).square().mean()

    return _training([stem, same, wider, gain], loss)
