"""Hold every use that the controller makes of torch's private API.

Threading: modes and guards belong to the calling thread. `replace` and `intercept` change the
whole process, and are called once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _device, _python_dispatch, _pytree
from torch.utils.data import dataloader

_C: Any = torch._C
_Key = _C.DispatchKey

OpOverload = torch._ops.OpOverload
FakeTensor = fake_tensor.FakeTensor
TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_unflatten = _pytree.tree_unflatten

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg
physical_device: Callable[[torch.Tensor], torch.device] = _C.TensorBase.device.__get__
parse_to: Callable[..., Any] = _C._nn._parse_to
current_node: Callable[[], Any] = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr

NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
PROFILER_MARKS = (
    torch.ops.profiler._record_function_enter_new.default,
    torch.ops.profiler._record_function_exit._RecordFunction,
)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this avoids costs a microsecond an op


def new_fake_mode() -> Any:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # it has no bound, and ours is in front of it
    return mode


def default_device_for(function: Any) -> torch.device | None:
    """The device that `with torch.device(...)` or `set_default_device` will give this call."""
    if _device.CURRENT_DEVICE is None or function not in _device._device_constructors():
        return None
    # That global is shared by threads, but the mode that applies it is not.
    bottom = _C._get_function_stack_at(0) if _C._len_torch_function_stack() else None
    return bottom.device if isinstance(bottom, _device.DeviceContext) else None


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_memory(storage: Any) -> bool:
    try:
        return bool(storage.data_ptr() or not storage.nbytes())
    except RuntimeError:  # a wrapper's storage refuses to give its address
        return False


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def schema(op: Any) -> Any:
    return op._schema


def custom_kernel(op: Any) -> Any:
    """The Python function of an op from `torch.library.custom_op`, or None."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    return None if definition is None else definition._init_fn


def is_composite(op: Any) -> bool:
    """Whether autograd would have broken this op into others before it reached dispatch."""
    name = op.name()
    if not _C._dispatch_has_kernel(name):
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has(_Key.CompositeImplicitAutograd) and not has(_Key.CPU))


def call_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an op without the search for fake script objects that some overloads make first."""
    return op._op(*args, **kwargs)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    # A function mode would call the op itself again, without the key.
    with _C.DisableTorchFunction():
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def in_custom_forward() -> bool:
    """Whether this is inside the `forward` of a `torch.autograd.Function`."""
    return not _C._is_fwd_grad_enabled()


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def has_hooks(tensor: object) -> bool:
    return bool(getattr(tensor, "_backward_hooks", None))


def hook_edge(node: Any, position: int, hook: Callable[[Any], None]) -> Any:
    """Call `hook` with the gradient that reaches an edge, even if its node is not then run."""
    if hasattr(node, "variable"):
        return node.variable.register_hook(hook)
    with local_torch(), torch.enable_grad():
        # A node takes its hooks from a tensor, and applies them to that tensor's position.
        stand_in = torch.empty(position + 1, requires_grad=True).unbind()[position]
    handle = stand_in.register_hook(hook)
    node._register_hook_dict(stand_in)
    return handle


def _set_present(mode: Any, present: bool, count: Any, pop: Any, push: Any) -> None:
    stack = [pop() for _ in range(count())][::-1]
    if present and not any(each is mode for each in stack):
        stack.insert(0, mode)  # at the bottom, so that the user's own modes see every op
    for each in stack:
        if present or each is not mode:
            push(each)


def _pop_dispatch_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def set_dispatch_mode(mode: Any, present: bool) -> None:
    count, push = _C._len_torch_dispatch_stack, _C._push_on_torch_dispatch_stack
    _set_present(mode, present, count, _pop_dispatch_mode, push)


def set_function_mode(mode: Any, present: bool) -> None:
    count, push = _C._len_torch_function_stack, _C._push_on_torch_function_stack
    _set_present(mode, present, count, _C._pop_torch_function_stack, push)


@contextlib.contextmanager
def restoring_modes() -> Iterator[None]:
    dispatch = _python_dispatch._get_current_dispatch_mode_stack()
    function = torch.overrides._get_current_function_mode_stack()
    try:
        yield
    finally:
        for _ in range(_C._len_torch_dispatch_stack()):
            _pop_dispatch_mode()
        for _ in range(_C._len_torch_function_stack()):
            _C._pop_torch_function_stack()
        for mode in dispatch:
            _C._push_on_torch_dispatch_stack(mode)
        for mode in function:
            _C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Set aside every mode, and autocast."""
    modes = [_pop_dispatch_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        with _C.DisableTorchFunction(), _C._DisableAutocast():
            yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_dispatch_stack(mode)


class local_torch:
    """Run ops on plain tensors here, whatever mesh is active. Cheaper than `without_modes`."""

    def __enter__(self) -> None:
        self._guards = (_C._DisableTorchDispatch(), _C.DisableTorchFunction())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


@contextlib.contextmanager
def resolving_views() -> Iterator[None]:
    """Honour lazy conjugation and negation, which dispatch turns off around its handlers."""
    guard = _C._SetExcludeDispatchKeyGuard
    with guard(_Key.Conjugate, False), guard(_Key.Negative, False), guard(_Key.ZeroTensor, False):
        yield


_libraries: list[Any] = []


def intercept(name: str, kernel: Callable[..., Any]) -> None:
    """Put `kernel(proceed, *args, **kwargs)` in front of autograd for an aten op.

    It sees only calls that involve a tensor subclass or a dispatch mode, so plain torch is as
    fast as before. `proceed` runs the op as usual.
    """
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    usual = torch.library.get_kernel(op, _Key.PythonTLSSnapshot)

    def entry(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(functools.partial(usual.call_boxed, keys), *args, **kwargs)

    if not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[0].impl(name, entry, "PythonTLSSnapshot", with_keyset=True)


def replace(name: str, owners: tuple[Any, ...], function: Callable[..., Any]) -> None:
    """Make `name` on each owner call `function(original, *args, **kwargs)`."""
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, replacement)


def around_backward(function: Callable[..., Any]) -> None:
    replace("_engine_run_backward", (torch.autograd,), function)


def around_seeding(function: Callable[..., Any]) -> None:
    # `manual_seed` and `seed` both call this, however they were imported.
    replace("_seed_custom_device", (torch.random,), function)


def around_data_loading(function: Callable[..., Any]) -> None:
    replace("__iter__", (dataloader.DataLoader,), function)
    replace("__next__", (dataloader._BaseDataLoaderIter,), function)


def allow_foreach(cls: type) -> None:
    """Let optimizers and gradient clipping treat a list of these tensors in one op."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    lists: list[Any] = [for_optimizers, for_clipping]
    for types in lists:
        types.append(cls)


@contextlib.contextmanager
def unreferenced_weights(module: torch.nn.Module) -> Iterator[None]:
    """Let go of the weak references that recurrent layers keep to their parameters."""
    layers = [each for each in module.modules() if isinstance(each, torch.nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()
