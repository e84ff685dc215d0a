"""Present a channel to remote functions as a torch.distributed process group.

Threading: a group finds the communicator of the stream that calls it. A thread that is no
stream, such as autograd's, gets that of the stream which used the group last.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch.tensor_engine._worker.network import Channel, Network

_registry: Any = dist.distributed_c10d
_names = itertools.count()
_default_lock = threading.Lock()


class _Current(threading.local):
    """What the calling thread runs."""

    stream: int | None = None
    rank: int | None = None
    world_size = 1
    last_failure = ""  # what stopped the latest command that could not run


current = _Current()


class _Message(dist.Work):
    """A CPU send or receive that behaves as NCCL's do.

    gloo's own never reports completion until it is waited for, and is cancelled when dropped.
    """

    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work = work
        self._error: Exception | None = None
        self._done = threading.Event()
        threading.Thread(target=self._finish, name="monarch-p2p", daemon=True).start()

    def _finish(self) -> None:
        try:
            self._work.wait()
        except Exception as error:
            self._error = error
        self._done.set()

    def is_completed(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise TimeoutError(f"The send or receive did not finish in {timeout}.")
        if self._error is not None:
            raise self._error
        return True

    def _source_rank(self) -> int:
        return int(self._work._source_rank())

    source_rank = _source_rank


class SingleControllerProcessGroupWrapper(dist.ProcessGroup):
    """What a `RemoteProcessGroup` becomes on a worker. Pass it as `group=`.

    It stays valid when the communicator behind it is replaced after a failure.
    """

    def __init__(self, rank: int, ranks: tuple[int, ...]) -> None:
        dist.ProcessGroup.__init__(self, ranks.index(rank), len(ranks))  # type: ignore[call-arg]
        self.ranks = ranks
        self._name = f"monarch-{next(_names)}"

    @property
    def process_group(self) -> dist.ProcessGroup:
        return self

    @property
    def group_name(self) -> Any:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    def getBackendName(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"

    @property
    def _device_types(self) -> list[torch.device]:
        return list(self._communicator()._device_types)

    def _communicator(self) -> Any:
        raise RuntimeError(
            "The default process group of a tensor worker only tells ranks. Pass "
            "mesh.process_group(dims) to the remote function and use it as group=."
        )

    def register(self) -> None:
        """Enter torch.distributed's tables, which translate global ranks to the group's."""
        world = _registry._world
        world.pg_group_ranks[self] = {rank: index for index, rank in enumerate(self.ranks)}
        world.pg_map[self] = (self.getBackendName(), torch._C._distributed_c10d.HashStore())
        world.pg_names[self] = self._name
        world.pg_backend_config[self] = "cpu:gloo,cuda:nccl"
        world.pg_to_tag[self] = f"ptd:{self._name}"
        _registry._register_process_group(self._name, self)

    def unregister(self) -> None:
        world = _registry._world
        if world.pg_names.pop(self, None) is not None:
            _registry._unregister_process_group(self._name)
        for table in (world.pg_group_ranks, world.pg_map, world.pg_backend_config, world.pg_to_tag):
            table.pop(self, None)


def _all_to_all_flat(group: Any, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
    """Exchange lists through one flat tensor, which is all that gloo takes in torch 2.11."""
    sizes = [[part.numel() for part in parts] for parts in (outputs, inputs)]
    sent = torch.cat([part.reshape(-1) for part in inputs])
    received = sent.new_empty(sum(sizes[0]))
    work = group.alltoall_base(received, sent, *sizes, torch._C._distributed_c10d.AllToAllOptions())
    work.wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part.view(output.shape))
    return work


def _forward(name: str, aliases: tuple[str, ...] = ()) -> Callable[..., Any]:
    target = next(each for each in (*aliases, name) if hasattr(dist.ProcessGroup, each))
    flat = name in _GATHER_NAMES + _SCATTER_NAMES
    message = name in ("send", "recv", "recv_anysource")

    def method(self: SingleControllerProcessGroupWrapper, *args: Any, **kwargs: Any) -> Any:
        if flat and args[0].is_contiguous():
            # gloo takes only the concatenated form of these; NCCL also takes the stacked one.
            args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
        try:
            work = getattr(self._communicator(), target)(*args, **kwargs)
        except RuntimeError as error:
            if name != "alltoall" or "does not support" not in str(error):
                raise
            work = _all_to_all_flat(self._communicator(), *args[:2])
        return _Message(work) if message and args[0][0].is_cpu else work

    return method


# Each pair is one operation, under its newer and its older name.
_GATHER_NAMES = ("all_gather_single", "_allgather_base")
_SCATTER_NAMES = ("reduce_scatter_single", "_reduce_scatter_base")
ALL_GATHER = next(name for name in _GATHER_NAMES if hasattr(dist.ProcessGroup, name))
REDUCE_SCATTER = next(name for name in _SCATTER_NAMES if hasattr(dist.ProcessGroup, name))

for _pair in (_GATHER_NAMES, _SCATTER_NAMES):
    for _name in _pair:
        setattr(SingleControllerProcessGroupWrapper, _name, _forward(_name, _pair))
for _name in dir(dist.ProcessGroup):
    if _name not in _GATHER_NAMES + _SCATTER_NAMES and _name.startswith(
        (
            *("all", "barrier", "broadcast", "gather", "monitored_", "recv", "reduce", "scatter"),
            *("send", "_get_backend", "_start_coalescing", "_end_coalescing"),
        )
    ):
        setattr(SingleControllerProcessGroupWrapper, _name, _forward(_name))


class Group(SingleControllerProcessGroupWrapper):
    """A group of real ranks. `slot` tells apart those with the same ranks."""

    def __init__(self, network: Network, ranks: tuple[int, ...], slot: int) -> None:
        super().__init__(network.rank, ranks)
        self._network, self._slot = network, slot
        self._last_stream = 0

    def channel(self, stream: int) -> Channel:
        self._last_stream = stream
        return self._network.channel(("group", self._slot, stream), self.ranks)

    def _communicator(self) -> Any:
        return self.channel(self._last_stream if current.stream is None else current.stream).group()


class _World(SingleControllerProcessGroupWrapper):
    """The default group, which torch.distributed asks for the caller's global rank."""

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__(rank, tuple(range(world_size)))
        self._first_rank = rank
        self.users: set[object] = set()

    def rank(self) -> int:
        # Several ranks may share a process.
        return self._first_rank if current.rank is None else current.rank

    def size(self) -> int:
        return len(self.ranks) if current.rank is None else current.world_size


def join_world(user: object, rank: int, world_size: int) -> None:
    """Make `dist.get_rank` work here. It is put off so that actors may start their own."""
    with _default_lock:
        if not dist.is_initialized():
            created = _World(rank, world_size)
            created.register()
            _registry._update_default_pg(created)
        world = dist.group.WORLD
        if isinstance(world, _World):
            world.users.add(user)
        elif dist.get_rank() != rank:
            raise RuntimeError(
                f"This process is rank {rank} of its mesh, but called init_process_group as rank "
                f"{dist.get_rank()}, so global ranks would be ambiguous. Use the mesh's ranks "
                "there, or run the tensor engine on procs of its own."
            )


def leave_world(user: object) -> None:
    with _default_lock:
        world = dist.group.WORLD
        if isinstance(world, _World):
            world.users.discard(user)
            if not world.users:
                _registry._update_default_pg(None)
                world.unregister()
