"""Attach to workers, which gives a host mesh.

Threading: any thread. The work is done by the agent of the client's host.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from monarch import transport
from monarch._core import settings
from monarch._core.futures.future import Future, Promise
from monarch._core.futures.waiting import after_all
from monarch._core.host.requests import ask_hosts
from monarch._core.host.trust import Pem, credentials_from, with_secret
from monarch._core.meshes.host_mesh import HostMesh
from monarch._core.meshes.tenancy import Tenancy
from monarch._core.runtime import slot
from monarch._core.shape import Shape

if TYPE_CHECKING:
    from monarch.transport import Address, Credentials

_MOST_NAMED = 8


def attach_to_workers(
    *,
    workers: Iterable[str | Future[str]],
    ca: Pem = None,
    private_key: Pem = None,
    secret: bytes | str | None = None,
    name: str | None = None,
) -> HostMesh:
    """Return at once a mesh, with the dimension `hosts`, of machines that run a worker loop.

    `workers` are addresses or futures of them. `ca`, `private_key` and `secret` are as for
    `run_worker_loop_forever`. The mesh's `initialized` says whether all were reached.
    """
    if isinstance(workers, str):
        raise TypeError(f"`workers` is a list of addresses. Write workers=[{workers!r}].")
    credentials = credentials_from(private_key, ca, secret)
    entries = [each if isinstance(each, Future) else _checked(each) for each in workers]
    if not entries:
        raise ValueError("`workers` must hold at least one address.")
    if any(isinstance(entry, Future) or entry.scheme not in ("ipc", "inproc") for entry in entries):
        credentials = with_secret(credentials, dialling=True)
    if slot.ending:
        raise RuntimeError("This program's runtime has shut down, so nothing can be attached.")

    # A worker that is attached again is a new host, so nothing known of the old one applies.
    attachment = os.urandom(4).hex()
    hosts = tuple(
        f"{name or 'worker'} {index}#{attachment}"
        if isinstance(entry, Future)
        else f"{entry.scheme}://{entry.location}#{attachment}.{index}"
        for index, entry in enumerate(entries)
    )
    slot.runtime().control.send(("to_home", ("expect", list(hosts), settings.get("host_timeout"))))
    plan = {"attachment": attachment, "patience": settings.get("host_spawn_ready_timeout")}
    problems: list[Promise[str | None]] = [Promise() for _ in hosts]
    for host, entry, problem in zip(hosts, entries, problems, strict=True):
        attach = partial(_attach, host, plan, credentials, problem)
        if isinstance(entry, Future):
            entry._on_wait(None)  # Not on the caller's loop, which may block on `initialized`.
            entry._when_done(partial(_soon, attach, entry))
        else:
            attach(entry)

    ready: Promise[bool] = Promise(f"{name or 'the workers'} to attach", quiet=True)
    futures = [problem.future for problem in problems]
    after_all(futures, "attaching")._when_done(partial(_conclude, ready, futures))
    return HostMesh(hosts, Shape.of({"hosts": len(hosts)}), ready.future, Tenancy(hosts))


def _checked(text: str) -> Address:
    address = transport.Address.parse(text)
    if address.host == "*":
        raise NotImplementedError(f"{text} is for listening. Attach to the worker's host name.")
    if address.port == 0:
        raise ValueError(f"{text} has no port. A worker's `on_ready` gives the one it chose.")
    return address


def _soon(attach: partial[None], entry: Future[str]) -> None:
    from monarch._core.futures.callbacks import run_later

    run_later(partial(attach, entry))  # Reading a reply unpickles it, which no I/O thread may.


def _attach(
    host: str,
    plan: dict[str, Any],
    credentials: Credentials,
    problem: Promise[str | None],
    entry: Address | Future[str],
) -> None:
    order: dict[str, Any] | str
    try:
        address = _checked(entry._read()) if isinstance(entry, Future) else entry
        order = {**plan, "address": str(address)}
    except BaseException as error:
        order = f"its address failed to come ({type(error).__name__}: {error})"
    asked = ask_hosts(None, "attach", host, order, credentials)

    def answered() -> None:
        if failure := asked.exception():
            problem.set_result(str(failure))
        else:
            answers, losses = asked._read()
            problem.set_result(*{**answers, **losses}.values())

    asked._when_done(answered)


def _conclude(ready: Promise[bool], outcomes: list[Future[str | None]]) -> None:
    problems = [problem for outcome in outcomes if (problem := outcome._read())]
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"And {len(problems) - _MOST_NAMED} more."]
    if problems:
        ready.set_exception(ConnectionError("\n".join(problems)))
    else:
        ready.set_result(True)
