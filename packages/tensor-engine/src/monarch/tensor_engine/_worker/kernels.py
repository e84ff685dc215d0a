"""Turn an op into a function that runs it fast, and make its results what was promised.

Threading: on the op's stream.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from monarch.tensor_engine._commands import Op, Output, OwnRank, Slot, TensorSpec, Value, resolve
from monarch.tensor_engine._worker.poison import holder

# Ops whose Tensor method takes the schema's arguments and dispatches to that same overload.
# A method skips the boxing that `torch.ops` does, which is most of the cost of a small op.
_METHODS = frozenset(
    """
    add.Tensor add_.Tensor sub.Tensor sub_.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor
    mm.default bmm.default relu.default relu_.default neg.default sqrt.default rsqrt.default
    exp.default log.default tanh.default sigmoid.default sin.default cos.default abs.default
    t.default transpose.int unsqueeze.default view.default permute.default detach.default
    select.int zero_.default clone.default lerp_.Scalar addcmul_.default addcdiv_.default
    addmm.default pow.Tensor_Scalar
    """.split()  # noqa: SIM905
)
_FIRST_OPERAND = 3  # in `(op_id, site, out, *operands)`


@functools.lru_cache(maxsize=4096)
def _factory(source: str) -> Callable[..., Callable[[tuple[Any, ...]], None]]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<tensor op>", "exec"), namespace)
    factory: Callable[..., Callable[[tuple[Any, ...]], None]] = namespace["make"]
    return factory


def _callable(op: Op) -> Callable[..., Any]:
    function = resolve(op.function)
    if not isinstance(op.function, str):
        return function
    name = op.function.removeprefix("torch.ops.aten.")
    if name in _METHODS and op.args and type(op.args[0]) is Slot:
        method: Callable[..., Any] = getattr(torch._C.TensorBase, name.partition(".")[0])
        return method
    return getattr(function, "_op", function)


def specialise(op: Op, env: dict[int, Any], rank: int) -> Callable[[tuple[Any, ...]], None]:
    """Return a function that runs one command of `op`, with no checks.

    The generated text holds only positions; every value and keyword is passed in as data.
    """
    constants: list[Any] = []

    def text(item: Any) -> str:
        kind = type(item)
        if kind is Slot:
            return f"env[c[{item.at + _FIRST_OPERAND:d}]]"
        if kind is Value:
            return f"c[{item.at + _FIRST_OPERAND:d}]"
        if kind in (list, tuple) and any(type(each) in (Slot, Value, OwnRank) for each in item):
            return f"[{', '.join(map(text, item))}]"
        constants.append(rank if kind is OwnRank else item)
        return f"k[{len(constants) - 1}]"

    arguments = [text(item) for item in op.args]
    if op.kwargs:
        pairs = (f"{text(name)}: {text(item)}" for name, item in op.kwargs.items())
        arguments.append(f"**{{{', '.join(pairs)}}}")
    call = f"f({', '.join(arguments)})"
    if not op.outputs:
        lines = [call]
    elif op.single:
        lines = [f"env[c[2]] = {call}"]
    else:
        lines = [f"r = leaves({call})"]
        lines += [f"env[c[2] + {i}] = r[{out.leaf:d}]" for i, out in enumerate(op.outputs)]
    body = "".join(f"        {line}\n" for line in lines)
    source = f"def make(f, k, env, leaves):\n    def run(c):\n{body}    return run\n"
    return _factory(source)(_callable(op), tuple(constants), env, _leaves)


def _leaves(result: Any) -> Sequence[Any]:
    if isinstance(result, (tuple, list)):
        for item in result:
            if item is not None and type(item) is not torch.Tensor:
                break
        else:
            return result
    return tree_leaves(result)


def _overlaps(spec: TensorSpec) -> bool:
    reach = 1
    for step, size in sorted(zip(spec.stride, spec.shape, strict=True)):
        if size > 1:
            if step < reach:
                return True
            reach += step * (size - 1)
    return False


def allocate(spec: TensorSpec) -> torch.Tensor:
    storage = torch.empty(spec.nbytes // spec.dtype.itemsize, dtype=spec.dtype, device=spec.device)
    tensor = storage.as_strided(spec.shape, spec.stride, spec.offset)
    if spec.conj:
        tensor = tensor.conj()
    return torch._neg_view(tensor) if spec.neg else tensor


def relayout(real: torch.Tensor, spec: TensorSpec, *, copy: bool = False) -> torch.Tensor:
    """Return `real` with the metadata of `spec`, which has its shape. Copies only if it must."""
    if not copy and (
        real.dtype is spec.dtype
        and real.device.type == spec.device
        and real.is_conj() == spec.conj
        and real.is_neg() == spec.neg
        and (real.storage_offset() == spec.offset or not real.numel())
    ):
        stride = real.stride()
        if stride == spec.stride:
            return real
        steps = zip(spec.shape, stride, spec.stride, strict=True)
        if not real.numel() or all(size == 1 or have == want for size, have, want in steps):
            return real.as_strided(spec.shape, spec.stride)
    if _overlaps(spec):
        # Such strides cannot hold arbitrary values, and any view of them is also one of this.
        return real.to(spec.device, spec.dtype, memory_format=torch.contiguous_format, copy=True)
    return allocate(spec).copy_(real)


def _mismatch(op: Op, output: Output, promised: str, real: str) -> TypeError:
    source = "its shape inference" if isinstance(op.function, str) else "its propagator"
    return TypeError(
        f"Result {output.leaf} of {op.name} is {real}, but {source} promised {promised}. "
        "A propagator must return tensors with the shapes and dtypes of the real result."
    )


def _sketch(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"a {dtype} tensor of shape {tuple(shape)}"


def _fits(real: torch.Tensor, spec: TensorSpec) -> bool:
    # Propagators often declare a scalar as `torch.zeros(1)`, and one element has only one order.
    return real.shape == spec.shape or real.numel() == spec.numel == 1


def _converts(real: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds these values exactly."""
    if real.dtype is dtype:
        return True
    if real.is_complex() and not dtype.is_complex:
        return False
    there = real.detach().to(dtype)
    back = (there.real if there.is_complex() and not real.is_complex() else there).to(real.dtype)
    # Wrapping between signed and unsigned survives the way back, but not the first comparison.
    return bool((((there == real) & (back == real)) | (real.isnan() & there.isnan())).all())


def conform(op: Op, result: Any, operands: dict[int, Any]) -> tuple[list[Any], bool]:
    """Return the values of `op.outputs`, and whether the result needed no change.

    `operands` maps positions to the values of the operands that are refs.
    """
    if not op.outputs:
        return [], True
    leaves = [result] if op.single else _leaves(result)
    kernel = isinstance(op.function, str)
    # By identity. Holding each storage keeps its id from being used again.
    taken = {id(storage): storage for storage in map(holder, operands.values())}
    values = []
    exact = True
    for output in op.outputs:
        spec = output.spec
        if output.leaf >= len(leaves):
            raise _mismatch(op, output, "one", f"missing (there are {len(leaves)})")
        real = value = leaves[output.leaf]
        if spec is None:
            values.append(value)
            continue
        if not isinstance(real, torch.Tensor):
            if not kernel or real is not None:
                raise _mismatch(op, output, _sketch(spec.shape, spec.dtype), repr(real)[:80])
            value = allocate(spec).zero_()
        elif real.layout is not torch.strided:
            raise _mismatch(op, output, "a dense tensor", f"a {real.layout} tensor")
        elif not (_fits(real, spec) and (kernel or _converts(real, spec.dtype))):
            if not kernel or spec.numel:  # a kernel's scratch output is declared empty
                promised = _sketch(spec.shape, spec.dtype)
                raise _mismatch(op, output, promised, _sketch(real.shape, real.dtype))
        else:
            if real.requires_grad or type(real) is torch.nn.Parameter:
                value = real.detach()
            if real.shape != spec.shape:
                value = value.reshape(spec.shape)
            shared = id(holder(value)) in taken
            declared = output.alias is not None or output.sibling is not None
            if not (shared and declared):
                # An alias that the controller knows nothing of would change behind its back.
                value = relayout(value, spec, copy=shared)
            elif not kernel:
                value = value.detach()  # its own metadata, should either be reshaped in place
            storage = holder(value)
            taken[id(storage)] = storage
        exact = exact and value is real
        values.append(value)
    return values, exact
