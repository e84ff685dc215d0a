"""Build the wheel of every package, and the umbrella's, into the folder given."""

import os
import sys
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    os.environ["MONARCH_PIN_VERSIONS"] = "1"  # See hatch_build.py.
    for project in [*sorted(root.glob("packages/*/pyproject.toml")), root / "pyproject.toml"]:
        builder = WheelBuilder(str(project.parent))
        print(*builder.build(directory=os.path.abspath(sys.argv[1]), versions=["standard"]))
