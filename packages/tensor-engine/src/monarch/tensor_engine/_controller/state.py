"""Track the active mesh and stream, and the torch modes that follow from them.

Threading: each thread has its own context, as it has its own torch modes.
"""

from __future__ import annotations

import contextlib
import threading
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

from monarch.tensor_engine._commands import MAIN, StreamId
from monarch.tensor_engine._controller import torch_private

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.engine import Batch
    from monarch.tensor_engine._controller.handles import Place
    from monarch.tensor_engine._controller.mesh import DeviceMesh

_MOVES_KEPT = 1 << 16
NODE_PLACE = "monarch.place"


class Context:
    __slots__ = ("batch", "mesh", "moves", "place", "stream")

    def __init__(self) -> None:
        self.mesh: DeviceMesh | None = None
        self.stream: StreamId = MAIN
        self.batch: Batch | None = None  # set inside `coalescing` and `compile`
        self.place: Place | None = None  # of the latest op
        # From which autograd sequence number on the ops ran where. Backward looks its nodes up
        # here, which costs nothing while a program stays on one mesh and stream.
        self.moves: list[tuple[int, Place]] = []

    def move(self, place: Place, requires_grad: bool) -> None:
        number = torch_private.next_sequence_number()
        if (requires_grad and torch.is_grad_enabled()) or torch_private.in_custom_forward():
            number -= 1  # the op's own node was made before it came to dispatch
        self.place = place
        while self.moves and self.moves[-1][0] >= number:
            self.moves.pop()
        self.moves.append((number, place))
        if len(self.moves) > 2 * _MOVES_KEPT:
            del self.moves[:_MOVES_KEPT]

    def place_of(self, node: Any) -> Place | None:
        """Where the forward of an autograd node ran."""
        if NODE_PLACE in node.metadata:
            noted: Place | None = node.metadata[NODE_PLACE]
            return noted
        at = bisect_right(self.moves, torch_private.sequence_number(node), key=itemgetter(0))
        return self.moves[at - 1][1] if at else None


class _Local(threading.local):
    def __init__(self) -> None:
        self.context = Context()
        self.activations: list[MeshActivation] = []


local = _Local()

#: Filled in by the modules that define the modes, which import this one.
modes: dict[str, Any] = {}


def active_mesh() -> DeviceMesh | None:
    return local.context.mesh


def get_active_mesh() -> DeviceMesh:
    """Return the mesh that factories such as `torch.zeros` now use."""
    mesh = local.context.mesh
    if mesh is None:
        raise ValueError("no device mesh is active. Call mesh.activate() first.")
    return mesh


def factory_place() -> Place | None:
    """Where an op with no distributed argument runs. In backward, that is where forward did."""
    context = local.context
    if context.mesh is None:
        return None
    node = torch_private.current_node()
    place = None if node is None else context.place_of(node)
    if place is None or place.engine.closed:
        return context.mesh._place(context.stream)
    return place


def _select(mesh: DeviceMesh | None) -> None:
    local.context.mesh = mesh
    if modes:
        cuda = mesh is not None and mesh._engine.uses_cuda()
        torch_private.set_dispatch_mode(modes["dispatch"], mesh is not None)
        if "cuda" in modes:
            torch_private.set_function_mode(modes["cuda"], cuda)


@contextlib.contextmanager
def modes_for(mesh: DeviceMesh | None) -> Iterator[None]:
    """Select a mesh from inside a mode's handler, which must leave the stacks as it found them."""
    context = local.context
    before = context.mesh
    with torch_private.restoring_modes():
        try:
            _select(mesh)
            yield
        finally:
            context.mesh = before


class MeshActivation:
    """Makes a mesh active from when it is made until it is left."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh = mesh
        _select(mesh)
        local.activations.append(self)

    def __enter__(self) -> Any:
        if self not in local.activations:  # entered for a second time
            _select(self.mesh)
            local.activations.append(self)
        return self.mesh

    def __exit__(self, *error: object) -> None:
        stack = local.activations
        if self in stack:
            # Bare `activate()` calls made inside the block end with it.
            del stack[stack.index(self) :]
            _select(stack[-1].mesh if stack else None)


def deactivate(matches: Any, *, every: bool = False) -> None:
    """End this thread's latest activation, or every one, whose mesh `matches`."""
    stack = local.activations
    for activation in reversed(list(stack)):
        if activation.mesh is not None and matches(activation.mesh):
            stack.remove(activation)
            if not every:
                break
    _select(stack[-1].mesh if stack else None)


class _NoMesh:
    """`with no_mesh.activate():` makes torch's factories local again."""

    def activate(self) -> MeshActivation:
        return MeshActivation(None)


no_mesh = _NoMesh()


@contextlib.contextmanager
def on_controller() -> Iterator[None]:
    """Run torch with no mode and no mesh. Unlike `no_mesh`, this is safe inside dispatch."""
    context = local.context
    mesh, context.mesh = context.mesh, None
    try:
        with torch_private.without_modes():
            yield
    finally:
        context.mesh = mesh
