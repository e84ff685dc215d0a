"""Work out the metadata of an op's results from the metadata of its arguments.

A view runs on meta tensors, and a simple op on small CPU tensors runs on dummies. Both are exact,
and many times cheaper than a fake kernel, which is the general way.

Threading: one lock guards the fake mode, which keeps state while it runs an op.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from monarch.tensor_engine._commands import Slot, TensorSpec, Value, fill
from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._controller.ops import METADATA_QUERIES, SIZED_FACTORIES, OpInfo
from monarch.tensor_engine._kernels import spec_of

_REHEARSAL_ELEMENTS = 1 << 10
_DIAGNOSIS_ELEMENTS = 1 << 20
# A meta storage costs nothing, and `as_strided` may reach beyond the view that it is given.
_ROOMY = 1 << 56

_lock = threading.RLock()
_fake_log = logging.getLogger("torch._subclasses.fake_tensor")


class Result(NamedTuple):
    """A leaf of an op's result."""

    spec: TensorSpec | None  # None: the plain `value`
    value: Any = None
    same: int | None = None  # it is this operand
    alias: int | None = None  # it shares this operand's storage


class Inference(NamedTuple):
    results: list[Result]
    structure: torch_private.TreeSpec


@functools.cache
def fake_mode() -> Any:
    return torch_private.new_fake_mode()


def _with_bits(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if spec.conj or spec.neg:
        torch_private.set_conj(tensor, spec.conj)
        torch_private.set_neg(tensor, spec.neg)
    return tensor


def meta_storage(nbytes: int = _ROOMY) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device="meta")


def meta_tensor(spec: TensorSpec, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device="meta")
    storage = meta_storage() if storage is None else storage
    return _with_bits(tensor.set_(storage, spec.offset, spec.shape, spec.stride), spec)


def fake_tensor(spec: TensorSpec, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    device = torch.device("cuda", 0) if spec.device == "cuda" else torch.device(spec.device)
    meta = meta_tensor(spec, meta_storage(spec.nbytes) if storage is None else storage)
    return torch_private.FakeTensor(fake_mode(), meta, device)


def zeros(spec: TensorSpec) -> torch.Tensor:
    flat = torch.zeros(spec.nbytes // spec.dtype.itemsize, dtype=spec.dtype)
    return _with_bits(flat.as_strided(spec.shape, spec.stride, spec.offset), spec)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    with _lock, fake_mode():
        # It logs the traceback of every shape error, which we raise anyway.
        disabled, _fake_log.disabled = _fake_log.disabled, True
        try:
            yield
        finally:
            _fake_log.disabled = disabled


class Question(NamedTuple):
    """An op with placeholders in its arguments, and the spec of each operand that is a tensor."""

    info: OpInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Any]

    def specs(self) -> list[TensorSpec]:
        return [each for each in self.operands if type(each) is TensorSpec]

    def is_on_cpu_within(self, elements: int) -> bool:
        specs, device = self.specs(), self.kwargs.get("device")
        size = sum(max(spec.numel, spec.nbytes // spec.dtype.itemsize) for spec in specs)
        on_cpu = all(spec.device == "cpu" for spec in specs) and str(device or "cpu") == "cpu"
        return on_cpu and size <= elements

    def run(
        self,
        make: Callable[[TensorSpec], torch.Tensor],
        scope: Callable[[], Any] = contextlib.nullcontext,
        device: str | None = None,
    ) -> Inference:
        values = [make(each) if type(each) is TensorSpec else each for each in self.operands]
        tensors = {at: v for at, v in enumerate(values) if isinstance(v, torch.Tensor)}
        places = {id(tensor): at for at, tensor in tensors.items()}
        args, kwargs = fill((self.args, self.kwargs), values, lambda value: value, 0)
        with scope():
            leaves, structure = torch_private.tree_flatten(self.info.op(*args, **kwargs))
        results = []
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor):
                results.append(Result(None, leaf))
                continue
            spec, same = spec_of(leaf, device), places.get(id(leaf))
            if self.info.is_view:
                results.append(Result(spec, alias=min(tensors)))
            else:
                results.append(Result(spec, same=same))
        return Inference(results, structure)


def _sized_factory(question: Question) -> Inference | None:
    """Make the tensor with no elements, which settles its dtype and draws no random number."""
    size, kwargs = question.args[0], dict(question.kwargs)
    plain = kwargs.get("memory_format") in (None, torch.contiguous_format)
    if not plain or question.specs() or type(size) is not list or min(size, default=0) < 0:
        return None
    device = (kwargs.pop("device", None) or torch.device("cpu")).type
    kwargs.pop("pin_memory", None)
    found = question._replace(args=([0], *question.args[1:]), kwargs=kwargs).run(zeros)
    (result,) = found.results
    assert result.spec is not None
    spec = spec_of(torch.empty(size, dtype=result.spec.dtype, device="meta"), device)
    return found._replace(results=[Result(spec)])


def _shortcut(question: Question) -> Inference | None:
    info = question.info
    if not info.builtin or info.outs:
        return None
    if info.is_view or info.reshapes:
        return question.run(meta_tensor, device=question.specs()[0].device)
    if info.base in SIZED_FACTORIES:
        return _sized_factory(question)
    if info.rehearsed and question.is_on_cpu_within(_REHEARSAL_ELEMENTS):
        with contextlib.suppress(RuntimeError):  # perhaps a division by the dummy's zeros
            return question.run(zeros)
    return None


def wants_cuda(error: Exception) -> bool:
    """Indexing or `copy_` on a fake CUDA tensor needs a CUDA build of torch."""
    return "not linked with support for cuda" in str(error)


def _on_meta(question: Question) -> Inference | None:
    device = question.kwargs.get("device")
    if device is not None:
        question = question._replace(kwargs={**question.kwargs, "device": torch.device("meta")})
    try:
        return question.run(meta_tensor, device="cuda" if device is None else device.type)
    except NotImplementedError:  # as for a boolean index
        return None


def infer(question: Question) -> Inference | None:
    """Return None if only a worker, with the data, can tell."""
    with state.on_controller(), torch.no_grad():
        if question.info.waits:
            return None
        if found := _shortcut(question):
            return found
        try:
            found = question.run(fake_tensor, faking)
        except torch_private.NEEDS_DATA:
            return None
        except Exception as error:
            if wants_cuda(error):
                return _on_meta(question)
            if question.info.builtin and question.is_on_cpu_within(_DIAGNOSIS_ELEMENTS):
                # The real kernel has the familiar message, or shows the fake one to be at fault.
                try:
                    with torch.random.fork_rng(devices=[]):
                        question.run(zeros)
                except Exception as real:
                    raise real from None
                return None
            if isinstance(error, NotImplementedError) or "no fake impl" in str(error):
                return None
            raise
        # A fake kernel can only guess at a result that is not a tensor.
        guessed = any(result.value is not None for result in found.results)
        return None if guessed and question.info.base not in METADATA_QUERIES else found


def placeholders(template: Any) -> list[int]:
    """The operands in one argument of a question."""
    items = template if type(template) is list else [template]
    return [item.at for item in items if type(item) in (Slot, Value)]
