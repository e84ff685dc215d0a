"""Run an op whose results only the workers can describe, such as `nonzero`, by a round trip.

Threading: on the thread that runs the op, which waits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from monarch.tensor_engine._commands import Output, TensorSpec, fill
from monarch.tensor_engine._controller import inference, state, torch_private
from monarch.tensor_engine._controller.calls import Call, Outcome, one
from monarch.tensor_engine._controller.fetching import agreed, modelled
from monarch.tensor_engine._controller.plans import Plan
from monarch.tensor_engine._controller.references import Reference
from monarch.tensor_engine._controller.tensor import Tensor, rebind
from monarch.tensor_engine._kernels import Box, open_box, run_boxed

_MOST_DENSE_BYTES = 64 << 20  # Some kernels refuse the zero strides of a larger stand-in.


def _sketch(description: Any) -> str:
    return ", ".join(
        repr(value) if spec is None else f"shape {spec.shape}" for spec, value in description[0]
    )


def _stand_in(tensor: Tensor, written: bool) -> torch.Tensor:
    value, spec = modelled(tensor), tensor._handle.spec
    if value is None and not written and spec.nbytes > _MOST_DENSE_BYTES:
        return torch.zeros((), dtype=spec.dtype).expand(spec.shape)  # it may be larger than RAM
    return inference.zeros(spec) if value is None else value


def _imagine(plan: Plan, operands: Sequence[Any], template: Any) -> Any:
    """Describe the result from the values that a simulator has, and zeros for the rest."""
    specs = [each._handle.spec for each in operands if type(each) is Tensor]
    with state.on_controller():
        values = [
            _stand_in(o, at in plan.written) if type(o) is Tensor else o
            for at, o in enumerate(operands)
        ]
        args, kwargs = fill(template, values, lambda value: value, 0)
        wanted = kwargs.pop("device", None)
        leaves, structure, states = Box(plan.question.info.function, args, kwargs).describe()
    device = wanted.type if wanted else specs[0].device if specs else "cpu"
    return [(spec and spec._replace(device=device), x) for spec, x in leaves], structure, states


def ask_workers(
    plan: Plan, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Any]
) -> Any:
    asked, place = plan.question, plan.place
    name = asked.info.name
    given = [*args, *kwargs.values()]
    generators = [arg for arg in given if isinstance(arg, torch.Generator)]
    # The plan holds the generator of the call that made it.
    pairs = zip([*asked.args, *asked.kwargs.values()], given, strict=True)
    merged = [now if isinstance(now, torch.Generator) else then for then, now in pairs]
    template = tuple(merged[: len(args)]), dict(zip(kwargs, merged[len(args) :], strict=True))
    filled = fill(template, operands, lambda value: value, 0)

    call = Call(name, (asked.info.function, *filled), {}, allow_local=True, place=place)
    remote = [at for at, each in enumerate(operands) if type(each) is Tensor]
    mutates = tuple(remote.index(at) for at in plan.written)
    box = call.run(run_boxed, one(Output(0, None))._replace(leaves=(Reference(),), mutates=mutates))
    asking = Call(name, (box,), {}, place=place)
    if place.engine.backend.computes:
        answers = asking.fetch_all(Box.describe).result()
        found = agreed(f"result of {name}", place.mesh, answers, lambda a: repr(a[0]), _sketch)
    else:
        asking.fetch(Box.describe)
        found = _imagine(plan, operands, template)
    described, skeleton, states = found
    with torch_private.local_torch():
        for generator, advanced in zip(generators, states, strict=True):
            generator.set_state(advanced)

    tensors = [(at, each) for at, each in enumerate(operands) if isinstance(each, torch.Tensor)]
    results: list[Any] = []
    outputs = []
    for leaf, (spec, value) in enumerate(described):
        same = None
        if type(spec) is TensorSpec and value is not None and tensors[value][0] in plan.written:
            same = tensors[value][1]
        results.append(value if spec is None else same)
        if spec is not None and (same is None or same._handle.spec != spec):
            outputs.append(Output(leaf, spec))
    if outputs:
        empty, flat = torch_private.tree_flatten([None] * len(described))
        opened = asking.run(open_box, Outcome(tuple(empty), flat, tuple(outputs)))
        for output in outputs:
            if results[output.leaf] is None:
                results[output.leaf] = opened[output.leaf]
            else:
                rebind(results[output.leaf], opened[output.leaf]._handle)
    return torch_private.tree_unflatten(results, torch_private.tree_flatten(skeleton)[1])
