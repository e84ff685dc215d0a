"""The TorchX component that runs a `process_allocator` on each host."""

from monarch.tools._servers.component import proc_mesh

__all__ = ["proc_mesh"]
