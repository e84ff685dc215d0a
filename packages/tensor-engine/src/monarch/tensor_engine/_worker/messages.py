"""Define what workers tell the controller, and the commands that only real workers know.

Threading: plain values.
"""

from __future__ import annotations

from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple, TypeAlias

from monarch.tensor_engine._commands import Fetch
from monarch.tensor_engine._errors import Failure
from monarch.transport import dumps, loads


class Packed(NamedTuple):
    """A serialised value. Its receiver unpacks it, and so knows what a bad one belonged to."""

    body: bytes
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: Any) -> Packed:
        """The buffers may alias the value's memory: send or `copy` before that can change."""
        body, buffers = dumps(value)
        return cls(body, [PickleBuffer(buffer) for buffer in buffers or ()])

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def copy(self) -> Packed:
        return Packed(self.body, [bytearray(buffer) for buffer in self.buffers])

    def unpack(self) -> Any:
        views = [memoryview(buffer) for buffer in self.buffers]
        writable = [memoryview(bytearray(view)) if view.readonly else view for view in views]
        return loads(self.body, writable or None)


class Ask(NamedTuple):
    """Command: a fetch, with the number that its answers carry."""

    id: int
    fetch: Fetch


class Milestone(NamedTuple):
    """Command: report `Reached` once every stream has come this far."""

    id: int


class Ready(NamedTuple):
    rank: int
    cuda: bool


class Answer(NamedTuple):
    rank: int
    id: int
    key: int  # of the poison, or CLEAN
    value: Packed | None


class Reached(NamedTuple):
    rank: int
    id: int


class Failed(NamedTuple):
    failure: Failure


class Crashed(NamedTuple):
    """The worker can no longer follow the stream."""

    rank: int
    cause: str


class Published(NamedTuple):
    """Notice: an entry of the store through which a communicator's ranks find each other."""

    link: str
    key: str
    value: bytes


class Broken(NamedTuple):
    """Notice: abort this communicator, and blame the failure `key`."""

    link: str
    key: int


class Lost(NamedTuple):
    """Notice: this rank will never answer again."""

    rank: int


Notice: TypeAlias = Published | Broken | Lost


class Relay(NamedTuple):
    """Ask the controller to hand a notice to these ranks, ahead of their commands."""

    ranks: tuple[int, ...]
    notice: Notice


Event: TypeAlias = Ready | Answer | Reached | Failed | Crashed | Relay
