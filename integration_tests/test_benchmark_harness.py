import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parent / "benchmarks"


def bench(*arguments, timeout):
    command = [sys.executable, BENCHMARKS / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def test_a_smoke_run_gives_a_table_and_a_chart(tmp_path, patience):
    options = ["--rows=round_trip", "--systems=ours,core,floor", "--smoke", "--markdown"]
    done = bench(*options, "--chart", tmp_path / "chart.svg", timeout=patience)
    assert done.returncode == 0, done.stderr
    lines = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    verdicts = {line[2].partition(":")[0]: line[5].strip(" |") for line in lines}
    assert verdicts["torchmonarch"] == "not measured"
    assert {verdicts["core"], verdicts["socket and pickle"]} <= {"met", "missed"}
    assert "Call round trip: core" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_an_unknown_row_lists_the_known_ones(patience):
    done = bench("--rows", "round_trap", timeout=patience)
    assert done.returncode == 2 and "choose from round_trip" in done.stderr


@pytest.mark.parametrize(
    ("unit", "target", "ours", "verdict"),
    [
        ("µs", ("beats", "other", 5), 2, "met"),
        ("µs", ("beats", "other", 5), 2.1, "missed"),
        ("µs", ("within", "other", 2), 19, "met"),
        ("µs", ("within", "other", 2), 21, "missed"),
        ("GB/s", ("beats", "other", 5), 2, "missed"),
        ("GB/s", ("reaches", "other", 0.6), 7, "met"),
        ("GB/s", ("reaches", "other", 0.6), 5, "missed"),
        ("MiB", ("under", 5, "MiB"), 0, "met"),
        ("MiB", ("under", 5, "MiB"), 6, "missed"),
    ],
)
def test_verdicts_respect_the_direction_of_each_unit(unit, target, ours, verdict, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import driver, model

    result = driver.Result(model.Row("r", "R", unit, []), {"ours": [ours], "other": [9, 10, 99]})
    assert result.verdict(getattr(model, target[0])(*target[1:])) == verdict
