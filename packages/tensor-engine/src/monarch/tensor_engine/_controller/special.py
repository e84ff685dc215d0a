"""Handle the ops, and the few functions of torch, that a plain command cannot serve.

Threading: handlers run inside dispatch. `install` changes torch for the whole process, once; each
change leaves plain tensors as they were when no mesh is active.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch.tensor_engine import _kernels
from monarch.tensor_engine._commands import Output, TensorSpec
from monarch.tensor_engine._controller import fetching, issue, ops, state, torch_private
from monarch.tensor_engine._controller.calls import NOTHING, Call, one
from monarch.tensor_engine._controller.distributing import upload
from monarch.tensor_engine._controller.ops import OpInfo
from monarch.tensor_engine._controller.tensor import Tensor, rebind, wrap_view

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]


def _detach(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    # Autograd detaches all the time. Workers know nothing of it, so they need no command.
    return wrap_view(args[0]._handle, args[0]) if type(args[0]) is Tensor else NotImplemented


def _mark(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    """Optimizers open a profiler range at every step. It is the controller's, and needs no plan."""
    return torch_private.call_kernel(info.op, *args, **kwargs)


def _lift(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor(data)` builds a plain tensor, and then passes it through this op."""
    place = state.factory_place()
    if type(args[0]) is not torch.Tensor or place is None or args[0].is_meta:
        return NotImplemented
    return upload(args[0], place)


def _scalar(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    return fetching.read_scalar(args[0]) if type(args[0]) is Tensor else NotImplemented


def _set_tensor(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    target, source = args
    if type(target) is not Tensor or type(source) is not Tensor:
        return NotImplemented
    if target.dtype is not source.dtype:
        raise RuntimeError(f"set_ cannot give a {target.dtype} tensor {source.dtype} data.")
    rebind(target, source._handle)
    return target


def _set_empty(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not Tensor:
        return NotImplemented
    rebind(args[0], issue.issue(ops.describe(aten.new_empty.default), (args[0], [0]), {})._handle)
    return args[0]


def _set_storage(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    """`torch.load` under an active mesh gives an empty tensor the storage that it has read."""
    target = args[0]
    if type(target) is not Tensor:
        return NotImplemented
    with torch_private.local_torch():
        if not torch_private.has_memory(args[1]):
            raise NotImplementedError(
                "A distributed tensor's storage is not on the controller, so set_ cannot take it. "
                "Use tensor.set_(other_tensor), or as_strided."
            )
        plain = info.op(torch.empty(0, dtype=target.dtype), *args[1:], **kwargs)
    rebind(target, upload(plain, target._handle.kind.place)._handle)
    return target


def _composite(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    """In inference mode an op such as `reshape` arrives whole, and its aliasing is unknown."""
    with state.modes_for(state.active_mesh()):
        return torch_private.decompose(info.op, *args, **kwargs)


def _pack(info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
    """Recurrent layers read `batch_sizes` from memory, so it is a plain tensor."""
    padded, lengths, batch_first = args
    if type(padded) is not Tensor:
        return NotImplemented
    lengths = _plain(lengths)
    steps, batch = padded.shape[:2][:: -1 if batch_first else 1]
    with torch_private.local_torch():
        positions = torch.arange(padded.shape[0] * padded.shape[1]).view(padded.shape[:2])
        rows, batch_sizes = info.op(positions, lengths, batch_first)
    flat = padded.reshape(steps * batch, *padded.shape[2:])
    return flat.index_select(0, upload(rows, padded._handle.kind.place)), batch_sizes


ops.handlers.update(
    {
        aten.detach.default: _detach,
        aten.lift_fresh.default: _lift,
        aten._local_scalar_dense.default: _scalar,
        aten.set_.source_Tensor: _set_tensor,
        aten.set_.default: _set_empty,
        aten.set_.source_Storage: _set_storage,
        aten.set_.source_Storage_storage_offset: _set_storage,
        aten._pack_padded_sequence.default: _pack,
        "composite": _composite,
    }
)
ops.handlers.update(dict.fromkeys(torch_private.PROFILER_MARKS, _mark))


def _plain(value: Any) -> Any:
    return fetching.read(value) if type(value) is Tensor else value


def _unpack(
    proceed: Callable[..., Any], data: Any, batch_sizes: Any, batch_first: bool, *rest: Any
) -> Any:
    """This op writes the lengths to memory, so find the layout here and gather by it."""
    if type(data) is not Tensor:
        with state.on_controller():
            return aten._pad_packed_sequence(data, _plain(batch_sizes), batch_first, *rest)
    padding, total_length = rest
    batch_sizes, count = _plain(batch_sizes), len(data)
    with state.on_controller():
        rows, lengths = aten._pad_packed_sequence(
            torch.arange(count), batch_sizes, batch_first, count, total_length
        )
    table = torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])
    place = data._handle.kind.place
    return table[upload(rows, place)], upload(lengths, place)


def _split_at(proceed: Callable[..., Any], tensor: Any, indices: Any, *rest: Any) -> Any:
    if type(indices) is not Tensor:
        return proceed(tensor, indices, *rest)
    return torch.tensor_split(tensor, indices.tolist(), *rest)


def _can_take_data(proceed: Callable[..., Any], target: Any, source: Any) -> bool:
    # A plain tensor that took a wrapper's data would point at no memory.
    if type(target) is Tensor or type(source) is Tensor:
        return type(target) is type(source)
    return bool(proceed(target, source))


def _backward(run: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Backward makes tensors from nothing, so it needs the modes even if no mesh is active."""
    active = state.active_mesh()
    mesh = next((active or root.mesh for root in roots if type(root) is Tensor), None)
    if mesh is None and not all(isinstance(root, torch.Tensor) for root in roots):
        mesh = active  # an edge does not say where its graph is
    if mesh is None and active is None:
        return run(roots, *args, **kwargs)
    with state.modes_for(mesh):
        return run(roots, *args, **kwargs)


def _seed(original: Callable[..., Any], seed: int) -> None:
    original(seed)
    if state.active_mesh() is not None:
        Call("torch.manual_seed", (seed,), {}).run("torch.manual_seed", NOTHING)


def _cpu_state_bytes() -> int:
    with torch_private.local_torch():
        return len(torch.default_generator.get_state())


def _get_rng_state(original: Callable[..., Any]) -> Any:
    """Activation checkpointing saves and restores this to repeat a dropout."""
    place = state.factory_place()
    if place is None:
        return original()
    cuda = place.engine.uses_cuda()
    length = _cpu_state_bytes() + cuda * _kernels.CUDA_STATE_BYTES
    output = Output(0, TensorSpec((length,), (1,), 0, torch.uint8, "cpu"))
    return Call("torch.get_rng_state", (cuda,), {}).run(_kernels.rng_state, one(output))


def _set_rng_state(original: Callable[..., Any], new_state: torch.Tensor) -> None:
    if type(new_state) is not Tensor:
        original(new_state)
        if state.active_mesh() is None:
            return
    place = new_state._handle.kind.place if type(new_state) is Tensor else None
    args = (new_state, _cpu_state_bytes())
    call = Call("torch.set_rng_state", args, {}, allow_local=True, place=place)
    call.run(_kernels.set_rng_state, NOTHING)


def _fast_path(original: Callable[[], bool]) -> bool:
    # In eval mode that path turns a padded batch into a nested tensor.
    return original() and state.active_mesh() is None


def _load_data(original: Callable[..., Any], loader: Any) -> Any:
    """A DataLoader shuffles, collates and forks on the controller, and gives plain batches."""
    if state.active_mesh() is None:
        return original(loader)
    with state.no_mesh.activate():
        return original(loader)


@functools.cache
def install() -> None:
    torch_private.allow_foreach(Tensor)
    torch_private.intercept("_has_compatible_shallow_copy_type", _can_take_data)
    torch_private.intercept("_pad_packed_sequence", _unpack)
    torch_private.intercept("tensor_split.tensor_indices_or_sections", _split_at)
    torch_private.around_backward(_backward)
    torch_private.replace("get_fastpath_enabled", (torch.backends.mha,), _fast_path)
    torch_private.around_seeding(_seed)
    torch_private.around_data_loading(_load_data)
    torch_private.replace("get_rng_state", (torch, torch.random), _get_rng_state)
    torch_private.replace("set_rng_state", (torch, torch.random), _set_rng_state)
