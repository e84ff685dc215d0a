"""Define the commands that the controller issues, and the protocol of what runs them.

Every rank sees the same commands in the same order, and skips those whose mesh it is not in.
A mesh is a `Shape` over the ranks of the backend, so nothing here grows with their number.

Tell commands apart by `type(command)`:

- `int`: free that ref, after the earlier commands that use it. Ranks without it do nothing.
- `tuple`, exactly: `(op_id, site, out, *operands)` runs the `Op` of an earlier `Define`.
- Any other is one of the named tuples below.

A *ref* is an integer that names a tensor, a process group or any other object on the ranks of one
mesh. A tensor's ref belongs to one stream, and only commands on that stream use it (`Borrow` and
`Transfer` cross over). A *site* names the issuing line; `frames_of(site)` formats it.
The controller has made every check that metadata allows before a command is issued.

Threading: commands are immutable, and so is every value in them.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, cast

import torch

if TYPE_CHECKING:
    from monarch.actor.extension import Shape


class StreamId(NamedTuple):
    """A stream. It exists on a rank from the first command that names it."""

    id: int
    name: str


MAIN = StreamId(0, "main")


class TensorSpec(NamedTuple):
    """What the controller believes of each rank's tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: str  # "cpu", "cuda" or "meta"
    conj: bool = False
    neg: bool = False

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def nbytes(self) -> int:
        """The size of the smallest storage that holds this tensor."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize


class Slot(NamedTuple):
    """In an op's arguments: the object whose ref is `operands[at]`."""

    at: int


class Value(NamedTuple):
    """In an op's arguments: `operands[at]` itself, a number or a plain CPU tensor."""

    at: int


@dataclass(frozen=True)  # not a tuple, so that it is a leaf of a pytree
class OwnRank:
    """In an op's arguments: the rank, in the backend's shape, that is running the op."""


class Output(NamedTuple):
    """One leaf of an op's result that gets a ref.

    A real kernel may differ from `spec`. The backend then converts a tensor that has a storage of
    its own to these strides and (for a torch op) this dtype. Another shape is a failure, except
    that a torch op's scratch outputs (None, or declared with no elements) are kept as they are.
    """

    leaf: int  # position in `tree_leaves(result)`, where None counts as a leaf
    spec: TensorSpec | None  # None: any object, kept as it is
    alias: int | None = None  # shares the storage of `operands[alias]`
    sibling: int | None = None  # shares the new storage of the earlier `outputs[sibling]`


class Op(NamedTuple):
    """A function, its constant arguments, where it runs, and the metadata going in and out.

    `outputs[i]` gets the ref `out + i`. Leaves not listed are discarded, such as the result of an
    in-place op, which keeps its old ref. A failure, or a failed operand, poisons the outputs and
    the storages of the operands in `mutates`.
    """

    name: str  # "aten.mm.default", or a remote function's name
    function: str | Callable[..., Any]  # see `resolve`; a string only for a torch op
    args: tuple[Any, ...]  # see `fill`
    kwargs: dict[str, Any]
    mesh: Shape
    stream: StreamId
    inputs: tuple[tuple[int, TensorSpec | None], ...]  # (position, spec) of operands that are refs
    outputs: tuple[Output, ...]
    mutates: tuple[int, ...] = ()  # positions in the operands
    single: bool = False  # the result is itself the only leaf
    default_dtype: torch.dtype = torch.float32  # `torch.get_default_dtype()` when issued
    watched: Any = None  # see `Backend.computes`


class Define(NamedTuple):
    """Name an op for later `(op_id, site, out, *operands)` commands."""

    id: int
    op: Op


class Forget(NamedTuple):
    """No later command uses this `Define` or `Record`."""

    id: int


class Run(NamedTuple):
    """Run an op that is used once, such as a remote function with its arguments."""

    op: Op
    site: int
    out: int
    operands: tuple[Any, ...]


class Fetch(NamedTuple):
    """Run an op and send its result, any picklable value, to the controller.

    `rank` alone runs it, or with None every rank of `op.mesh`. Either way it fails if an operand
    is poisoned on any rank of `op.mesh`. Tensors in the result arrive on the CPU, as snapshots.
    """

    op: Op
    site: int
    operands: tuple[Any, ...]
    rank: int | None


class Bind(NamedTuple):
    """Make `ref` a second name for `source`. Each is freed separately."""

    ref: int
    source: int
    mesh: Shape
    stream: StreamId


class Reduce(NamedTuple):
    """One collective among the ranks of `mesh` that differ only along `dims`.

    Several inputs are a bucket: an all-reduce of tensors with one dtype and device. If any member
    of a group has a poisoned input, the matching output is poisoned on all of them.
    """

    site: int
    mesh: Shape
    stream: StreamId
    dims: tuple[str, ...]  # never empty, unless the mesh has no dimensions
    reduction: str  # stack, sum, avg, product, min, max, band, bor or bxor
    scatter: bool
    inputs: tuple[int, ...]
    input_specs: tuple[TensorSpec, ...]  # any strides
    outputs: tuple[int, ...]
    output_specs: tuple[TensorSpec, ...]
    fresh: bool  # outputs are new and contiguous; else they exist (perhaps the inputs themselves)


class Transfer(NamedTuple):
    """Copy a tensor to another mesh.

    Each rank of `destination` receives from the rank of `source` that has its coordinates in
    the dimensions of `source`. The meshes may overlap; the tensor may live on more than `source`.
    """

    site: int
    tensor: int
    source: Shape
    source_stream: StreamId
    out: int
    destination: Shape
    destination_stream: StreamId
    spec: TensorSpec  # of `out`, which is contiguous; `tensor` may have any strides


class Borrow(NamedTuple):
    """Lend `tensor`, as of this point in `owner`, to `borrower` under the ref `alias`."""

    alias: int  # also names the borrow; a replay uses it again
    tensor: int
    mesh: Shape
    owner: StreamId
    borrower: StreamId
    mutable: bool


class BorrowFirstUse(NamedTuple):
    """The borrower waits for the owner to reach the `Borrow`. Absent if the alias is not used."""

    borrow: Borrow


class BorrowDrop(NamedTuple):
    """The owner waits for the borrower's work so far. The alias's ref is freed separately."""

    borrow: Borrow


class CreateGroup(NamedTuple):
    """Make `ref` the process group of the ranks of `mesh` that differ only along `dims`.

    Any stream, and any part of `mesh`, may use it as an operand.
    """

    ref: int
    mesh: Shape
    dims: tuple[str, ...]


class Record(NamedTuple):
    """Keep commands to replay. They hold no `Define`, `Forget`, `Fetch` or `Record`."""

    id: int
    commands: tuple[Command, ...]


class Replay(NamedTuple):
    """Run a recording: see `expand`. The refs inside it are used again by each replay."""

    id: int
    before: tuple[Command, ...]
    after: tuple[Command, ...]
    effects: tuple[int, ...] = ()  # its new results and what it writes: any failure spoils all


class Label(NamedTuple):
    """The `set_meta` labels, outermost first, of the commands from here on."""

    labels: tuple[str, ...]


Command: TypeAlias = int | tuple[Any, ...]


class Backend(Protocol):
    """Runs commands in the order given.

    The controller calls one method at a time, from the program's threads or its flushing thread.
    Once ranks are lost, methods raise `DeviceException` and pending fetches fail with it.
    """

    @property
    def shape(self) -> Shape:
        """The whole mesh. Its ranks count from 0."""

    @property
    def cuda(self) -> bool:
        """Whether the ranks have CUDA devices. Read at the first `activate()`."""

    @property
    def computes(self) -> bool:
        """False for a model of a mesh. The controller then makes up what fetches give.

        Such a backend gets each `Fetch` through `submit`, and is called from no flushing thread.
        It may have `value_of(ref)`, giving a CPU tensor to use in place of zeros or else None,
        and `device_properties`, the answer to `torch.cuda.get_device_properties`. If it has
        `watch()`, that context is entered whenever a remote function runs on fake tensors, and
        what it gives comes back as `Op.watched`.
        """

    def submit(self, batch: list[Command]) -> None:
        """Start on `batch`. Wait here if the controller is too far ahead of the ranks."""

    def fetch(self, batch: list[Command], fetch: Fetch) -> Future[list[Any]]:
        """Submit `batch`, then `fetch`. Give the value of each rank that ran it, in mesh order.

        The future fails with `RemoteException.of(failure)` for the earliest failure.
        """

    def close(self) -> None:
        """Finish what was submitted, release everything, and then raise the earliest failure
        that no fetch reported, if there is one."""


def resolve(function: str | Callable[..., Any]) -> Callable[..., Any]:
    """Return the callable for `Op.function`; a string is like "torch.ops.aten.mm.default"."""
    if not isinstance(function, str):
        return function
    if not function.startswith("torch.ops."):
        return cast("Callable[..., Any]", pkgutil.resolve_name(function))
    namespace, name, overload = function.split(".")[2:]
    packet = getattr(getattr(torch.ops, namespace), name)
    return cast("Callable[..., Any]", getattr(packet, overload))


def fill(template: Any, operands: Sequence[Any], lookup: Callable[[int], Any], rank: int) -> Any:
    """Replace the placeholders in `Op.args` or `Op.kwargs`.

    A placeholder is an argument, or an item of an argument that is a list.
    """
    kind = type(template)
    if kind is Slot:
        return lookup(operands[template.at])
    if kind is Value:
        return operands[template.at]
    if kind is OwnRank:
        return rank
    if kind is list or kind is tuple:
        return kind(fill(item, operands, lookup, rank) for item in template)
    if kind is dict:
        return {name: fill(item, operands, lookup, rank) for name, item in template.items()}
    return template


def expand(replay: Replay, record: Record) -> tuple[Command, ...]:
    """Return the commands that a replay stands for: binds and frees around the recording."""
    return (*replay.before, *record.commands, *replay.after)
