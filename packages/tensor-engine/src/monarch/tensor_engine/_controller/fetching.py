"""Bring values from a mesh to the controller.

Threading: on the calling thread, which waits unless it is given a future.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from monarch.tensor_engine import _kernels
from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._controller.calls import Call, is_operand
from monarch.tensor_engine._controller.future import Future, ready
from monarch.tensor_engine._controller.tensor import Tensor

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh

T = TypeVar("T")
_GROUPS_SHOWN = 4
_LAZY_ELEMENTS = 1 << 20


class RanksDisagree(RuntimeError):
    """A program read one value from a tensor whose processes hold different ones."""


def modelled(tensor: Tensor) -> torch.Tensor | None:
    """The value, if any, that a backend which computes nothing holds for a flushed tensor."""
    value_of = getattr(tensor._handle.kind.place.engine.backend, "value_of", None)
    with state.on_controller(), torch_private.local_torch():
        value = value_of(tensor._handle.ref) if value_of else None
    return value if value is not None and value.shape == tensor._handle.spec.shape else None


def _zeros(leaf: Any) -> Any:
    if type(leaf) is not Tensor:
        return None
    spec = leaf._handle.spec
    with torch_private.local_torch():
        if spec.numel < _LAZY_ELEMENTS:
            return torch.zeros(spec.shape, dtype=spec.dtype)
        # These pages take no memory until they are written, so a huge model can be fetched.
        pages = np.zeros(spec.numel * spec.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(pages).view(spec.dtype).view(spec.shape)


def _made_up(tensor: Tensor) -> Any:
    value = modelled(tensor)
    return _zeros(tensor) if value is None else value


def fetch_shard(obj: Any, shard: Mapping[str, int] | None = None, **coords: int) -> Future[Any]:
    """Return a future of a pytree as one process sees it, with its tensors on the CPU.

    Name the process by every dimension of the mesh, or by none for the first.
    """
    if shard is not None and coords:
        raise TypeError("Give the process as a dict or as keywords, but not both.")
    leaves, structure = torch_private.tree_flatten(obj)
    remote = [at for at, leaf in enumerate(leaves) if is_operand(leaf)]
    if not remote and state.active_mesh() is None:
        return ready(obj, lambda value: value)
    call = Call("fetch_shard", [leaves[at] for at in remote], {})
    stand_ins = None if call.engine.backend.computes else [_zeros(leaves[at]) for at in remote]
    for at in remote:
        leaves[at] = None  # the future must not keep the shards alive

    def assemble(values: Sequence[Any]) -> Any:
        for at, value in zip(remote, values if stand_ins is None else stand_ins, strict=True):
            leaves[at] = value
        return torch_private.tree_unflatten(leaves, structure)

    return call.fetch(_kernels.identity, shard or coords or None, convert=assemble)


def inspect(obj: Any, shard: Mapping[str, int] | None = None, **coords: int) -> Any:
    """Wait for `fetch_shard`."""
    return fetch_shard(obj, shard, **coords).result()


def show(obj: Any, shard: Mapping[str, int] | None = None, **coords: int) -> Any:
    """Fetch a tensor and display it with `torchshow`."""
    try:
        import torchshow  # type: ignore[import-not-found]
    except ImportError:
        raise ImportError("monarch.show needs torchshow: pip install torchshow") from None
    value = inspect(obj, shard, **coords)
    with state.no_mesh.activate():
        return torchshow.show(value)


def agreed(
    what: str,
    mesh: DeviceMesh,
    answers: Sequence[T],
    key: Callable[[T], Hashable] = repr,
    shown: Callable[[T], str] = repr,
) -> T:
    """Return the answer that every process gave, or raise an error that names them."""
    groups: dict[Hashable, list[int]] = {}
    for index, answer in enumerate(answers):
        groups.setdefault(key(answer), []).append(index)
    if len(groups) == 1:
        return answers[0]
    lines = []
    for indices in list(groups.values())[:_GROUPS_SHOWN]:
        rank = mesh._shape.rank_at(indices[0])
        where = ", ".join(f"{dim}={at}" for dim, at in mesh._shape.coordinates(rank).items())
        more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
        lines.append(f"  rank {rank} ({where}){more}: {shown(answers[indices[0]])}\n")
    raise RanksDisagree(
        f"The controller needs one {what}, but the ranks disagree:\n{''.join(lines)}"
        "Combine them with tensor.reduce(...), or look at one with monarch.inspect(tensor, ...). "
        "If a library asks, give the ranks inputs that are alike in this: for an attention mask, "
        "pad every row by at least one token."
    )


def _call(name: str, tensor: Tensor) -> Call:
    # A read changes nothing, so it may come from any stream.
    return Call(name, (tensor,), {}, place=tensor._handle.kind.place)


def _known(tensor: Tensor) -> torch.Tensor | None:
    batch = state.local.context.batch
    if tensor._handle.value is None or (batch is not None and batch.records):
        return None
    tensor._handle.shared().age = 0
    return tensor._handle.value


def read_scalar(tensor: Tensor) -> Any:
    value = _known(tensor)
    if value is None:
        call = _call("item", tensor)
        if call.engine.backend.computes:
            return agreed("value", call.mesh, call.fetch_all(_kernels.item).result())
        call.fetch(_kernels.item)
        value = _made_up(tensor)
    with torch_private.local_torch():
        return value.item()


def read(tensor: Tensor) -> torch.Tensor:
    """Return the value of a tensor that is the same on every process, as a plain tensor."""
    if (known := _known(tensor)) is not None:
        with torch_private.local_torch():
            return known.clone()
    call = _call("read", tensor)
    first = call.fetch(_kernels.identity)
    if not call.engine.backend.computes:
        zeros: torch.Tensor = _made_up(tensor)
        return zeros
    if len(call.mesh) > 1:
        others = call.fetch_all(_kernels.digest)
        first.exception()  # Counts as reading it: `others` raises the same.
        digests = others.result()
        agreed("value", call.mesh, digests, shown=lambda digest: f"contents {digest.hex()[:8]}")
    value: torch.Tensor = first.result()[0]
    return value
