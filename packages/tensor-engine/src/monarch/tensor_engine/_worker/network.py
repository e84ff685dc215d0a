"""Open torch.distributed communicators between ranks, and abort them when a peer fails.

Ranks find each other through the controller, over the runtime's own authenticated connections,
so there is no store to listen on a port and no wait that a death cannot end.

Threading: a `Channel` is used by one stream. `Network.notice` comes from the thread that
receives messages, and is what frees a stream that is stuck in a collective.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.messages import Broken, Event, Lost, Notice, Published, Relay
from monarch.tensor_engine._worker.poison import CLEAN, Poisoned, loss_key

_c10d: Any = torch._C._distributed_c10d

# Both sides have published their addresses by the time this starts to count.
_CONNECT_TIMEOUT = timedelta(seconds=120)
# How long a rank whose connection broke waits to hear why, before it blames the network.
_EXPLANATION_TIMEOUT = 15.0
_ABORT_TAG = 2**31 - 2
_DISCONNECTED = re.compile(
    r"gloo/transport|Connection (closed|reset|refused)|pair closure|Broken pipe|Socket closed"
    r"|communicator was aborted|ncclRemoteError|connectFullMesh"
)


def _collective_timeout() -> timedelta:
    text = os.environ.get("MONARCH_COLLECTIVE_TIMEOUT", "1800")
    try:
        return timedelta(seconds=float(text))
    except ValueError:
        raise ValueError(f"MONARCH_COLLECTIVE_TIMEOUT is {text!r}; give it in seconds.") from None


class _Store(torch._C._distributed_c10d.Store):
    """Every member gets every entry, so reading is a local wait."""

    def __init__(self, network: Network, link: str, ranks: tuple[int, ...]) -> None:
        super().__init__()
        self._network, self._link, self._ranks = network, link, ranks

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._network.tell(self._ranks, Published(self._link, key, data))

    def get(self, key: str) -> bytes:
        return self._network.read(self._link, self._ranks, key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._network.entries.get(self._link, ()) for key in keys)


class Link:
    """One communicator: gloo for CPU tensors and, if asked, NCCL for CUDA ones."""

    def __init__(self, network: Network, name: str, ranks: tuple[int, ...], cuda: bool) -> None:
        self.name, self.ranks = name, ranks
        self._index = index = ranks.index(network.rank)
        self._store = _Store(network, name, ranks)  # C++ does not keep the Python half alive
        options = _c10d.ProcessGroupGloo._Options()
        options._devices = [network.device()]
        options._timeout = _CONNECT_TIMEOUT
        options._threads = 1
        self._gloo = _c10d.ProcessGroupGloo(self._store, index, len(ranks), options)
        set_timeout = getattr(self._gloo, "set_timeout", None) or self._gloo._set_default_timeout
        set_timeout(network.timeout)
        kinds = _c10d.ProcessGroup.BackendType
        self.group: Any = _c10d.ProcessGroup(self._store, index, len(ranks))
        self.group._set_default_backend(kinds.GLOO)
        self.group._register_backend(torch.device("cpu"), kinds.GLOO, self._gloo)
        self._nccl = None
        if cuda and dist.is_nccl_available():
            # Failures are ours to handle; by default NCCL's watchdog would end the process.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            options = _c10d.ProcessGroupNCCL.Options()
            options._timeout = network.timeout
            options.global_ranks_in_group = list(ranks)
            store = _c10d.PrefixStore("nccl", self._store)
            self._nccl = _c10d.ProcessGroupNCCL(store, index, len(ranks), options)
            self.group._register_backend(torch.device("cuda"), kinds.NCCL, self._nccl)
        elif cuda:
            self.group._register_backend(torch.device("cuda"), kinds.GLOO, self._gloo)
        self.group._set_group_name(name)

    def synchronize(self) -> bool:
        """Wait for the NCCL operations that this stream has waited for. False without NCCL."""
        if self._nccl is None:
            return False
        torch.cuda.current_stream().synchronize()
        if (error := self._nccl.get_error().name) == "TIMEOUT":
            raise TimeoutError(f"Ranks {self.ranks} did not all finish an NCCL operation in time.")
        if error != "SUCCESS":
            raise RuntimeError(f"The NCCL communicator was aborted with {error}.")
        return True

    def abort(self) -> None:
        """Fail this rank's pending and later operations."""
        # gloo has no abort, but a receive that times out closes all of its connections. One
        # from a peer that has closed already fails without doing so, so each is tried.
        for peer in range(len(self.ranks)):
            if peer != self._index:
                with contextlib.suppress(RuntimeError):
                    scrap = torch.empty(1, device="cpu")
                    self._gloo.recv([scrap], peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
        if self._nccl is not None:
            self._nccl.abort()


class Channel:
    """A set of ranks that run collectives together on one stream.

    They first `agree`, over a communicator that no user code touches, on whether any input is
    poisoned. So a rank that failed earlier never leaves its peers waiting. A rank that fails
    *during* a collective aborts the data communicator, and the next agreement replaces it.
    """

    def __init__(self, network: Network, name: str, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self._network, self._name = network, name
        self._epoch = 0

    @property
    def _data_name(self) -> str:
        return f"{self._name}/{self._epoch}"

    @property
    def cause(self) -> int:
        """The key of the failure that broke this channel, or CLEAN."""
        network = self._network
        return min(network.cause(name, self.ranks) for name in (self._name, self._data_name))

    def propose(self, keys: Sequence[int]) -> Callable[[], list[int]]:
        """Start an agreement. The result waits for it, and gives the least of each key."""
        network = self._network
        vote = torch.tensor([*keys, self.cause], dtype=torch.int64, device="cpu")
        options = _c10d.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MIN
        control = network.link(self._name, self.ranks, cuda=False)
        work = control.group.allreduce([vote], options)

        def outcome() -> list[int]:
            try:
                work.wait()
            except RuntimeError as error:
                if (cause := network.explain(error, [self])) != CLEAN:
                    raise Poisoned(cause) from None
                raise
            *agreed, broken = vote.tolist()
            if broken != CLEAN:
                network.discard(self._data_name)
                self._epoch += 1
            return agreed

        return outcome

    def agree(self, keys: Sequence[int]) -> list[int]:
        return self.propose(keys)()

    def group(self) -> Any:
        """Return the data communicator. The first call waits for every rank to make it too."""
        return self._network.link(self._data_name, self.ranks, self._network.cuda).group

    def confirm(self) -> None:
        """Raise unless the operations so far gave true results.

        Waiting for NCCL only orders CUDA streams, and an aborted operation leaves garbage.
        """
        link = self._network.link(self._data_name, self.ranks, True) if self._network.cuda else None
        if link is not None and link.synchronize() and self.cause != CLEAN:
            raise Poisoned(self.cause)

    def fail(self, key: int) -> None:
        """Free the peers that wait for this rank, which gave up because of the failure `key`."""
        if self.cause == CLEAN:
            notice = Broken(self._data_name, key)
            self._network.notice(notice)
            self._network.tell(tuple(r for r in self.ranks if r != self._network.rank), notice)


class Network:
    """One rank's communicators, and what it has heard about its peers."""

    def __init__(self, placement: Placement, cuda: bool, emit: Callable[[Event], None]) -> None:
        self.rank = placement.rank
        self.cuda = cuda
        self.timeout = _collective_timeout()
        self.entries: dict[str, dict[str, bytes]] = {}
        self._interface = placement.interface
        self._emit = emit
        self._changed = threading.Condition()  # guards the tables; never held across I/O
        self._device: Any = None
        self._channels: dict[Hashable, Channel] = {}
        self._links: dict[str, Link] = {}
        self._broken: dict[str, int] = {}
        self._lost: frozenset[int] = frozenset()

    def channel(self, purpose: tuple[Any, ...], ranks: tuple[int, ...]) -> Channel:
        """Return the channel that all of `ranks` know by `purpose`, made of plain values."""
        key = (purpose, ranks)
        if key not in self._channels:
            name = hashlib.sha256(repr(key).encode()).hexdigest()[:20]
            self._channels[key] = Channel(self, name, ranks)
        return self._channels[key]

    def device(self) -> Any:
        with self._changed:
            if self._device is None:
                self._device = self._open_device()
            return self._device

    def _open_device(self) -> Any:
        gloo = _c10d.ProcessGroupGloo
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo.create_device(interface=names.split(",")[0])
        if self._interface is not None:
            # Behind address translation, a host cannot bind the address it is known by.
            with contextlib.suppress(RuntimeError):
                return gloo.create_device(hostname=self._interface)
        return gloo.create_default_device()

    def link(self, name: str, ranks: tuple[int, ...], cuda: bool) -> Link:
        link = self._links.get(name)
        if link is None and self.cause(name, ranks) == CLEAN:
            try:
                link = self._links[name] = Link(self, name, ranks, cuda)
                if self.cause(name, ranks) == CLEAN:
                    # No rank may go on, fail and abort while its peers are still connecting.
                    link.group.allreduce([torch.zeros(1, device="cpu")]).wait()
            except Exception:
                if self.cause(name, ranks) == CLEAN:
                    raise
        # A notice that comes after this check finds the link in the table and aborts it.
        if link is None or self.cause(name, ranks) != CLEAN:
            raise Poisoned(self.cause(name, ranks))
        return link

    def discard(self, name: str) -> None:
        with self._changed:
            link = self._links.pop(name, None)
            self.entries.pop(name, None)
            self._broken.pop(name, None)
        if link is not None:
            link.abort()  # or its destructor would wait for operations that nobody will join

    def tell(self, ranks: tuple[int, ...], notice: Notice) -> None:
        self._emit(Relay(ranks, notice))

    def cause(self, link: str, ranks: tuple[int, ...]) -> int:
        if self._lost and (dead := self._lost.intersection(ranks)):
            return loss_key(min(dead))
        return self._broken.get(link, CLEAN)

    def read(self, link: str, ranks: tuple[int, ...], key: str) -> bytes:
        def settled() -> bool:
            return key in self.entries.get(link, ()) or self.cause(link, ranks) != CLEAN

        with self._changed:
            if not self._changed.wait_for(settled, self.timeout.total_seconds()):
                raise TimeoutError(
                    f"Ranks {ranks} did not all join a collective in {self.timeout}."
                )
            if key not in self.entries.get(link, ()):
                raise Poisoned(self.cause(link, ranks))
            return self.entries[link][key]

    def explain(self, error: BaseException, channels: Sequence[Channel]) -> int:
        """Return the key of the peer's failure that `error` only echoes, or CLEAN."""
        if isinstance(error, Poisoned):
            return error.key
        if not channels or not isinstance(error, RuntimeError):
            return CLEAN

        def cause() -> int:
            return min(channel.cause for channel in channels)

        # A closed socket travels faster than the notice that says why it closed.
        text = str(error)
        closed = _DISCONNECTED.search(text) and "Timed out" not in text
        patience = _EXPLANATION_TIMEOUT if closed else 0
        with self._changed:
            self._changed.wait_for(lambda: cause() != CLEAN, patience)
        return cause()

    def notice(self, notice: Notice) -> None:
        doomed: list[Link] = []
        with self._changed:
            if isinstance(notice, Published):
                self.entries.setdefault(notice.link, {})[notice.key] = notice.value
            elif isinstance(notice, Lost):
                self._lost |= {notice.rank}
                doomed = [link for link in list(self._links.values()) if notice.rank in link.ranks]
            elif notice.link not in self._broken:
                self._broken[notice.link] = notice.key
                doomed = [self._links[notice.link]] if notice.link in self._links else []
            self._changed.notify_all()
        for link in doomed:
            link.abort()

    def close(self) -> None:
        for name in list(self._links):
            self.discard(name)
        self._channels.clear()
        self._device = None
