"""Serve this machine as a host that clients attach to.

The calling process only listens and waits. The serving is done by an agent in a process of its
own, which ends all its procs when the caller ends in any way.

Threading: any thread may run a worker.
"""

from __future__ import annotations

import pickle
import socket
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from threading import Thread
from typing import TYPE_CHECKING, NoReturn, TypedDict, Unpack

from monarch._core import settings

from .launch import LocalAgent, start_local_agent
from .trust import TRUST_ALL, Pem, credentials_from, with_secret

if TYPE_CHECKING:
    from monarch._core.futures.future import Future


class WorkerOptions(TypedDict, total=False):
    private_key: Pem
    ca: Pem
    secret: bytes | str | None
    on_ready: Callable[[str], object] | None
    exclusive: bool
    idle_timeout: float | None
    command: tuple[str, Sequence[str] | None, Mapping[str, str | None] | None] | None


def run_worker_loop_forever(*, address: str, **options: Unpack[WorkerOptions]) -> NoReturn:
    """Serve as a host at `address`, and exit with status 0 when a client shuts it down.

    Args:
        address: `tcp://host:port`, `tls://host:port` or `ipc://path`. Port 0 picks a free one,
            and `tcp://advertised:port@tcp://bound:port` listens at the second address.
        secret: What clients must know. By default `$MONARCH_SECRET`, else the contents of
            `$MONARCH_SECRET_FILE` or of `~/.monarch/secret`.
        ca: `"trust_all_connections"` lets whoever reaches the port run code here. For TLS, the
            PEM file of the authority that signed both sides.
        private_key: For TLS, a PEM file with this side's key and certificate.
        on_ready: Called with the address, its port filled in, once clients can connect.
        exclusive: Whether a new attachment ends the previous one instead of sharing the host.
        idle_timeout: End after this many seconds without a client.
        command: `(program, args, env)` to run for each proc, instead of forking.
    """
    run_worker_loop_until_shutdown(address=address, **options)
    sys.exit(0)


def run_worker_loop_until_shutdown(*, address: str, **options: Unpack[WorkerOptions]) -> None:
    """Like `run_worker_loop_forever`, but return at shutdown."""
    _wait(_start(address, **options))


def start_worker_loop_forever(*, address: str, **options: Unpack[WorkerOptions]) -> Future[None]:
    """Like `run_worker_loop_forever`, but return at once a future that is done at shutdown."""
    from monarch._core.futures.future import Promise

    agent = _start(address, **options)
    promise: Promise[None] = Promise()

    def wait() -> None:
        try:
            _wait(agent)
        except RuntimeError as error:
            promise.set_exception(error)
        else:
            promise.set_result(None)

    Thread(target=wait, name="monarch-worker", daemon=True).start()
    return promise.future


def _start(
    address: str,
    private_key: Pem = None,
    ca: Pem = None,
    secret: bytes | str | None = None,
    on_ready: Callable[[str], object] | None = None,
    exclusive: bool = False,
    idle_timeout: float | None = None,
    command: tuple[str, Sequence[str] | None, Mapping[str, str | None] | None] | None = None,
) -> LocalAgent:
    from monarch.transport import Address, listen

    where = Address.parse(address)
    credentials = credentials_from(private_key, ca, secret)
    if where.scheme == "tls" and credentials.tls is None:
        raise ValueError(
            f"{where} needs certificates: pass `private_key` and `ca`, or set MONARCH_TLS_CERT, "
            "MONARCH_TLS_KEY and MONARCH_TLS_CA."
        )
    if idle_timeout is not None and not idle_timeout > 0:
        raise ValueError(f"idle_timeout must be a positive number of seconds, not {idle_timeout}.")
    listener, advertised = listen(where)
    with listener:
        if listener.family != socket.AF_UNIX:
            credentials = with_secret(credentials, dialling=False)
            interface = listener.getsockname()[0]
            is_local = interface == "::1" or interface.startswith("127.")
            if credentials.trust_all and credentials.tls is None and not is_local:
                warnings.warn(
                    f'ca="{TRUST_ALL}" lets anyone who can reach {advertised} run code as this '
                    "user. Omit `ca` on both sides to require a shared secret.",
                    stacklevel=3,
                )
        options = {
            "credentials": credentials,
            "exclusive": exclusive,
            "idle_timeout": idle_timeout,
            "handshake_timeout": settings.get("host_timeout"),
            "command": command and (command[0], list(command[1] or ()), dict(command[2] or {})),
        }
        agent = start_local_agent(str(advertised), listener)
    try:
        agent.socket.sendall(pickle.dumps(options))
        if on_ready is not None:
            on_ready(str(advertised))
    except BaseException:
        _end(agent)
        raise
    return agent


def _wait(agent: LocalAgent) -> None:
    try:
        agent.socket.recv(1)  # The agent says nothing, so this returns when it exits.
    except ConnectionError:
        pass
    finally:
        code = _end(agent)
    if code:
        from .system import describe_exit

        raise RuntimeError(f"The host agent (pid {agent.pid}) {describe_exit(code)}.")


def _end(agent: LocalAgent) -> int | None:
    with agent.socket:
        agent.socket.shutdown(socket.SHUT_RDWR)  # A fork of ours may hold a copy.
    return agent.wait()
