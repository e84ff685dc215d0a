import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "docs/examples/restart.py"


def test_a_killed_rank_leaves_the_loss_unchanged():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "1 rank lost" in done.stdout
    undisturbed, disturbed = map(float, re.findall(r"final loss (\d+\.\d{6})", done.stdout))
    assert abs(undisturbed - disturbed) < 1e-4
