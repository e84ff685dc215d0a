"""PyTorch's profiler, run on each worker of the active mesh."""

from monarch.tensor_engine._remote.profiling import Schedule, profile, record_function

__all__ = ["Schedule", "profile", "record_function"]
