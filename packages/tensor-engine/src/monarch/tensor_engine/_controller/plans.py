"""Decide, once for each signature, what an op sends and what it returns.

Threading: any thread. The cache relies on single dict operations; two threads that miss on one
key each define a plan, and either serves.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch

from monarch.tensor_engine._commands import Define, Forget, Op, Output, Slot, TensorSpec, Value
from monarch.tensor_engine._controller import inference
from monarch.tensor_engine._controller.engine import Engine, new_refs
from monarch.tensor_engine._controller.handles import CUDA_STAND_IN, Kind, Place
from monarch.tensor_engine._controller.inference import Inference, Question, Result
from monarch.tensor_engine._controller.ops import OpInfo
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._kernels import spec_of

CAPACITY = 16384
_HEAVY_ELEMENTS = 1 << 17

# What `dispatch` can do for a plan by itself. SEVERAL is a flat sequence of new tensors.
GENERAL, FRESH, IN_PLACE, VIEW, SEVERAL, NO_RESULT = range(6)

cache: dict[tuple[Any, ...], Plan] = {}

UNSENDABLE = object()
_PLAIN = (type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def encode(value: Any, loose: bool, lists: bool, key: list[Any], operands: list[Any]) -> None:
    """Add an argument to a cache key, and what varies between calls to `operands`.

    `loose` says that numbers vary, and `lists` that those in lists do too.
    """
    kind = type(value)
    if kind is Tensor:
        key.append(value._handle.kind)
        operands.append(value)
    elif kind is int or kind is float or kind is bool or kind is complex:
        if loose:
            key.append(kind)
            operands.append(value)
        else:
            key.append(value if kind is int else (repr(value),))  # 1 == 1.0 == True, -0.0 == 0.0
    elif kind is list or kind is tuple:
        if value and type(value[0]) is int and not lists:
            key.append(tuple(value))
        else:
            key.append((list, len(value)))
            for item in value:
                encode(item, lists, lists, key, operands)
    elif kind in _PLAIN:
        key.append(value)
    elif isinstance(value, torch.Tensor):
        key.append(spec_of(value))
        operands.append(value)
    elif isinstance(value, torch.Generator):
        key.append(torch.Generator)
    else:
        try:
            key.append(pickle.dumps(value))
        except Exception:
            key.append(UNSENDABLE)  # which matters only if the op turns out to run on a mesh


def template(value: Any, loose: bool, lists: bool, operands: list[Any]) -> Any:
    """Put placeholders where `encode` finds operands, and gather their specs."""
    kind = type(value)
    if kind is Tensor:
        operands.append(value._handle.kind.spec)
        return Slot(len(operands) - 1)
    if isinstance(value, torch.Tensor) or (loose and kind in (int, float, bool, complex)):
        operands.append(spec_of(value) if isinstance(value, torch.Tensor) else value)
        return Value(len(operands) - 1)
    if kind is list or kind is tuple:
        return [template(item, lists, lists, operands) for item in value]
    if kind is torch.device and (value == CUDA_STAND_IN or value.type == "cuda"):
        return torch.device("cuda")  # each worker sees one
    return value


def question(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Question:
    operands: list[Any] = []
    return Question(
        info,
        tuple(template(arg, info.loose, info.foreach, operands) for arg in args),
        {name: template(arg, info.loose, info.foreach, operands) for name, arg in kwargs.items()},
        operands,
    )


class Plan:
    """How to issue one op, for one signature, at one place."""

    __slots__ = (
        "farewell",
        "form",
        "heavy",
        "id",
        "kind",
        "kinds",
        "op",
        "place",
        "plain",
        "question",
        "reshaped",
        "results",
        "structure",
        "wrapper_args",
        "written",
    )

    def __init__(self, asked: Question, place: Place, operands: Sequence[Any]) -> None:
        self.id = 0  # until it is defined; a plan that waits for the workers never is
        self.form = GENERAL
        self.question = asked
        self.heavy = sum(spec.numel for spec in asked.specs()) >= _HEAVY_ELEMENTS
        self.place = place
        #: The operands that are tensors on the controller.
        self.plain = [
            at
            for at, each in enumerate(operands)
            if isinstance(each, torch.Tensor) and type(each) is not Tensor
        ]
        named = asked.info.named(asked.args, asked.kwargs)
        names = asked.info.written(named) & named.keys()
        self.written = tuple(sorted(at for n in names for at in inference.placeholders(named[n])))

    def _settle(self, result: Result) -> Result:
        """Keep `same` only for an argument that the op is meant to return."""
        if result.same is None or result.same in self.written or self.question.info.reshapes:
            return result
        return Result(result.spec)

    def define(self, found: Inference) -> None:
        asked, info = self.question, self.question.info
        self.results = [self._settle(result) for result in found.results]
        self.structure = found.structure
        self.reshaped: list[int] = []
        self.kinds: list[Kind] = []
        outputs = []
        for leaf, (spec, _, same, alias) in enumerate(self.results):
            if spec is None or (same is not None and spec == asked.operands[same]):
                continue
            if same is not None:
                # A ref keeps its metadata, so the op runs on an alias and the wrapper moves on.
                self.reshaped.append(same)
                alias = same if asked.operands[same].numel or info.reshapes else None
            outputs.append(Output(leaf, spec, alias))
            self.kinds.append(self.place.kind(spec))
        inputs = tuple(
            (at, spec)
            for at, spec in enumerate(asked.operands)
            if type(spec) is TensorSpec and at not in self.plain
        )
        single = self.structure.is_leaf()
        self.op = Op(
            info.name,
            info.function,
            asked.args,
            asked.kwargs,
            self.place.mesh._shape,
            self.place.stream,
            inputs,
            tuple(outputs),
            self.written,
            single,
            torch.get_default_dtype(),
        )
        if not (self.plain or self.reshaped):
            self._choose_form(single)
        ref = new_refs()
        self.farewell, self.id = Forget(ref), ref  # at exit, a finaliser has no globals
        self.place.queue.append(Define(self.id, self.op))

    def _choose_form(self, single: bool) -> None:
        if not single:
            flat = self.structure.type in (tuple, list) and self.structure.num_nodes == (
                len(self.results) + 1
            )
            new = all(r.value is None and r.same is None and r.alias is None for r in self.results)
            self.form = SEVERAL if flat and new else GENERAL
            return
        first = bool(self.question.args) and type(self.question.args[0]) is Slot
        spec, value, same, alias = self.results[0]
        if spec is None:
            self.form = NO_RESULT if value is None else GENERAL
        elif same is None and not self.kinds[0].lazy_bits:
            self.kind = self.kinds[0]
            self.wrapper_args = (Tensor, *self.kind.wrapper_args)
            self.form = FRESH if alias is None else VIEW if first and alias == 0 else GENERAL
        elif same == 0 and first:
            self.form = IN_PLACE

    def __del__(self) -> None:
        if self.id:
            self.place.queue.append(self.farewell)


def store(key: tuple[Any, ...], plan: Plan) -> None:
    if len(cache) >= CAPACITY:
        for oldest in list(cache)[: CAPACITY // 4]:
            cache.pop(oldest, None)
    cache[key] = plan


def purge(engine: Engine) -> None:
    for key, plan in list(cache.items()):
        if plan.place.engine is engine:
            cache.pop(key, None)
