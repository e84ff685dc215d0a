"""Follow the values of small tensors, because programs branch and loop on them.

A mask of ones selects another attention kernel than a mask of zeros, and a decoding loop ends on
a flag. Every tensor that is not followed counts as zeros. Floats are followed only when made from
constants, since made-up zeros would give them NaNs. Nothing is computed until a value is read.
Threading: one thread at a time; read with torch's modes off.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from monarch.tensor_engine import backend as engine

from .kernels import NO_WORK, is_torch_op

MOST_ELEMENTS = 1 << 20
MOST_FLOATS = 1 << 14
# Reducing equal values in these ways changes nothing.
_IDEMPOTENT = {"avg", "min", "max", "band", "bor"}


class Values:
    """The value of each followed ref, as if every rank were the first."""

    def __init__(self) -> None:
        self._pending: list[Any] = []
        self._known: dict[int, torch.Tensor] = {}
        # Storages of known tensors that hold, or were computed from, made-up zeros.
        self._made_up: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note(self, command: Any) -> None:
        if type(command) is not engine.Run or any(map(_is_followed, _written(command.op))):
            self._pending.append(command)

    def read(self, ref: int) -> torch.Tensor | None:
        pending, self._pending = self._pending, []
        with torch.inference_mode(False), torch.no_grad():
            for command in pending:
                self._apply(command)
            return self._known[ref].clone() if ref in self._known else None

    def _apply(self, command: Any) -> None:
        known = self._known
        match command:
            case int():
                known.pop(command, None)
            case engine.Run():
                self._run(command)
            case engine.Bind(ref=ref, source=source) | engine.Borrow(alias=ref, tensor=source):
                if source in known:
                    known[ref] = known[source]
                else:
                    known.pop(ref, None)
            case engine.Transfer() if command.tensor in known:
                copy = known[command.tensor].contiguous().clone()
                self._keep(command.out, copy, self._is_certain(command.tensor))
            case engine.Reduce():
                self._reduce(command)

    def _run(self, run: engine.Run) -> None:
        op = run.op
        certain = all(self._is_certain(run.operands[position]) for position, _ in op.inputs)
        # A view must go on showing later writes to its base, whatever that holds now.
        views = not op.mutates and all(output.alias is not None for output in op.outputs)
        views = views and all(_is_followed(spec) for _, spec in op.inputs)
        wanted = certain or views or any(_is_exact(s) and _is_small(s) for s in _written(op))
        try:
            leaves = self._evaluate(run) if wanted else None
        except (RuntimeError, IndexError, ValueError):
            leaves = None  # made-up zeros may be no divisor, or no index
        for position in op.mutates:
            if leaves is None or not certain:
                self._forget(run.operands[position], keep=leaves is not None)
        for index, output in enumerate(op.outputs):
            usable = certain or views or _is_exact(output.spec)
            if leaves is not None and usable and _is_followed(output.spec):
                self._keep(run.out + index, leaves[output.leaf], certain)

    def _evaluate(self, run: engine.Run) -> list[Any] | None:
        op, operands = run.op, list(run.operands)
        if op.function is torch.clone and isinstance(operands[0], torch.Tensor):
            return [operands[0].clone()]  # an upload
        if not is_torch_op(op):
            return None
        function: Any = engine.resolve(op.function)
        if torch.Tag.nondeterministic_seeded in function.tags:
            return None
        specs = [*(spec for _, spec in op.inputs), *_written(op)]
        if function.overloadpacket.__name__ in NO_WORK or not all(map(_is_small, specs)):
            return None
        for position, spec in op.inputs:
            assert spec is not None
            operands[position] = self._value(operands[position], spec)
        args, kwargs = engine.fill((op.args, op.kwargs), operands, lambda value: value, 0)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        kwargs.pop("pin_memory", None)
        return tree_leaves(function(*args, **kwargs))

    def _reduce(self, command: engine.Reduce) -> None:
        members = math.prod(command.mesh.sizes[dim] for dim in command.dims)
        modelled = not command.scatter and command.reduction in {"sum", *_IDEMPOTENT}
        rows = zip(command.inputs, command.outputs, command.output_specs, strict=True)
        for source, ref, spec in rows:
            if modelled and source in self._known:
                total = self._known[source] * (members if command.reduction == "sum" else 1)
                certain = self._is_certain(source)
                if command.fresh:
                    self._keep(ref, total.contiguous().view(spec.shape), certain)
                else:
                    self._value(ref, spec).copy_(total)
                    if not certain:
                        self._forget(ref, keep=True)
            else:
                self._forget(ref)

    def _value(self, ref: int, spec: engine.TensorSpec) -> torch.Tensor:
        if ref in self._known:
            return self._known[ref]
        zeros = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu")
        if _is_followed(spec):
            self._keep(ref, zeros, certain=False)  # so that a write through a view of it shows
        return zeros

    def _keep(self, ref: int, value: torch.Tensor, certain: bool) -> None:
        self._known[ref] = value
        if not certain:
            self._made_up.add(value.untyped_storage())

    def _is_certain(self, ref: int) -> bool:
        return ref in self._known and self._known[ref].untyped_storage() not in self._made_up

    def _forget(self, ref: int, keep: bool = False) -> None:
        """Note a write of made-up values. `keep` leaves integers as the write made them."""
        if (value := self._known.get(ref)) is not None:
            self._made_up.add(value.untyped_storage())
            if not keep or value.is_floating_point():
                value.zero_()


def _written(op: engine.Op) -> list[engine.TensorSpec | None]:
    mutated = [spec for position, spec in op.inputs if position in op.mutates]
    return [*(output.spec for output in op.outputs), *mutated]


def _is_small(spec: engine.TensorSpec | None) -> bool:
    return spec is not None and spec.numel <= MOST_ELEMENTS


def _is_exact(spec: engine.TensorSpec | None) -> bool:
    return spec is not None and not (spec.dtype.is_floating_point or spec.dtype.is_complex)


def _is_followed(spec: engine.TensorSpec | None) -> bool:
    return spec is not None and spec.numel <= (MOST_ELEMENTS if _is_exact(spec) else MOST_FLOATS)
