"""Keep the controller's records of what the workers hold.

A handle names one tensor on the workers, whose metadata never changes. Any number of wrappers may
share it, and its ref is freed when the last one goes.

Threading: a handle's finaliser may run on any thread, so it takes no lock.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from monarch.tensor_engine._commands import Borrow, BorrowDrop, Command, StreamId, TensorSpec

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.engine import Batch
    from monarch.tensor_engine._controller.mesh import DeviceMesh

#: What a CUDA tensor physically is on the controller, which may have no GPU. The index tells it
#: from the user's own meta tensors, and survives in the factory calls that backward makes.
CUDA_STAND_IN = torch.device("meta", 77)
_DEVICES = {"cpu": torch.device("cpu"), "cuda": CUDA_STAND_IN, "meta": torch.device("meta")}


class Place:
    """A mesh and a stream. There is one object for each pair, so `is` compares them."""

    __slots__ = ("_kinds", "engine", "mesh", "queue", "stream")

    def __init__(self, mesh: DeviceMesh, stream: StreamId) -> None:
        self.mesh = mesh
        self.stream = stream
        self.engine = mesh._engine
        self.queue = self.engine.queue
        self._kinds: weakref.WeakValueDictionary[TensorSpec, Kind] = weakref.WeakValueDictionary()

    def kind(self, spec: TensorSpec) -> Kind:
        return self._kinds.get(spec) or self._kinds.setdefault(spec, Kind(self, spec))


class Kind:
    """A place and metadata, interned so that a cache key can hash it by identity."""

    __slots__ = ("__weakref__", "lazy_bits", "nbytes", "place", "queue", "spec", "wrapper_args")

    def __init__(self, place: Place, spec: TensorSpec) -> None:
        self.place = place
        self.queue = place.queue
        self.spec = spec
        self.nbytes = spec.nbytes
        self.lazy_bits = spec.conj or spec.neg
        self.wrapper_args = (
            spec.shape,
            spec.stride,
            spec.offset,
            None,
            spec.dtype,
            torch.strided,
            _DEVICES[spec.device],
        )


class Storage:
    """What the views of one allocation share. Most tensors never need one."""

    __slots__ = ("age", "dropped", "loans", "nbytes", "refs", "value", "via", "watched")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.refs: set[int] = set()
        self.watched = False  # one of the four below may be set, so uses must be checked
        self.dropped: int | None = None  # the site of the drop
        self.loans: tuple[Loan, ...] = ()
        self.via: Loan | None = None  # the loan that this is the borrower's side of
        self.value: torch.Tensor | None = None  # a small constant that the controller knows
        self.age = 0  # how many ops it has been followed through since it was last read

    def refresh(self) -> None:
        known = self.value is not None
        self.watched = self.dropped is not None or bool(self.loans or self.via) or known

    def forget_value(self) -> None:
        if self.value is not None:
            self.value = None
            self.refresh()


class Handle:
    __slots__ = ("kind", "ref", "storage")

    def __init__(self, ref: int, kind: Kind, storage: Storage | None = None) -> None:
        self.ref = ref
        self.kind = kind
        self.storage = storage
        if storage is not None:
            storage.refs.add(ref)

    @property
    def spec(self) -> TensorSpec:
        return self.kind.spec

    def shared(self) -> Storage:
        if self.storage is None:
            self.storage = Storage(self.kind.nbytes)
            self.storage.refs.add(self.ref)
        return self.storage

    def viewed(self) -> Storage:
        """Return the storage for a new view, through which the value could change unseen."""
        storage = self.shared()
        storage.forget_value()
        return storage

    @property
    def value(self) -> torch.Tensor | None:
        return None if self.storage is None else self.storage.value

    def remember(self, value: torch.Tensor, age: int = 0) -> None:
        storage = self.shared()
        storage.value, storage.age, storage.watched = value, age, True

    def drop(self, site: int) -> None:
        """Free this tensor and all its views now."""
        storage = self.shared()
        if storage.dropped is not None:
            return
        for loan in storage.loans:
            loan.end(site)
        storage.dropped, storage.value, storage.watched = site, None, True
        refs, storage.refs = storage.refs, set()
        self.kind.queue.extend(sorted(refs))

    def __del__(self) -> None:
        storage = self.storage
        if storage is None:
            self.kind.queue.append(self.ref)
        elif self.ref in storage.refs:
            storage.refs.discard(self.ref)
            self.kind.queue.append(self.ref)


class Loan:
    """One borrow, from when it is made until it is dropped."""

    __slots__ = ("alias", "batch", "command", "ended", "site", "source", "used")

    def __init__(
        self, command: Borrow, source: Handle, alias: Handle, site: int, batch: Batch | None
    ) -> None:
        self.command = command
        self.source = source
        self.alias = alias
        self.site = site
        self.batch = batch  # the block that it was made in
        self.used = self.ended = False

    def send(self, command: Command) -> None:
        """Put a command where the `Borrow` went, inside a recording or not. Takes no lock."""
        engine = self.source.kind.place.engine
        if self.batch is None:
            engine.queue.append(command)
        else:
            self.batch.add(engine, command, type(command), (self.source, self.alias), (), (), self)

    def end(self, site: int) -> None:
        if self.ended:
            return
        self.ended = True
        lender, borrower = self.source.shared(), self.alias.shared()
        for loan in borrower.loans:
            loan.end(site)
        self.send(BorrowDrop(self.command))
        self.alias.drop(site)
        borrower.via = None
        lender.loans = tuple(loan for loan in lender.loans if loan is not self)
        lender.refresh()
