"""Define streams, and lend tensors between them.

Threading: the active stream belongs to the calling thread.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from traceback import format_list
from typing import Self

from monarch.tensor_engine import _commands
from monarch.tensor_engine._commands import MAIN, StreamId
from monarch.tensor_engine._controller import checks, state
from monarch.tensor_engine._controller.engine import new_refs
from monarch.tensor_engine._controller.handles import Handle, Loan, Storage
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._sites import frames_of, stack_site

_ids = itertools.count(1)
_streams: weakref.WeakValueDictionary[StreamId, Stream] = weakref.WeakValueDictionary()


class Borrow:
    """A tensor on loan to another stream. Drop it, or use it as a context manager."""

    def __init__(self, loan: Loan) -> None:
        self._loan: Loan | None = loan

    def drop(self) -> None:
        """Make the owner wait for the borrower's work so far, and drop the borrower's alias."""
        loan, batch = self._loan, state.local.context.batch
        if loan is None:
            return
        if not loan.ended and batch is not None and batch.records and loan.batch is not batch:
            raise RuntimeError(
                "A borrow made outside a compiled function cannot be dropped inside it."
            )
        loan.end(stack_site())
        self._loan = None  # which keeps the lent tensor alive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.drop()

    def __del__(self) -> None:
        loan = self._loan
        if loan is not None and not loan.ended and not loan.source.kind.place.engine.closed:
            loan.end(loan.site)
            warnings.warn(
                "borrow.drop() must be called before a borrow is collected, to say when the "
                "owner may go on. It has been dropped now; it was made at\n"
                + "".join(format_list(frames_of(loan.site))),
                stacklevel=1,
            )


class _StreamActivation:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        context = state.local.context
        self._before, context.stream = context.stream, stream._id

    def __enter__(self) -> Stream:
        state.local.context.stream = self._stream._id
        return self._stream

    def __exit__(self, *error: object) -> None:
        state.local.context.stream = self._before


class Stream:
    """A sequence of work that runs in order on each process, and alongside other streams."""

    def __init__(self, name: str) -> None:
        self._id = StreamId(next(_ids), str(name))
        _streams[self._id] = self

    @property
    def name(self) -> str:
        return self._id.name

    def activate(self) -> _StreamActivation:
        """Issue ops on this stream, now or for a `with` block."""
        return _StreamActivation(self)

    def borrow(self, t: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Return an alias of `t` that this stream may use, and the borrow that ends it.

        While a borrow is shared, both streams may read and neither may write. While it is
        mutable, only this stream may use the tensor.
        """
        if type(t) is not Tensor:
            raise checks.refusal("borrow", None, [(0, checks.LOCAL_TENSOR)])
        source = t._handle
        owner, lender = source.kind.place, source.shared()
        checks.admit("borrow", None, [source])
        if mutable and checks.unusable(source, written=True):
            raise RuntimeError(
                "Cannot borrow this tensor mutably while it, or a view of it, is in a shared "
                "borrow. Drop that borrow first."
            )
        lender.forget_value()
        kind = owner.mesh._place(self._id).kind(source.spec)
        alias = Handle(new_refs(), kind, Storage(lender.nbytes))
        command = _commands.Borrow(
            alias.ref, source.ref, owner.mesh._shape, owner.stream, self._id, bool(mutable)
        )
        loan = Loan(command, source, alias, stack_site(), state.local.context.batch)
        writes = [source] if mutable else []
        owner.engine.emit(command, (self._id, mutable), [source], writes, [alias], loan)
        lender.loans += (loan,)
        alias.shared().via = loan
        lender.watched = alias.shared().watched = True
        return wrap(alias), Borrow(loan)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


def stream_named(identity: StreamId) -> Stream:
    stream = _streams.get(identity)
    if stream is None:
        stream = Stream.__new__(Stream)
        stream._id = identity
        stream = _streams.setdefault(identity, stream)
    return stream


def get_active_stream() -> Stream:
    """Return the stream that ops are now issued on. At first that is "main"."""
    return stream_named(state.local.context.stream)


_main = stream_named(MAIN)
