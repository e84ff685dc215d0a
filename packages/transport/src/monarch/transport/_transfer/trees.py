"""Describe a nest of dicts, lists and tuples of tensors as named spans. Threading: any thread."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._arrays import name_of_dtype, plainly
from . import cuda
from .spans import Span, note_overwritten, require_own_memory, span_of, tensor_span

Name = tuple[Any, ...]
Layout = dict[Name, tuple[int, str, tuple[int, ...], tuple[int, ...] | None]]
"""For each leaf: its segment, dtype, shape, and strides if it is not contiguous."""

Match = tuple[list[tuple[int, int, Span]], Callable[[], None] | None]
"""The places of a `Transfer`, and anything that must be called, on any thread, once it has run."""

_SCALARS = (type(None), bool, int, float, complex, str)
_MAX_SHOWN = 5


def _leaves(tree: Any, name: Name, found: dict[Name, Any], tensor: Any) -> dict[Name, Any]:
    if isinstance(tree, Mapping):
        items: Any = tree.items()
    elif isinstance(tree, list | tuple):
        items = enumerate(tree)
    elif callable(getattr(tree, "state_dict", None)):
        items = tree.state_dict().items()
    elif hasattr(tree, "__dataclass_fields__"):
        items = ((field, getattr(tree, field)) for field in tree.__dataclass_fields__)
    else:
        if not isinstance(tree, _SCALARS):
            found[name] = tree
        return found
    for key, value in items:
        if isinstance(value, tensor):
            found[(*name, key)] = value
        else:
            _leaves(value, (*name, key), found, tensor)
    return found


def _shown(name: Name) -> str:
    return "".join(f"[{key!r}]" for key in name) or "the value"


def _tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


def _without_modes(function: Any, *args: Any) -> Any:
    return plainly(function, *args) if "torch" in sys.modules else function(*args)


def _signature(leaf: Any, tensor: Any) -> tuple[str, tuple[int, ...]]:
    if isinstance(leaf, tensor):
        return name_of_dtype(leaf.dtype), tuple(leaf.shape)
    if hasattr(leaf, "dtype"):
        return str(leaf.dtype), tuple(leaf.shape)
    view = memoryview(leaf)
    return "uint8" if view.format == "B" else view.format, view.shape or ()


def describe_tree(tree: Any) -> tuple[Layout, list[Span]]:
    """Return the layout and the memory of every tensor, array and buffer in `tree`."""
    described: tuple[Layout, list[Span]] = _without_modes(_describe, tree)
    return described


def _describe(tree: Any) -> tuple[Layout, list[Span]]:
    tensor = _tensor_type()
    layout: Layout = {}
    spans: list[Span] = []
    for name, leaf in _leaves(tree, (), {}, tensor).items():
        try:
            span = tensor_span(leaf, any_order=True) if isinstance(leaf, tensor) else span_of(leaf)
        except ValueError as error:
            raise ValueError(f"Cannot share {_shown(name)}. {error}") from None
        permuted = isinstance(leaf, tensor) and not leaf.is_contiguous()
        layout[name] = len(spans), *_signature(leaf, tensor), leaf.stride() if permuted else None
        spans.append(span)
    return layout, spans


def match_tree(layout: Layout, tree: Any, *, writing: bool) -> Match:
    """Line up local leaves with a remote layout, or raise ValueError listing what differs.

    A tensor whose strides differ from the remote one's goes through a temporary copy.
    """
    match: Match = _without_modes(_match, layout, tree, writing)
    return match


def _match(layout: Layout, tree: Any, writing: bool) -> Match:
    tensor = _tensor_type()
    leaves = _leaves(tree, (), {}, tensor)
    places, stand_ins, problems = [], [], []
    if leaves.keys() != layout.keys():
        problems += [f"{_shown(name)} is missing here" for name in layout if name not in leaves]
        problems += [f"{_shown(name)} is not shared" for name in leaves if name not in layout]
    for name, leaf in leaves.items():
        if (entry := layout.get(name)) is None:
            continue
        segment, dtype, shape, strides = entry
        try:
            if (ours := _signature(leaf, tensor)) != (dtype, shape):
                raise ValueError(
                    f"{ours[0]}{list(ours[1])} here, but {dtype}{list(shape)} is shared"
                )
            if not isinstance(leaf, tensor):
                if strides:
                    raise ValueError("a permuted tensor is shared, so this must be a tensor too")
                span = span_of(leaf)
            elif leaf.stride() == strides if strides else leaf.is_contiguous():
                span = tensor_span(leaf, any_order=True)
            else:
                spare = _stand_in(leaf, strides)
                span = tensor_span(spare, any_order=True)
                stand_ins.append((leaf.detach(), spare))
        except (ValueError, TypeError) as error:
            problems.append(f"{_shown(name)}: {error}")
        else:
            places.append((segment, 0, span))
    if problems:
        if len(problems) > _MAX_SHOWN:
            problems[_MAX_SHOWN:] = [f"and {len(problems) - _MAX_SHOWN} more"]
        raise ValueError(
            "Names, shapes and dtypes must match what was shared, so nothing was copied:\n  "
            + "\n  ".join(problems)
        )
    if not writing:
        note_overwritten(leaves.values())
    if stand_ins and not writing:
        return places, partial(plainly, _copy_back, stand_ins)
    for leaf, spare in stand_ins:
        spare.copy_(leaf)
    return places, None


def _stand_in(leaf: Any, strides: tuple[int, ...] | None) -> Any:
    require_own_memory(leaf)
    return leaf.new_empty_strided(leaf.shape, strides) if strides else leaf.new_empty(leaf.shape)


def _copy_back(stand_ins: list[tuple[Any, Any]]) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode():  # a leaf may be an inference tensor
        for leaf, spare in stand_ins:
            leaf.copy_(spare)
    devices = (leaf.get_device() for leaf, _ in stand_ins)
    cuda.wait_for(cuda.fences(cuda.current_streams(devices)))
