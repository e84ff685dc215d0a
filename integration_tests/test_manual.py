"""Run every Python block in the manual and the READMEs as a program of its own."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks():
    for page in sorted(PAGES):
        for number, (skipped, code) in enumerate(BLOCK.findall(page.read_text("utf-8")), 1):
            if not skipped:
                yield pytest.param(code, id=f"{page.relative_to(ROOT)}:{number}")


@pytest.mark.parametrize("code", list(blocks()))
def test_block_runs(code, run_script):
    assert "Unhandled monarch error" not in run_script(code).stderr
