"""Remember what schedulers forget about a server: its name, and its meshes' ports and types.

A record is a JSON file in ~/.monarch/servers with `version`, `name`, `handle` and `meshes`.

Threading: any thread or process; a file appears whole.
"""

import hashlib
import json
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from monarch.tools._servers.specs import MeshSpec

_VERSION = 1
_KEPT = ("name", "num_hosts", "host_type", "gpus", "transport", "port")


@dataclass(frozen=True)
class Record:
    name: str
    handle: str
    meshes: list[MeshSpec]


def save(record: Record, scheduler: str) -> None:
    """Make `record` what both its handle and `scheduler:///name` lead to."""
    meshes = [{key: getattr(mesh, key) for key in _KEPT} for mesh in record.meshes]
    content = {"version": _VERSION, "name": record.name, "handle": record.handle, "meshes": meshes}
    for path in {_path(record.handle), _path(f"{scheduler}:///{record.name}")}:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(content, file)
        os.replace(file.name, path)


def find(handle: str) -> Record | None:
    path = _path(handle)
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != _VERSION:
            raise ValueError(f"it has version {content['version']}, not {_VERSION}")
        meshes = [MeshSpec(**mesh) for mesh in content["meshes"]]
        return Record(content["name"], content["handle"], meshes)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        warnings.warn(
            f"Ignoring {path}, the record of {handle} ({error}). Default ports are assumed.",
            stacklevel=2,
        )
        return None


def _path(handle: str) -> Path:
    return Path.home() / ".monarch/servers" / f"{hashlib.sha256(handle.encode()).hexdigest()}.json"
