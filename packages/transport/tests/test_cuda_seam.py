"""The GPU logic, on an imitation whose work is done as late as its events allow."""

import ctypes
import random
import socket
from functools import partial

import pytest

from monarch.transport import (
    Peer,
    Transfer,
    drop_region,
    expose,
    run_transfer,
    serve_transfers,
    span_of,
)
from monarch.transport._transfer import cuda, staging

PATIENCE = 60
HOST, GPU = -1, 0


class Lazy:
    def __init__(self, work):
        self.work = work

    def query(self):
        if self.work:
            self.work.pop(0)()
        return not self.work

    def synchronize(self):
        while self.work:
            self.work.pop(0)()


class LazyDriver:
    def __init__(self):
        self.queued, self.copies, self.blocks, self.visible = [], [], [], True

    def current_stream(self, device):
        return self.queued

    def fence(self, stream):
        work = stream.copy()
        stream.clear()
        return Lazy(work)

    def pinned(self, nbytes):
        self.blocks.append(bytearray(nbytes))
        return memoryview(self.blocks[-1])

    def copy(self, pairs):
        assert all(
            target[1] == source[1] and GPU in (target[2], source[2]) for target, source in pairs
        )
        self.copies.append(Lazy([partial(ctypes.memmove, t[0], s[0], t[1]) for t, s in pairs]))
        return self.copies[-1:]

    def export(self, span):
        return span._replace(owner=None)

    def open(self, ticket):
        return ticket if self.visible else None


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(cuda, "driver", LazyDriver())
    monkeypatch.setattr(staging, "BLOCK_BYTES", 1000)
    return cuda.driver


@pytest.fixture
def peer():
    def connect(timeout):
        near, far = socket.socketpair()
        serve_transfers(far)
        return near

    peer = Peer(connect)
    yield peer
    peer.close()


def on(device, data):
    return span_of(data)._replace(device=device)


def move(region, peer, spans, writing):
    places = [(segment, 0, span) for segment, span in enumerate(spans)]
    return run_transfer(Transfer(region, peer, places, writing=writing, timeout=PATIENCE))


@pytest.mark.parametrize("writing", [False, True])
def test_any_mix_of_devices_and_sizes_is_exact(driver, peer, writing):
    rng, ways = random.Random(1), set()
    for _ in range(100):
        sizes = [rng.choice([1, 999, 1000, 2000, rng.randrange(1, 5000)]) for _ in range(3)]
        theirs, ours = ([bytearray(rng.randbytes(size)) for size in sizes] for _ in range(2))
        expected = [bytes(data) for data in (ours if writing else theirs)]
        region = expose([on(rng.choice([HOST, GPU]), data) for data in theirs])
        ways.add(move(region, peer, [on(rng.choice([HOST, GPU]), data) for data in ours], writing))
        assert theirs == ours == expected
        drop_region(region, peer, PATIENCE)
    assert ways >= {"cuda_ipc", "unix"}


@pytest.mark.parametrize(("visible", "way"), [(True, "cuda_ipc"), (False, "unix")])
def test_transfer_follows_work_queued_on_either_side(driver, peer, visible, way):
    driver.visible = visible
    theirs, ours = bytearray(b"old"), bytearray(b"old")
    region = expose([on(GPU, theirs)])
    driver.queued.append(partial(ours.__setitem__, slice(3), b"new"))
    assert move(region, peer, [on(GPU, ours)], writing=True) == way
    assert theirs == b"new"

    driver.queued.append(partial(theirs.__setitem__, slice(3), b"end"))
    move(region, peer, [on(HOST, ours)], writing=False)
    assert ours == b"end"
    drop_region(region, peer, PATIENCE)


def test_stuck_stream_times_out(driver, peer, monkeypatch):
    region, ours = expose([on(HOST, b"new")]), bytearray(b"old")
    monkeypatch.setattr(Lazy, "query", lambda self: False)
    with pytest.raises(TimeoutError, match="CUDA stream"):
        run_transfer(Transfer(region, peer, [(0, 0, on(GPU, ours))], writing=False, timeout=0.01))
    assert ours == b"old"
    drop_region(region, peer, PATIENCE)


def test_memory_is_exported_once_and_a_refusal_falls_back(driver, peer, monkeypatch):
    exported, refused = (expose([on(GPU, bytearray(b"new"))]) for _ in range(2))
    assert move(exported, peer, [on(GPU, bytearray(3))], writing=False) == "cuda_ipc"

    def refuse(span):
        raise RuntimeError("invalid device pointer")

    monkeypatch.setattr(driver, "export", refuse)
    for region, way in [(exported, "cuda_ipc"), (refused, "unix")]:
        ours = bytearray(3)
        assert (move(region, peer, [on(GPU, ours)], writing=False), ours) == (way, b"new")
        drop_region(region, peer, PATIENCE)


def test_next_block_is_copied_while_one_is_sent_and_errors_leave_no_copy_running(driver):
    data, running = bytearray(5000), []

    def send(views):
        running.append(sum(bool(copy.work) for copy in driver.copies))
        if len(running) == 3:
            raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        staging.send_pieces([(0, 0, span_of(data).address, 5000, GPU)], send)
    assert running == [1, 1, 1]
    assert len(driver.blocks) == 2
    assert not any(copy.work for copy in driver.copies)
