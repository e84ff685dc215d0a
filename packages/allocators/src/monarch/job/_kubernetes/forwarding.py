"""Loopback ports that lead to pods through the API server, for a script outside the cluster.

A port is no more open than the worker behind it, which still demands the job's secret.

Threading: a daemon thread accepts on each port, and two more carry each connection.
"""

import contextlib
import socket
import threading
from collections.abc import Callable

from monarch.job._kubernetes.client import Api, KubeConfig, import_kubernetes
from monarch.job._waiting import say

_lock = threading.Lock()
_listeners: dict[tuple[KubeConfig, str, str, int], socket.socket] = {}


def local_port(config: KubeConfig, namespace: str, pod: str, port: int) -> int:
    """Return the loopback port that leads to `port` of `pod`, opening it on first use."""
    target = (config, namespace, pod, port)
    with _lock:
        if target not in _listeners:
            _listeners[target] = listener = socket.create_server(("127.0.0.1", 0))
            _start(_accept, listener, *target)
        return int(_listeners[target].getsockname()[1])


def close(namespace: str, stateful_set: str) -> None:
    """Close the ports that lead to the pods of `stateful_set`."""
    with _lock:
        for target in list(_listeners):
            if target[1] == namespace and target[2].rpartition("-")[0] == stateful_set:
                _hang_up(_listeners.pop(target))


def _start(task: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, name="monarch-forward", daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, *target: object) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            _start(_carry, listener.accept()[0], *target)


def _carry(near: socket.socket, config: KubeConfig, namespace: str, pod: str, port: int) -> None:
    # The client library patches the `Api` that it streams through, so each stream has its own.
    with near, contextlib.closing(Api(config, namespace)) as api:
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            stream = import_kubernetes(".stream").portforward(
                api.core.connect_get_namespaced_pod_portforward, pod, namespace, ports=str(port)
            )
        except Exception as error:
            say(f"cannot forward a port to pod {pod}: {error}")
            return
        with contextlib.closing(stream.socket(port)) as far:
            back = _start(_copy, far, near)
            _copy(near, far)
            back.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
