"""Hold each package to its declared dependencies and to their public modules, with import-linter.

The contracts are derived from `packages/*/pyproject.toml` and from which package ships which
module, so a new module is covered without being listed. import-linter reads one directory per
package, so it is shown the tree that installing every wheel would give.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path


def modules(folder: Path, parent: str = "monarch") -> dict[str, Path]:
    found = [path for path in folder.iterdir() if (path / "__init__.py").exists()]
    found += [path for path in folder.glob("*.py") if not path.stem.startswith("__")]
    return {f"{parent}.{path.stem}": path for path in sorted(found)}


def private_modules(folder: Path, parent: str = "monarch") -> list[str]:
    found = []
    for name, path in modules(folder, parent).items():
        if path.name.startswith("_"):
            found.append(name)
        elif path.is_dir():
            found += private_modules(path, name)
    return found


def needs(package: Path) -> set[Path]:
    project = tomllib.loads((package / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = json.dumps([project["dependencies"], project.get("optional-dependencies")])
    direct = {package.parent / name for name in re.findall(r"monarch-mesh-([a-z-]+)", declared)}
    return direct.union(*map(needs, direct))


def contract(package: Path, packages: list[Path]) -> str:
    allowed = needs(package)
    forbidden: list[str] = []
    for other in packages:
        if other != package:
            source = other / "src/monarch"
            forbidden += private_modules(source) if other in allowed else modules(source)
    names = ", ".join(sorted(other.name for other in allowed)) or "no other package"
    return f"""
[[tool.importlinter.contracts]]
name = "{package.name} uses the public modules of: {names}"
type = "forbidden"
allow_indirect_imports = true
source_modules = {json.dumps(list(modules(package / "src/monarch")))}
forbidden_modules = {json.dumps(forbidden)}
"""


def main(root: Path) -> int:
    packages = sorted(path.parent.parent for path in root.glob("packages/*/src/monarch"))
    with tempfile.TemporaryDirectory() as merged:
        for package in packages:
            shutil.copytree(package / "src", merged, dirs_exist_ok=True)
        Path(merged, "pyproject.toml").write_text(
            '[tool.importlinter]\nroot_package = "monarch"\n'
            + "".join(contract(package, packages) for package in packages)
        )
        linter = Path(sys.executable).with_name("lint-imports")
        return subprocess.run([linter, "--no-cache"], cwd=merged).returncode


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent.parent))
