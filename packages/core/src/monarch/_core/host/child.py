"""Turn a fresh fork of a template into a proc, directly or by way of exec.

Threading: the process has one thread until the runtime starts.
"""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import signal
import socket
import sys
from typing import Any, NoReturn

from . import system, tuning
from .launch import python_command

PID_VARIABLE = "MONARCH_PROC_PID"
"""Marks the programs that a proc runs, so that they are ended with it."""

_HANDOVER = "HYPERACTOR_MESH_BOOTSTRAP_ADDR"


def preload(with_torch: bool) -> None:
    """Import, in a template, what every proc would."""
    import monarch._core.runtime.proc_main  # noqa: F401
    from monarch._core import plugins

    # Others' hooks may read the environment as they load, so each proc imports those itself.
    for entry in plugins.all_entries("monarch.proc_hooks"):
        if entry.distribution.startswith("monarch-mesh-"):
            try:
                entry.load()
            except plugins.PluginError:
                continue  # Each proc reports it.
    if with_torch:
        tuning.import_torch()


def become_proc(
    address: tuple[str, str], incarnation: int, rank: int, control: int, order_fd: int, *stdio: int
) -> NoReturn:
    try:
        for target, fd in enumerate(stdio, 1):
            os.dup2(fd, target)
            os.close(fd)
        _reopen_stdio()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        order = _read_order(order_fd)
        command = order["commands"][rank] if order["commands"] else order["command"]
        env = {**order["env"], **(command[2] if command else {}), PID_VARIABLE: str(os.getpid())}
        env = {name: value for name, value in env.items() if value is not None}
        if order["proc_bind"]:
            tuning.bind(order["proc_bind"][rank % order["per_host"]])
        tuning.divide_threads(env, order["per_host"], order["cores"])
        _enter(order["cwd"])
        if command or order["exec"]:
            handover = (address, incarnation, rank, control, order_fd)
            env[_HANDOVER] = pickle.dumps(handover).hex()
            env["HYPERACTOR_MESH_INDEX"] = str(rank)
            _exec(command, order["python"], env)
        _set_environment(env)
        tuning.wake_libraries()
        del sys.argv[1:]
    except Exception as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
        os._exit(1)
    _serve(address, incarnation, rank, control, order_fd, order)


def bootstrap_proc() -> NoReturn:
    """Serve as the proc that this program was started to be. Bootstrap commands end here."""
    handover = os.environ.pop(_HANDOVER, None)
    if handover is None:
        raise RuntimeError(
            f"This program is the entry point of a proc, and ${_HANDOVER} is not set. Give it "
            "to an allocator or to spawn_procs(bootstrap_command=...) instead of running it."
        )
    address, incarnation, rank, control, order_fd = pickle.loads(bytes.fromhex(handover))
    try:
        order = _read_order(order_fd)
    except OSError as error:
        raise RuntimeError(
            f"The bootstrap command closed descriptors {control} and {order_fd}, which a proc "
            "needs. Start Python with `exec`, or with `close_fds=False`."
        ) from error
    _reopen_stdio()
    if sys.argv[0] == "-c":
        del sys.argv[1:]
    _serve(address, incarnation, rank, control, order_fd, order)


def _serve(
    address: tuple[str, str],
    incarnation: int,
    rank: int,
    control: int,
    order_fd: int,
    order: dict[str, Any],
) -> NoReturn:
    from monarch._core.runtime.proc_main import serve

    os.close(order_fd)
    os.set_inheritable(control, False)
    system.set_process_name("monarch-proc")
    faulthandler.enable(all_threads=False)
    if order["same_python"]:
        sys.path[:] = dict.fromkeys([*order["sys_path"], *sys.path])
    else:
        # Another installation's libraries must not shadow the ones built for this one.
        known = [entry for entry in order["sys_path"] if os.path.exists(entry or ".")]
        sys.path[:] = dict.fromkeys([*sys.path, *known])
    # The template may remember that a directory was missing, or what it held long ago.
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None:
            del sys.path_importer_cache[entry]
    serve(socket.socket(fileno=control), address, incarnation, rank, order)


def _read_order(fd: int) -> dict[str, Any]:
    # The procs of a mesh share this descriptor's offset, so none may move it.
    order: dict[str, Any] = pickle.loads(os.pread(fd, os.fstat(fd).st_size, 0))
    return order


def _enter(directory: str | None) -> None:
    try:
        os.chdir(directory or ".")
    except OSError:
        pass  # Another host need not have the controller's directory.


def _exec(command: tuple[str, list[str], Any] | None, python: str | None, env: Any) -> NoReturn:
    if command:
        argv = [command[0], *command[1]]
    else:
        argv = python_command("child", "bootstrap_proc", python=python)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and exec would keep that.
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        raise OSError(f"could not run {argv[0]!r}: {error.strerror}") from None


def _set_environment(env: dict[str, str]) -> None:
    current = dict(os.environ)
    for name in current.keys() - env.keys():
        del os.environ[name]
    for name, value in env.items():
        if current.get(name) != value:
            os.environ[name] = value


def _reopen_stdio() -> None:
    """Write each line at once and in one piece, so that ranks do not cut into each other."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.flush()
    old = sys.stdout, sys.stderr
    # The old objects recorded whether the template's descriptors could seek.
    new = [
        open(fd, "w", 1, stream.encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        for fd, stream in enumerate(old, 1)
    ]
    sys.stdout, sys.stderr = new
    vars(sys).update(__stdout__=new[0], __stderr__=new[1])
