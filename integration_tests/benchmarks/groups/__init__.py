"""The rows, one module for each group, in the order that they are reported."""

from importlib import import_module

for _name in (
    "calls",
    "procs",
    "payloads",
    "failure",
    "transfers",
    "clusters",
    "tensors",
    "training",
):
    import_module(f"groups.{_name}")
