"""Let actor messages carry distributed tensors, and let endpoints return them.

Threading: on the thread that sends the message.
"""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from torch.utils._pytree import tree_leaves

from monarch.actor import extension, send
from monarch.tensor_engine._commands import OwnRank
from monarch.tensor_engine._controller.calls import NOTHING, Call, Outcome
from monarch.tensor_engine._controller.mesh import DeviceMesh, RemoteProcessGroup, as_device_mesh
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._remote.functions import aligned
from monarch.tensor_engine._remote.opaque import OpaqueRef
from monarch.tensor_engine._remote.remote import declared_outcome
from monarch.tensor_engine._worker import handover
from monarch.transport import add_reducer

_local = threading.local()


class _Lending:
    """The distributed arguments of one message to `receivers`."""

    def __init__(self, receivers: Any, rref: bool = False) -> None:
        self.procs = extension.procs_of(receivers)
        kind = "rref" if rref else "spawn" if extension.is_spawning(receivers) else "call"
        self.terms = handover.Terms(os.urandom(12), extension.name_of(receivers), kind)
        self.operands: list[Any] = []
        self._positions: dict[int, int] = {}

    def add(self, operand: Any) -> int:
        if id(operand) not in self._positions:
            home: DeviceMesh = operand.mesh
            same_procs = getattr(home._engine.backend, "procs", None) is extension.root_of(
                self.procs
            )
            if not (same_procs and home._contains(as_device_mesh(self.procs))):
                raise ValueError(
                    f"A distributed argument must be located on the same processes as the actors "
                    f"that receive it, but it is on {home!r} and they are on {self.procs!r}. Move "
                    "it there with to_mesh, or fetch its value."
                )
            self._positions[id(operand)] = len(self.operands)
            self.operands.append(operand)
        return self._positions[id(operand)]

    def call(self) -> Call:
        mesh = as_device_mesh(self.procs)
        if mesh._engine.recording:
            raise NotImplementedError(
                "Actor messages cannot carry distributed tensors inside coalescing() or a "
                "compiled function, whose commands run later."
            )
        tensors = any(type(each) is Tensor for each in self.operands)
        name = f"a message to {self.terms.actor}"
        return Call(name, (OwnRank(), *self.operands), {}, None if tensors else mesh)

    def lend(self, outcome: Outcome = NOTHING) -> Any:
        mesh = as_device_mesh(self.procs)
        call = self.call()
        if not outcome.outputs:
            call.mesh = mesh  # the actors may be on only part of the tensors' mesh
        try:
            return call.run(
                aligned(functools.partial(handover.offer, self.terms), outcome), outcome
            )
        finally:
            closing = Call(call.name, (self.terms.token, OwnRank()), {}, place=call._place)
            closing.mesh = mesh
            closing.run(handover.abandon, NOTHING)
            mesh.flush()


def _reduce(operand: Any) -> Any:
    outgoing = extension.outgoing_call()
    if outgoing is None or (type(operand) is not Tensor and operand.ref is None):
        return operand.__reduce_ex__(5)
    lending: _Lending | None = outgoing.notes.get(_Lending)
    if lending is None:
        lending = getattr(_local, "rref", None)
        if lending is None:
            lending = _Lending(outgoing.mesh)
            outgoing.after_pickling(lending.lend)
        else:
            outgoing.after_pickling(lending.call)  # refuse before the message is sent
        outgoing.notes[_Lending] = lending
        outgoing.hold_until(handover.arrive, lending.terms)
    return handover.shard, (lending.add(operand),)


def install() -> None:
    """Make distributed tensors and worker objects travel in actor messages as references."""
    for kind in (Tensor, OpaqueRef, RemoteProcessGroup):
        add_reducer(kind, _reduce)


def rref(endpoint: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an actor endpoint on every rank, and leave its result there as distributed tensors."""
    if endpoint.propagate in (None, "cached"):
        raise NotImplementedError(
            "Cached propagation is not implemented for actor endpoints. Give "
            f"{endpoint.name} a propagator: @endpoint(propagate=...) or as_endpoint(propagate=...)."
        )
    lending = _Lending(endpoint.mesh, rref=True)
    # A tensor is one operand, however often it is passed.
    positions = [lending.add(x) for x in tree_leaves((args, kwargs)) if type(x) is Tensor]
    call, mesh = lending.call(), as_device_mesh(lending.procs)
    if extension.shape_of(call.mesh).ranks() != extension.shape_of(mesh).ranks():
        raise ValueError(
            f"The arguments of {endpoint.name}.rref must be located on the same processes as the "
            f"actors, {mesh!r}, but they are on {call.mesh!r}."
        )

    def propagate(rank: OwnRank, *fakes: Any) -> Any:
        return endpoint.propagate(*(fakes[at] for at in positions))

    given = endpoint.propagate
    outcome = declared_outcome(call, propagate if callable(given) else given)
    _local.rref = lending
    try:
        send(endpoint, args, kwargs, port=handover.AnswerTo(lending.terms))
    finally:
        _local.rref = None
    return lending.lend(outcome)
