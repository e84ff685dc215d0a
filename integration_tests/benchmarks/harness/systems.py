"""Find or make the environment of each system, and keep its processes off the network."""

import functools
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PEERS = {"torchmonarch": "torchmonarch==0.7.0", "ray": "ray==2.61.*"}
SYSTEMS = ("ours", "core", "floor", *PEERS)


class Unavailable(Exception):
    """A case cannot run on this machine; the text says why."""


@functools.cache
def isolation() -> list[str]:
    """A command prefix giving loopback-only networking and a complete teardown; or none."""
    as_root = [] if os.getuid() == 0 else ["--map-root-user"]
    setup = 'ip link set lo up && hostname localhost && "$@"; exit'
    prefix = ["unshare", *as_root, "-nupf", "--mount-proc", "--kill-child", "sh", "-c", setup, "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


@functools.cache
def peer(name: str, folder: Path) -> str:
    python = folder / name / "bin/python"
    probe = [python, "-c", f"import importlib.metadata as m; m.version({name!r})"]
    if not python.exists() or subprocess.run(probe, capture_output=True).returncode:
        print(f"Installing {PEERS[name]} into {folder / name}", file=sys.stderr)
        venv.create(folder / name, with_pip=True, symlinks=True)
        install = [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt"]
        if subprocess.run([*install, "torch", "numpy", PEERS[name]]).returncode:
            raise Unavailable(f"pip could not install {PEERS[name]}")
    return str(python)


@functools.cache
def core_alone(scratch: Path) -> str:
    """An environment with this checkout's core and transport, and no plugin."""
    home = scratch / "core"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (site / "cloudpickle").symlink_to(Path(importlib.util.find_spec("cloudpickle").origin).parent)
    for name in ("core", "transport"):
        (site / f"{name}.pth").write_text(str(ROOT / "packages" / name / "src"))
        entries = importlib.metadata.distribution(f"monarch-mesh-{name}").read_text(
            "entry_points.txt"
        )
        (site / f"monarch_mesh_{name}-0.dist-info").mkdir()
        (site / f"monarch_mesh_{name}-0.dist-info/entry_points.txt").write_text(entries or "")
    return str(home / "bin/python")


def interpreter(case, peers: Path, scratch: Path) -> list[str]:
    # Ray listens on every interface and queries cloud metadata addresses.
    if not isolation() and (case.system == "ray" or case.needs_network):
        raise Unavailable(
            "it needs a private network: `unshare`, `ip`, and root or user namespaces"
        )
    if case.system in PEERS:
        return [*isolation(), peer(case.system, peers)]
    return [*isolation(), core_alone(scratch) if case.system == "core" else sys.executable]
