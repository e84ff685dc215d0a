"""Actors and helpers that run unchanged on monarch-mesh and on torchmonarch."""

import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time

from harness.model import PATIENCE, check, timings

from monarch.actor import Actor, attach_to_workers, enable_transport, endpoint, this_host


class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def ends(self, tensor):
        return tensor[0].item(), tensor[-1].item(), len(tensor)

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def hang(self):
        time.sleep(PATIENCE)


class AsyncEcho(Actor):
    @endpoint
    async def echo(self, value):
        return value


class Counter(Actor):
    def __init__(self):
        self.count = 0

    @endpoint
    def add(self):
        self.count += 1

    @endpoint
    def total(self):
        return self.count


def spawn(count=1):
    procs = this_host().spawn_procs(per_host={"gpus": count})
    return procs, procs.spawn("echo", Echo)


def fastest_echo(procs):
    """The `echo` endpoint of a sync or an async actor, whichever this system answers sooner."""

    def costs(echo):
        return timings(lambda i: check(echo.call(i).get().values(), [i] * len(procs)), 50)

    echoes = [procs.spawn(kind.__name__, kind).echo for kind in (Echo, AsyncEcho)]
    # The machine drifts by more than they differ, so they take turns and the majority decides.
    turns = itertools.islice(zip(*map(costs, echoes), strict=True), 9)
    return echoes[statistics.mode(second < first for first, second in turns)]


def worker_command(address):
    serve = "run_worker_loop_forever(ca='trust_all_connections', address=sys.argv[1])"
    return [sys.executable, "-c", f"import sys; from monarch.actor import *; {serve}", address]


def attach(addresses):
    deadline = time.monotonic() + PATIENCE
    for address in addresses:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(address) == 0:
                    break
            if time.monotonic() > deadline:
                raise TimeoutError(f"no worker came to listen on {address}")
            time.sleep(0.05)
    workers = [f"tcp://{host}:{port}" for host, port in addresses]
    hosts = attach_to_workers(ca="trust_all_connections", workers=workers)
    hosts.initialized.get(timeout=PATIENCE)
    return hosts


@contextlib.contextmanager
def tcp_hosts(count):
    """Workers on loopback. The case has a network of its own, so fixed ports are free."""
    enable_transport("tcp://127.0.0.1:0")
    addresses = [("127.0.0.1", 20000 + index) for index in range(count)]
    workers = [subprocess.Popen(worker_command(f"tcp://{ip}:{port}")) for ip, port in addresses]
    try:
        hosts = attach(addresses)
        yield hosts
        hosts.shutdown().get(timeout=PATIENCE)
    finally:
        for worker in workers:
            worker.kill()
