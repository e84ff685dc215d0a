"""Let a refusal through Python's operators.

torch turns every TypeError in an operator into NotImplemented. Python would then hide the reason
for `a + b`, answer False for `a == b`, and quietly run `a += b` out of place.

Threading: `explain_refusals` changes a class, once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Operator = Callable[[Any, Any], Any]

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERANDS = (torch.Tensor, int, float, complex)


def _forward(inherited: Operator, named: Operator) -> Operator:
    def operator(self: Any, other: Any) -> Any:
        result = inherited(self, other)
        if result is NotImplemented and isinstance(other, _OPERANDS):
            return named(self, other)  # which raises
        return result

    return operator


def _reflected(inherited: Operator, named: Operator) -> Operator:
    def operator(self: Any, other: Any) -> Any:
        # Python asks a subclass first, and torch's reflected forms may round differently.
        result = NotImplemented if isinstance(other, torch.Tensor) else inherited(self, other)
        if result is NotImplemented and isinstance(other, _OPERANDS):
            return named(other, self)
        return result

    return operator


def explain_refusals(cls: type[torch.Tensor]) -> None:
    def wrap(name: str, form: Callable[[Operator, Operator], Operator], named: Operator) -> None:
        setattr(cls, f"__{name}__", form(getattr(torch.Tensor, f"__{name}__"), named))

    for name in _COMPARISONS:
        wrap(name, _forward, getattr(torch, name))
    for name, function in _ARITHMETIC.items():
        wrap(name, _forward, getattr(torch, function))
        wrap(f"r{name}", _reflected, getattr(torch, function))
        if name != "matmul":
            wrap(f"i{name}", _forward, getattr(torch.Tensor, f"{function}_"))
