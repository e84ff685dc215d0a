"""The example that compares layouts, on a model with few layers."""

import runpy
from pathlib import Path

import pytest
from pytest import approx

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "compare_layouts.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize("split", [{}, {"tp": 8}, {"pp": 2}])
def test_overlap_hides_communication_and_changes_no_compute(example, split, tmp_path):
    config = example["Config"](layers=2)
    layouts = [example["Layout"]("a", overlap=overlap, **split) for overlap in (False, True)]
    reports = {layout: example["simulate"](2, config, layout)[0] for layout in layouts}
    plain, overlapped = reports.values()
    assert overlapped.seconds < plain.seconds
    assert overlapped.groups[0].compute_seconds == approx(plain.groups[0].compute_seconds)
    assert len(plain.groups) == split.get("pp", 1)
    assert plain.notes() == []
    if not split:
        example["plot"](reports, tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
