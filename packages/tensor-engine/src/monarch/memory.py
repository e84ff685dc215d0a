"""Snapshots of each worker's CUDA memory."""

from monarch.tensor_engine._remote.profiling import dump_memory_snapshot, record_memory_history

__all__ = ["dump_memory_snapshot", "record_memory_history"]
