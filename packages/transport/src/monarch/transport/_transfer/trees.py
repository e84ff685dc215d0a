"""Describe a nest of dicts, lists and tuples of tensors as named spans. Threading: any thread."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .._arrays import plainly
from .spans import Span, span_of, tensor_span

Name = tuple[Any, ...]
Layout = dict[Name, tuple[int, str, tuple[int, ...], tuple[int, ...] | None]]
"""For each leaf: its segment, dtype, shape, and strides if it is not contiguous."""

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
        return str(leaf.dtype)[6:], tuple(leaf.shape)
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


class Match:
    """Local leaves lined up with a remote layout. Raises ValueError if any differs.

    A tensor whose strides differ from the remote one's goes through a temporary copy.
    """

    def __init__(self, layout: Layout, tree: Any, *, writing: bool) -> None:
        self.places: list[tuple[int, int, Span]] = []
        self._copy_back: list[tuple[Any, Any]] = []
        _without_modes(self._match, layout, tree, writing)

    def _match(self, layout: Layout, tree: Any, writing: bool) -> None:
        tensor = _tensor_type()
        leaves = _leaves(tree, (), {}, tensor)
        problems = []
        if leaves.keys() != layout.keys():
            problems += [f"{_shown(name)} is missing here" for name in layout if name not in leaves]
            problems += [f"{_shown(name)} is not shared" for name in leaves if name not in layout]
        for name, leaf in leaves.items():
            if name not in layout:
                continue
            segment, dtype, shape, strides = layout[name]
            try:
                if (ours := _signature(leaf, tensor)) != (dtype, shape):
                    raise ValueError(
                        f"{ours[0]}{list(ours[1])} here, but {dtype}{list(shape)} is shared"
                    )
                if isinstance(leaf, tensor):
                    if (leaf.stride() != strides) if strides else not leaf.is_contiguous():
                        leaf = self._stand_in(leaf, strides, writing)
                    span = tensor_span(leaf, any_order=True)
                elif strides:
                    raise ValueError("a permuted tensor is shared, so this must be a tensor too")
                else:
                    span = span_of(leaf)
            except (ValueError, TypeError) as error:
                problems.append(f"{_shown(name)}: {error}")
            else:
                self.places.append((segment, 0, span))
        if problems:
            if len(problems) > _MAX_SHOWN:
                problems[_MAX_SHOWN:] = [f"and {len(problems) - _MAX_SHOWN} more"]
            raise ValueError(
                "Names, shapes and dtypes must match what was shared, so nothing was copied:\n  "
                + "\n  ".join(problems)
            )

    def _stand_in(self, leaf: Any, strides: tuple[int, ...] | None, writing: bool) -> Any:
        leaf = leaf.detach()
        spare = (
            leaf.new_empty_strided(leaf.shape, strides) if strides else leaf.new_empty(leaf.shape)
        )
        if writing:
            spare.copy_(leaf)
        else:
            self._copy_back.append((leaf, spare))
        return spare

    def finish(self) -> None:
        """After a read, on any thread: fill the tensors that had stand-ins."""
        if self._copy_back:
            plainly(self._fill)

    def _fill(self) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode():  # a leaf may be an inference tensor
            for leaf, spare in self._copy_back:
                leaf.copy_(spare)
                if leaf.is_cuda:
                    torch.cuda.current_stream(leaf.device).synchronize()
