"""Refuse an operation whose arguments cannot be used together, before any command is issued.

Threading: on the issuing thread.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from traceback import format_list

import torch

from monarch.tensor_engine._commands import BorrowFirstUse, StreamId
from monarch.tensor_engine._controller import state, torch_private
from monarch.tensor_engine._controller.handles import Handle, Place
from monarch.tensor_engine._sites import frames_of

LOCAL_TENSOR = (
    "LOCAL_TENSOR: it is a plain tensor on the controller. Copy it to the mesh with "
    "monarch.distribute(tensor, mesh), or work on plain tensors under no_mesh.activate()."
)
REQUIRES_GRAD = (
    "REQUIRES_GRAD: autograd does not follow this operation. Use torch.no_grad(), pass "
    "tensor.detach(), or give it a backward with torch.autograd.Function."
)


def _stack(site: int) -> str:
    return "".join(format_list(frames_of(site))).rstrip()


def refusal(name: str, place: Place | None, problems: Sequence[tuple[int, str]]) -> TypeError:
    lines = [f"Incorrect arguments to monarch operation {name}"]
    if place is not None:
        lines.append(f"  mesh: {place.mesh!r}, stream: {place.stream.name!r}")
    lines += [f"  tensor argument {at}: {problem}" for at, problem in problems]
    return TypeError("\n".join(lines))


def unusable(handle: Handle, written: bool) -> str | None:
    """Say why a drop or a borrow forbids this use."""
    storage = handle.storage
    if storage is None or not storage.watched:
        return None
    if storage.dropped is not None:
        return f"DROPPED: this tensor, or a view of it, is dropped at\n{_stack(storage.dropped)}"
    for loan in storage.loans:
        if loan.command.mutable:
            return (
                f"BORROWED: stream {loan.command.borrower.name!r} has a mutable borrow of it. "
                f"Drop the borrow first; it was made at\n{_stack(loan.site)}"
            )
    shared = [loan for loan in (*storage.loans, storage.via) if loan and not loan.command.mutable]
    if written and shared:
        return (
            "MUTATING_BORROW: it would be mutated during a shared borrow. Drop the borrow first, "
            f"or pass mutable=True; it was made at\n{_stack(shared[0].site)}"
        )
    return None


def misplaced(handle: Handle, place: Place) -> str | None:
    own = handle.kind.place
    if own.mesh is not place.mesh:
        return f"WRONG_MESH: it is on {own.mesh!r}. Move it with to_mesh()."
    if own.stream is not place.stream:
        return (
            f"WRONG_STREAM: it is on stream {own.stream.name!r}. Activate that stream, or "
            "borrow the tensor with stream.borrow()."
        )
    return None


def stream_for(handle: Handle) -> StreamId:
    """The active stream, except in backward, where an op follows its arguments."""
    stream = state.local.context.stream
    own = handle.kind.place.stream
    return own if own is stream or torch_private.current_node() is not None else stream


def use(handle: Handle, written: bool) -> None:
    """Note a use that has passed its checks."""
    storage = handle.storage
    if storage is not None and storage.watched:
        if storage.via is not None and not storage.via.used:
            storage.via.used = True
            storage.via.send(BorrowFirstUse(storage.via.command))
        if written:
            storage.forget_value()


def admit(
    name: str,
    place: Place | None,
    handles: Sequence[Handle | None],
    written: Collection[int] = (),
    problems: Sequence[tuple[int, str]] = (),
) -> None:
    """Raise unless the handles can be used at `place` (or each at its own, for None)."""
    found = list(problems)
    for at, handle in enumerate(handles):
        if handle is not None:
            reasons = (place and misplaced(handle, place), unusable(handle, at in written))
            found += [(at, reason) for reason in reasons if reason]
    if found:
        raise refusal(name, place, sorted(found))
    for at, handle in enumerate(handles):
        if handle is not None:
            use(handle, at in written)


def needing_grad(tensors: Sequence[torch.Tensor]) -> list[tuple[int, str]]:
    if not torch.is_grad_enabled():
        return []
    return [(at, REQUIRES_GRAD) for at, tensor in enumerate(tensors) if tensor.requires_grad]
