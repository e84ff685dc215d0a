"""Write the umbrella's dependencies and extras from what is in `packages/`.

The packages are on no index, so an install from a checkout or a git URL names each by its path,
and must list every sibling that it needs. Wheels for distribution set MONARCH_PIN_VERSIONS=1
and name each by its version instead.
"""

import os
import re
import tomllib
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface

PREFIX = "monarch-mesh-"


class Siblings(MetadataHookInterface):
    def update(self, metadata):
        folder = Path(self.root).resolve() / "packages"
        projects = {
            path.parent.name: tomllib.loads(path.read_text(encoding="utf-8"))["project"]
            for path in sorted(folder.glob("*/pyproject.toml"))
        }

        def siblings(requirements):
            matches = (re.match(rf"{PREFIX}([a-z-]+)", text) for text in requirements)
            direct = {match[1] for match in matches if match}
            return direct.union(*(siblings(projects[name]["dependencies"]) for name in direct))

        def requirement(name, extra=""):
            if os.environ.get("MONARCH_PIN_VERSIONS") == "1":
                return f"{PREFIX}{name}{extra}=={projects[name]['version']}"
            return f"{PREFIX}{name}{extra} @ {(folder / name).as_uri()}"

        base = siblings([f"{PREFIX}core"])
        extras = {"all": [requirement(name) for name in projects if name not in base]}
        for name, project in projects.items():
            needed = siblings([PREFIX + name]) - base
            if needed:
                extras[name] = [requirement(other) for other in sorted(needed)]
            # A package's own extras, such as a scheduler's client, keep their names.
            for extra, requirements in project.get("optional-dependencies", {}).items():
                others = (needed | siblings(requirements)) - base - {name}
                wanted = [requirement(name, f"[{extra}]"), *map(requirement, sorted(others))]
                extras.setdefault(extra, []).extend(wanted)
        metadata["dependencies"] = [requirement(name) for name in sorted(base)]
        metadata["optional-dependencies"] = extras
