"""The constructors of Monarch's mid-2025 API."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping

from monarch._core.meshes.bootstrap import Bootstrap
from monarch._core.meshes.proc_mesh import ProcMesh
from monarch._core.meshes.starting import local_procs, start_procs
from monarch._core.runtime import slot


def local_gpu_count() -> int:
    """Count this machine's visible GPUs without initialising CUDA. The answer is at least 1."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return max(sum(1 for entry in visible.split(",") if entry.strip()), 1)
    return max(len(glob.glob("/dev/nvidia[0-9]*")), 1)


def proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Bootstrap | None = None,
) -> ProcMesh:
    """Start `hosts * gpus` processes on this machine, with `env` added to their environment."""
    here = slot.runtime().address[:1]
    return start_procs(here, {}, _dims(hosts, gpus), setup, env=env, classic=True)


def local_proc_mesh(*, gpus: int | None = None, hosts: int = 1) -> ProcMesh:
    """Return a mesh of `hosts * gpus` ranks that all live inside this process."""
    return local_procs(_dims(hosts, gpus), classic=True)


def sim_proc_mesh(*, gpus: int | None = None, hosts: int = 1) -> ProcMesh:
    """The same as `local_proc_mesh`. No network delay is simulated."""
    return local_proc_mesh(gpus=gpus, hosts=hosts)


def _dims(hosts: int, gpus: int | None) -> dict[str, int]:
    return {"hosts": hosts, "gpus": local_gpu_count() if gpus is None else gpus}
