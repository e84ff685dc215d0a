"""Give a new proc its share of the host: cores, memory nodes, threads and fresh seeds.

Threading: runs in a template or a new proc, while it has one thread.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Mapping

from . import system

BINDING_KEYS = ("cpunodebind", "membind", "physcpubind", "cpus")

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
_MPOL_BIND = 2
_OPENBLAS_SETTERS = (
    "scipy_openblas_set_num_threads64_",
    "scipy_openblas_set_num_threads",
    "openblas_set_num_threads64_",
    "openblas_set_num_threads",
)
_openblas_paths: set[str] = set()


def parse_numbers(text: object) -> set[int]:
    """Read a list in the kernel's notation, such as "0-3,8"."""
    numbers: set[int] = set()
    for part in str(text).split(","):
        first, dash, last = (piece.strip() for piece in part.partition("-"))
        if not first.isdecimal() or (dash and not (last.isdecimal() and int(last) >= int(first))):
            raise ValueError(f'proc_bind takes lists such as "0-3,8", but got {text!r}')
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers


def bind(binding: Mapping[str, object]) -> None:
    """Apply one entry of `proc_bind`, as numactl or taskset would."""
    for key, value in binding.items():
        if key not in BINDING_KEYS:
            raise ValueError(f"proc_bind has the key {key!r}; choose from {BINDING_KEYS}")
        numbers = parse_numbers(value)
        try:
            if key == "membind":
                _bind_memory(numbers)
            else:
                os.sched_setaffinity(0, _cores_of(numbers) if key == "cpunodebind" else numbers)
        except OSError as error:
            raise ValueError(
                f"proc_bind asks for {key}={value}, which this host refuses: {error.strerror}"
            ) from None


def _cores_of(nodes: set[int]) -> set[int]:
    cores: set[int] = set()
    for node in nodes:
        with open(f"/sys/devices/system/node/node{node}/cpulist") as file:
            cores |= parse_numbers(file.read())
    return cores


def _bind_memory(nodes: set[int]) -> None:
    call = _SET_MEMPOLICY.get(os.uname().machine)
    if call is None:
        raise ValueError(f"proc_bind cannot bind memory on {os.uname().machine}")
    mask = (ctypes.c_ulong * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(call, _MPOL_BIND, mask, ctypes.c_ulong(len(mask) * 64 + 1)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def divide_threads(env: dict[str, str], procs: int, cores: int) -> None:
    """Unless the user chose a number, have `procs` procs share the host's `cores`."""
    if "OMP_NUM_THREADS" in env or "MKL_NUM_THREADS" in env:
        return
    allowed = len(os.sched_getaffinity(0))
    if procs > 1 or allowed != cores:
        env["OMP_NUM_THREADS"] = str(max(1, min(allowed, cores // procs)))


def import_torch() -> None:
    """Load torch into a template without starting a thread or initialising CUDA."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    importlib.import_module("torch")
    importlib.import_module("torch._dynamo")  # The first optimizer would import it in every proc.
    for line in system.read("/proc/self/maps").decode(errors="replace").splitlines():
        if "openblas" in line.rpartition("/")[2]:
            _openblas_paths.add(line[line.index("/") :])


def wake_libraries() -> None:
    """Make the libraries that the template loaded behave as if this proc had imported them."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if threads := _chosen("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
            torch.set_num_threads(threads)
    if _openblas_paths:
        threads = _chosen("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS") or system.usable_cores()
        for library in map(ctypes.CDLL, _openblas_paths if threads > 1 else ()):
            for name in _OPENBLAS_SETTERS:
                if hasattr(library, name):
                    getattr(library, name)(threads)
                    break


def _chosen(*variables: str) -> int:
    values = (os.environ.get(name, "").partition(",")[0] for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)
