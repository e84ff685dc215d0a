"""What it costs to simulate a training step of an 8B model, on 64 GPUs and on 16,384.

Each size runs in a fresh process, and both at once, so it needs two idle cores. The time covers
building the model, one step with tensor, pipeline and data parallelism, and the report; it leaves
out importing torch.
"""

import argparse
import json
import resource
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "docs" / "examples" / "compare_layouts.py"
SMALL, LARGE = 64, 16_384


def simulate(gpus):
    import monarch

    example = runpy.run_path(str(EXAMPLE))
    layout = example["Layout"]("mixed", tp=8, pp=4, overlap=True)
    start = time.perf_counter()
    with monarch.Simulator(gpus // 8, 8, simulate_mode="simulate_with_report_only") as simulator:
        example["Trainer"](simulator.mesh, example["Config"](), layout).step()
        report = simulator.report()
    return {
        "seconds": time.perf_counter() - start,
        "gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "predicted": report.seconds,
        "groups": len(report.groups),
    }


def in_fresh_process(gpus):
    command = [sys.executable, __file__, "--gpus", str(gpus)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, help="run one size here, and print JSON")
    args = parser.parse_args()
    if args.gpus:
        print(json.dumps(simulate(args.gpus)))
        return
    with ThreadPoolExecutor() as pool:
        runs = dict(zip((SMALL, LARGE), pool.map(in_fresh_process, (SMALL, LARGE)), strict=True))
    print("| Simulated GPUs | Time to simulate | Peak RSS | Groups of ranks | Predicted time |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for gpus, run in runs.items():
        print(
            f"| {gpus:,} | {run['seconds']:.1f} s | {run['gib']:.2f} GiB | {run['groups']} "
            f"| {run['predicted']:.2f} s |"
        )
    large = runs[LARGE]
    print(f"\n| Target on {LARGE:,} GPUs | Measured | Result |\n| --- | ---: | --- |")
    for target, value, limit, unit in (
        ("Under 30 s", large["seconds"], 30, " s"),
        ("Under 2 GiB", large["gib"], 2, " GiB"),
        (f"At most twice the time on {SMALL}", large["seconds"] / runs[SMALL]["seconds"], 2, "x"),
    ):
        print(f"| {target} | {value:.2f}{unit} | {'met' if value <= limit else 'MISSED'} |")


if __name__ == "__main__":
    main()
