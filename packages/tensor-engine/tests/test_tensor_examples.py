"""The tensor examples in the manual run as they are."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


@pytest.mark.parametrize(
    ("name", "ending"), [("tensor_parallel", "unsplit layer"), ("pipeline", "as in one process")]
)
def test_an_example_matches_one_process(name, ending, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert ending in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_fine_tune_learns_and_saves(run_script):
    text = (EXAMPLES / "finetune_gpt2.py").read_text(encoding="utf-8")
    output = run_script(text, "--steps", 6, "--batch", 1, timeout=800).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 6
    assert losses[-1] < losses[0]
    assert "generated: A mesh is" in output
    assert "plain PyTorch loaded" in output
