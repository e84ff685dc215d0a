"""Give each proc of a mesh the environment that torchrun would, and run scripts in it.

Nothing here imports torch. Threading: endpoints run on their actor's thread, and change what the
whole process shares (`os.environ`, `sys.argv`), as a launcher does.
"""

from __future__ import annotations

import ipaddress
import os
import runpy
import socket
import sys
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any
from urllib.parse import urlsplit

from monarch.actor import Actor, Future, Point, ProcMesh, current_rank, endpoint
from monarch.actor.extension import addresses_of, spawn_service

_reserved: deque[socket.socket] = deque()


def torchrun_variables(point: Point, master_addr: str, master_port: int) -> dict[str, str]:
    world = point.extent.nelements
    local = point.extent.sizes[-1] if point.extent.sizes else 1
    variables = {
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": master_port,
        "RANK": point.rank,
        "WORLD_SIZE": world,
        "ROLE_NAME": "rank",
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": world,
        "LOCAL_RANK": point.rank % local,
        "LOCAL_WORLD_SIZE": local,
        "GROUP_RANK": point.rank // local,
        "GROUP_WORLD_SIZE": world // local,
    }
    return {name: str(value) for name, value in variables.items()}


def _reserve_port() -> int:
    """A port that the kernel will give to nobody else, but that torch's store can listen on.

    Closing the socket would leave the port to whoever asks before torch does. Two sockets with
    SO_REUSEADDR may share it as long as only one of them listens.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    _reserved.append(holder)
    if len(_reserved) > 4:
        _reserved.popleft().close()
    return int(holder.getsockname()[1])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _own_address(use_ipaddr: object) -> str:
    name, kind = socket.gethostname(), str(use_ipaddr).lower()
    family = socket.AF_INET6 if "v6" in kind else socket.AF_INET if "v4" in kind else 0
    try:
        found = [str(info[4][0]) for info in socket.getaddrinfo(name, None, family)]
    except socket.gaierror:
        return "::1" if family == socket.AF_INET6 else "127.0.0.1"
    if not use_ipaddr:
        return name
    # A link-local address means nothing to another host without its interface.
    return min(found, key=lambda ip: (ipaddress.ip_address(ip).is_link_local, _is_loopback(ip)))


class SPMDActor(Actor):
    """One rank of a torch.distributed program. The mesh's last dimension is the local one."""

    def __init__(self) -> None:
        self._point = current_rank()

    @endpoint
    def get_host_port(self, use_ipaddr: object = None) -> tuple[str, int]:
        """This host's name, or its IP address (True, "IPv4" or "IPv6"), and a free port."""
        return _own_address(use_ipaddr), _reserve_port()

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        os.environ.update(torchrun_variables(self._point, master_addr, master_port))

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Run `[path, ...]` or `["-m", module, ...]` as `__main__`."""
        argv = [] if isinstance(script_args, str) else [os.fspath(arg) for arg in script_args]
        if argv in ([], ["-m"]):
            raise ValueError(
                f'script_args must be [path, ...] or ["-m", module, ...], but got {script_args!r}.'
            )
        os.environ.update(torchrun_variables(self._point, master_addr, master_port))
        as_module = argv[0] == "-m"
        sys.argv = argv[1:] if as_module else argv
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.abspath(argv[0])))
        try:
            if as_module:
                runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as end:
            if end.code not in (None, 0):
                raise RuntimeError(f"{' '.join(argv)} exited with {end.code!r}") from end
        return True


def _reachable(address: str, procs: ProcMesh) -> str:
    """Many hosts resolve their own name to loopback; we reached this one by a better address."""
    attached_by = addresses_of(procs)[0][0]
    if _is_loopback(address) and attached_by.startswith(("tcp://", "tls://")):
        return urlsplit(attached_by.partition("@")[0]).hostname or address
    return address


def _setup(
    procs: ProcMesh, master_addr: str | None, master_port: int | None, use_ipaddr: object
) -> Generator[Future[Any], Any, None]:
    """Yield each future to wait for, so that the blocking and async forms share these steps."""
    if (master_addr is None) != (master_port is None):
        raise AssertionError("Either both master_addr and master_port must be specified or neither")
    actors: Any = spawn_service(procs, "torch_elastic_env", SPMDActor)
    try:
        if master_addr is None:
            first = actors.slice(**dict.fromkeys(actors.sizes, 0))
            address, master_port = yield first.get_host_port.call_one(use_ipaddr)
            master_addr = _reachable(address, procs)
        yield actors.setup_env.call(master_addr, master_port)
    finally:
        actors.stop()


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
) -> None:
    """Set RANK, WORLD_SIZE, MASTER_ADDR and the rest of torchrun's variables in each proc.

    Give both the address and the port, or neither: the default is rank 0's host name (its IP
    address with `use_ipaddr`) and a free port.
    """
    steps, value = _setup(proc_mesh, master_addr, master_port, use_ipaddr), None
    try:
        while True:
            value = steps.send(value).get()
    except StopIteration:
        return
    finally:
        steps.close()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
) -> None:
    """The coroutine form of `setup_torch_elastic_env`."""
    steps, value = _setup(proc_mesh, master_addr, master_port, use_ipaddr), None
    try:
        while True:
            value = await steps.send(value)
    except StopIteration:
        return
    finally:
        steps.close()
