"""Turn what `remote` is given into a callable that can travel to the workers.

Threading: plain values.
"""

from __future__ import annotations

import copyreg
import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import TreeSpec, tree_is_leaf, tree_structure, tree_unflatten

from monarch.tensor_engine._controller.calls import Outcome

# Outcomes travel to and from workers, and torch warns when it unpickles the spec of a leaf.
if (_leaf_spec := type(tree_structure(None))) is not TreeSpec:
    copyreg.pickle(_leaf_spec, lambda _: (tree_structure, (None,)))


def load(path: str) -> Callable[..., Any]:
    """Import a function. If the name is that of a `remote` wrapper, give what it wraps."""
    found = pkgutil.resolve_name(path)
    function: Callable[..., Any] = getattr(found, "_monarch_function", found)
    if isinstance(function, Imported) and function.path == path:
        raise TypeError(f"{path} is a remote() of its own name; name the function to run.")
    return function


@dataclass(frozen=True)
class Imported:
    """A function that is looked up where it is called."""

    path: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return load(self.path)(*args, **kwargs)


def _from_string(function: object) -> Callable[..., Any] | None:
    if not isinstance(function, str):
        return None
    parts = function.replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"{function!r} is not a dotted path such as 'package.module.function'.")
    return Imported(function)


def _from_torch_op(function: object) -> Callable[..., Any] | None:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return Imported(f"torch.ops.{function}")
    return None


def _from_callable(function: object) -> Callable[..., Any] | None:
    return getattr(function, "_monarch_function", function) if callable(function) else None


#: Tried in order. Each returns a picklable callable, or None for a kind it does not know.
function_resolvers: list[Callable[[object], Callable[..., Any] | None]] = [
    _from_torch_op,
    _from_string,
    _from_callable,
]


def resolve_function(function: object) -> Callable[..., Any]:
    for resolver in function_resolvers:
        if (resolved := resolver(function)) is not None:
            return resolved
    raise TypeError(
        f"Unsupported target for a remote call: {function!r}. Give a callable, a torch op or a "
        "dotted path."
    )


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Imported):
        return function.path
    return getattr(function, "__qualname__", None) or type(function).__qualname__


def portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the form in which to send a function.

    A decorated function no longer has its module's name for it, so it would be sent by value,
    with a private copy of the module's globals each time.
    """
    module_name = getattr(function, "__module__", None) or "__main__"
    name = getattr(function, "__name__", "")
    module = sys.modules.get(module_name)
    decorated: object = getattr(getattr(module, name, None), "_monarch_function", None)
    if decorated is not function:
        return function
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    if any(f"{module_name}.".startswith(f"{package}.") for package in by_value):
        return function
    return Imported(f"{module_name}:{name}")


def _align(promised: Any, real: Any) -> list[Any]:
    """Return the part of `real` at each leaf of `promised`."""
    if tree_is_leaf(promised):
        return [real]
    if isinstance(promised, Mapping):
        if isinstance(real, Mapping) and promised.keys() <= real.keys():
            return [leaf for key in promised for leaf in _align(promised[key], real[key])]
    elif isinstance(promised, (list, tuple)):
        if isinstance(real, (list, tuple)) and len(real) == len(promised):
            return [leaf for pair in zip(promised, real, strict=True) for leaf in _align(*pair)]
    elif type(real) is type(promised):
        return list(tree_structure(promised).flatten_up_to(real))
    raise TypeError(
        f"The function returned {repr(real)[:200]} where its propagator promised the form "
        f"{promised!r}. A propagator must return the structure of the real result."
    )


def aligned_leaves(outcome: Outcome, result: Any) -> Any:
    """Return a real result in the order of `outcome`, whose dicts may be ordered differently."""
    if outcome.structure.is_leaf() or not outcome.outputs:
        return result
    parts = _align(tree_unflatten([...] * len(outcome.leaves), outcome.structure), result)
    leaves = [None] * len(parts)
    for output in outcome.outputs:
        part = leaves[output.leaf] = parts[output.leaf]
        if not tree_is_leaf(part):
            raise TypeError(f"Result {output.leaf} is a {type(part).__name__}, not one value.")
    return leaves


def _run_aligned(
    function: Callable[..., Any], outcome: Outcome, /, *args: Any, **kwargs: Any
) -> Any:
    return aligned_leaves(outcome, function(*args, **kwargs))


def skeleton(outcome: Outcome) -> Outcome:
    """Drop the constants, which workers do not need and may be unable to unpickle."""
    return outcome._replace(leaves=(None,) * len(outcome.leaves), watched=None)


def aligned(function: Callable[..., Any], outcome: Outcome) -> Callable[..., Any]:
    if outcome.structure.is_leaf() or not outcome.outputs:
        return function
    return functools.partial(_run_aligned, function, skeleton(outcome))
