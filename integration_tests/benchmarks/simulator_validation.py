"""Calibrate on this machine, then compare predictions with real CPU runs on 1 and 2 procs.

The same function drives the real mesh and the simulated one. No model here has a size that
calibration uses. Real memory is the peak of torch's CPU allocator on a worker, as torch's profiler
sees it, so it includes scratch space inside kernels. Run this on idle cores.
"""

import argparse
import gc
import os
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import monarch
from monarch.simulator import calibrate, load_hardware

WARM_UP, TIMED, ROUNDS = 2, 5, 3
TIME_TARGET, MEMORY_TARGET = 0.15, 0.05


def mlp():
    layers = [nn.Linear(784, 1400), nn.ReLU(), nn.Linear(1400, 1400), nn.GELU()]
    model = nn.Sequential(*layers, nn.Linear(1400, 700), nn.Tanh(), nn.Linear(700, 10))
    return model, torch.randn(900, 784), torch.randint(10, (900,)), torch.optim.AdamW


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer():
    words, width, shape = 3000, 336, (5, 256)
    blocks = [Block(width, 6) for _ in range(3)]
    head = [nn.LayerNorm(width), nn.Linear(width, words), nn.Flatten(0, 1)]
    model = nn.Sequential(nn.Embedding(words, width), *blocks, *head)
    targets = torch.randint(words, shape).flatten()
    return model, torch.randint(words, shape), targets, torch.optim.AdamW


def convnet():
    layers = []
    for inputs, outputs in ((3, 48), (48, 96), (96, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 6 * 6, 10))
    return model, torch.randn(40, 3, 48, 48), torch.randint(10, (40,)), torch.optim.SGD


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def gated():
    model = nn.Sequential(*(Gated(200, 560) for _ in range(4)), nn.Linear(200, 50))
    return model, torch.randn(3000, 200), torch.randint(50, (3000,)), torch.optim.SGD


MODELS = {"MLP": mlp, "Transformer": transformer, "ConvNet": convnet, "Gated MLP": gated}


def trainer(build, procs):
    """One data-parallel training step, on the active mesh."""
    model, inputs, targets, optimizer_class = build()
    optimizer = optimizer_class(model.parameters(), lr=1e-4)

    def step():
        F.cross_entropy(model(inputs), targets).backward()
        if procs > 1:
            monarch.reduce_([weight.grad for weight in model.parameters()], "gpu", "avg")
        optimizer.step()
        optimizer.zero_grad()

    return step


def start_watching_memory():
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    torch.validation_profiler = profiler.__enter__()


def stop_watching_memory():
    profiler = vars(torch).pop("validation_profiler")
    profiler.__exit__(None, None, None)
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def on_workers(function):
    """Call `function` on every worker, after all that has been issued."""
    return list(monarch.remote(function, propagate="inspect").call().get().values())


def real_seconds(procs):
    """The median step of each model. They take turns."""
    times = {trainer(build, procs): [] for build in MODELS.values()}
    for _ in range(WARM_UP + TIMED):
        for step, taken in times.items():
            start = time.perf_counter()
            step()
            on_workers(lambda: None)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[WARM_UP:]) for taken in times.values()]


def real_peak(build, procs):
    gc.collect()  # or an earlier model's frees would be counted
    on_workers(start_watching_memory)
    step = trainer(build, procs)
    for _ in range(WARM_UP):
        step()
    return max(on_workers(stop_watching_memory))


def predict(build, procs, hardware):
    options = {"hardware": hardware, "simulate_mode": "simulate_with_report_only"}
    with monarch.Simulator(1, procs, **options) as simulator, simulator.mesh.activate():
        step = trainer(build, procs)
        step()
        first = simulator.report()
        step()
        return simulator.report(since=first).seconds, simulator.report().peak_memory_bytes


def compare(procs, profile):
    """For each model: the real and predicted step time, then the same for peak memory."""
    hardware = load_hardware(profile) if profile else calibrate("cpu", procs=[procs])
    with monarch.local_mesh(gpus_per_host=procs) as mesh, mesh.activate():
        times = real_seconds(procs)
        peaks = [real_peak(build, procs) for build in MODELS.values()]
    predicted = [predict(build, procs, hardware) for build in MODELS.values()]
    return [(t, p[0], peak, p[1]) for t, peak, p in zip(times, peaks, predicted, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", help="use this profile in place of calibrating")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it announces each start and stop
    rows, time_errors, memory_errors = [], [], []
    for procs in (1, 2):
        print(f"Calibrating and running on {procs} proc(s)", file=sys.stderr)
        # A shared machine's speed drifts, so calibrations and real runs alternate.
        rounds = [compare(procs, args.profile) for _ in range(ROUNDS)]
        for name, *figures in zip(MODELS, *rounds, strict=True):
            medians = map(statistics.median, zip(*figures, strict=True))
            seconds, predicted_seconds, peak, predicted_peak = medians
            time_errors.append(predicted_seconds / seconds - 1)
            memory_errors.append(predicted_peak / peak - 1)
            rows.append(
                f"| {name} | {procs} | {seconds * 1e3:.0f} ms | {predicted_seconds * 1e3:.0f} ms "
                f"| {time_errors[-1]:+.1%} | {peak / 2**20:.1f} MiB "
                f"| {predicted_peak / 2**20:.1f} MiB | {memory_errors[-1]:+.1%} |"
            )
    print("| Model | Procs | Real step | Predicted | Error | Real peak | Predicted | Error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |", *rows, sep="\n")
    print("\n| Median absolute error | Measured | Target | Result |\n| --- | ---: | ---: | --- |")
    for name, errors, target in (
        ("Step time", time_errors, TIME_TARGET),
        ("Peak tensor memory", memory_errors, MEMORY_TARGET),
    ):
        error = statistics.median(map(abs, errors))
        print(f"| {name} | {error:.1%} | {target:.0%} | {'met' if error <= target else 'MISSED'} |")


if __name__ == "__main__":
    main()
