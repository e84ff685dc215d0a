"""Allocators: ask for procs with `allocate`, and hand the result to `ProcMesh.from_alloc`."""

from monarch.allocator._alloc import Alloc, Allocator, AllocConstraints, AllocSpec
from monarch.allocator._local import LocalAllocator, ProcessAllocator, SimAllocator
from monarch.allocator._remote import (
    ALLOC_LABEL_PROC_MESH_NAME,
    RemoteAllocator,
    RemoteAllocInitializer,
    StaticRemoteAllocInitializer,
    TorchXRemoteAllocInitializer,
)

__all__ = [
    "ALLOC_LABEL_PROC_MESH_NAME",
    "Alloc",
    "AllocConstraints",
    "AllocSpec",
    "Allocator",
    "LocalAllocator",
    "ProcessAllocator",
    "RemoteAllocInitializer",
    "RemoteAllocator",
    "SimAllocator",
    "StaticRemoteAllocInitializer",
    "TorchXRemoteAllocInitializer",
]
