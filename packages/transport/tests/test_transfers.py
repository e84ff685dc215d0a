"""One contract for every path that moves bytes between processes."""

import errno
import mmap
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transfer_owner import PATIENCE, Owner, content

from monarch.transport import (
    PathUnavailable,
    Transfer,
    TransferError,
    drop_region,
    nixl_package,
    run_transfer,
    span_of,
)
from monarch.transport._transfer import nixl, process_vm, sockets, stream

MIB = 1 << 20
PATHS = {"process_vm": "process_vm", "unix": "socket", "tcp": "socket", "nixl": "nixl"}
WAYS = ["process_vm", "unix", "tcp", "nixl"]


def start(way):
    if way == "nixl":
        if not nixl_package():
            pytest.skip("needs NIXL: install the `nixl` extra")
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("NIXL listens on every interface; run in a loopback-only namespace")
    owner = Owner(tcp=way == "tcp")
    owner.way = way
    if way == "process_vm":
        try:
            read(owner, owner.ask("offer(1)"), 0, 1)
        except PathUnavailable as error:
            owner.__exit__()
            pytest.skip(str(error))
    return owner


@pytest.fixture(scope="module", params=WAYS)
def owner(request):
    with start(request.param) as owner:
        yield owner


@pytest.fixture(params=WAYS)
def doomed(request):
    with start(request.param) as owner:
        yield owner


def move(owner, region, places, writing=False, timeout=PATIENCE):
    spans = [(segment, offset, span_of(data)) for segment, offset, data in places]
    transfer = Transfer(region, owner.peer, spans, writing=writing, timeout=timeout)
    assert run_transfer(transfer, [PATHS[owner.way]]) == owner.way


def read(owner, region, offset, nbytes, **options):
    data = bytearray(nbytes)
    move(owner, region, [(0, offset, data)], **options)
    return data


def midway(monkeypatch, action):
    """Run `action` once, after a transfer has been admitted and before its bytes have moved."""
    once = threading.Lock()

    def wrap(holder, name):
        original = getattr(holder, name)

        def wrapper(*args):
            if once.acquire(blocking=False):
                action()
            return original(*args)

        monkeypatch.setattr(holder, name, wrapper)

    wrap(process_vm, "divide")
    wrap(sockets, "receive_pieces")
    wrap(sockets, "send_pieces")
    monkeypatch.setattr(process_vm, "cores", lambda: 1)
    monkeypatch.setattr(sockets, "cores", lambda: 1)
    wrap(nixl.Nixl, "_complete")


def test_random_reads_and_writes_are_exact(owner):
    rng, size = random.Random(0), MIB + 13
    region, model = owner.ask("offer(size)", size=size), content(size)
    for _ in range(300):
        nbytes = rng.randrange(2 ** rng.randrange(21) + 1)
        offset = rng.choice([0, size - nbytes, rng.randrange(size - nbytes)])
        if rng.random() < 0.5:
            model[offset : offset + nbytes] = data = rng.randbytes(nbytes)
            move(owner, region, [(0, offset, data)], writing=True)
        else:
            assert read(owner, region, offset, nbytes) == model[offset : offset + nbytes]
    assert read(owner, region, 0, size) == model


def test_thousands_of_segments_over_several_threads(owner, monkeypatch):
    monkeypatch.setattr(process_vm, "cores", lambda: 3)
    monkeypatch.setattr(sockets, "cores", lambda: 6)
    sizes = [9 * MIB + 1, 5 * MIB + 3]
    region = owner.ask("offer(*sizes)", sizes=sizes)
    crumbs = [(1, 3 * n, bytearray(3)) for n in range(2500)]
    wholes = [(segment, 0, bytearray(size)) for segment, size in enumerate(sizes)]
    move(owner, region, crumbs + wholes)
    assert b"".join(data for _, _, data in crumbs) == content(7500, 1)
    assert [data for _, _, data in wholes] == [content(size, n) for n, size in enumerate(sizes)]
    move(owner, region, [(0, 0, content(sizes[0], 9))], writing=True)
    assert read(owner, region, 0, sizes[0]) == content(sizes[0], 9)


def test_memory_mapped_files(owner, tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.write_bytes(content(MIB + 1))
    ours.write_bytes(bytes(MIB + 1))
    region = owner.ask("offer_file(path)", path=theirs)
    with ours.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        move(owner, region, [(0, 0, mapped)])
        assert ours.read_bytes() == content(MIB + 1)
        mapped[:] = content(MIB + 1, seed=1)
        move(owner, region, [(0, 0, mapped)], writing=True)
    assert theirs.read_bytes() == content(MIB + 1, seed=1)


def test_concurrent_readers(owner):
    region, model = owner.ask("offer(1 << 20)"), content(MIB)
    with ThreadPoolExecutor(6) as pool:
        reads = pool.map(lambda n: read(owner, region, n, MIB - n), range(30))
        assert all(data == model[n:] for n, data in enumerate(reads))


def test_bad_requests_fail_before_moving_anything(owner):
    region = owner.ask("offer(10)")
    for segment, offset, nbytes in [(0, 0, 11), (0, 10, 1), (0, -1, 1), (1, 0, 1), (-1, 0, 1)]:
        with pytest.raises(ValueError, match="outside"):
            move(owner, region, [(segment, offset, bytearray(nbytes))])
    with pytest.raises(ValueError, match="destination is read-only"):
        move(owner, region, [(0, 0, b"immutable")])
    constant = owner.ask("transport.expose([transport.span_of(b'constant')])")
    assert read(owner, constant, 0, 8) == b"constant"
    with pytest.raises(ValueError, match="remote buffer is read-only"):
        move(owner, constant, [(0, 0, b"x")], writing=True)


def test_owner_checks_requests_too():
    with start("unix") as owner:
        with pytest.raises(TransferError, match="outside"):
            read(owner, owner.ask("offer(10)")._replace(lengths=(99,)), 0, 99)
        constant = owner.ask("transport.expose([transport.span_of(b'constant')])")
        with pytest.raises(TransferError, match="read-only"):
            move(owner, constant._replace(writable=True), [(0, 0, b"x")], writing=True)


def test_dropped_region_is_freed_and_never_reaches_its_successor(owner):
    region = owner.ask("offer(4096)")
    read(owner, region, 0, 1)
    for _ in range(2):
        drop_region(region, owner.peer, PATIENCE)
    assert owner.ask("memories[key]() is None", key=region.key)
    successor = owner.ask("offer(4096)")
    for writing in (False, True):
        with pytest.raises(TransferError, match="dropped"):
            move(owner, region, [(0, 0, bytearray(4096))], writing)
    assert read(owner, successor, 0, 4096) == content(4096)


def test_drop_waits_for_a_transfer_under_way(owner, monkeypatch):
    region, kept = owner.ask("offer(1 << 20)"), []

    def drop():
        assert not owner.ask("transport.try_drop(key)", key=region.key)
        with pytest.raises(TimeoutError):
            drop_region(region, owner.peer, 0.01)
        kept.append(owner.ask("memories[key]() is not None", key=region.key))

    midway(monkeypatch, drop)
    move(owner, region, [(0, 0, bytes(MIB))], writing=True)
    assert kept == [True]
    drop_region(region, owner.peer, PATIENCE)
    assert owner.ask("memories[key]() is None", key=region.key)


@pytest.mark.parametrize("writing", [False, True])
def test_owner_killed_mid_transfer(doomed, monkeypatch, writing):
    region = doomed.ask("offer(48 << 20, filled=1)")  # more than a socket's buffers hold
    midway(monkeypatch, doomed.kill)
    for _ in range(2):
        with pytest.raises(TransferError, match="owner"):
            move(doomed, region, [(0, 0, mmap.mmap(-1, 48 * MIB))], writing)


def test_frozen_owner_is_read_directly_or_times_out(doomed):
    region = doomed.ask("offer(100)")
    doomed.freeze()
    if doomed.way != "process_vm":
        with pytest.raises(TimeoutError, match=r"did not finish in 0\.1 s"):
            read(doomed, region, 0, 100, timeout=0.1)
        doomed.process.send_signal(signal.SIGCONT)
    assert read(doomed, region, 0, 100) == content(100)


def test_timed_out_read_leaves_its_destination_alone():
    with start("tcp") as owner:
        region, data = owner.ask("offer(100)"), bytearray(100)
        owner.freeze()
        with pytest.raises(TimeoutError):
            move(owner, region, [(0, 0, data)], timeout=0.05)
        owner.process.send_signal(signal.SIGCONT)
        assert read(owner, region, 1, 99) == content(100)[1:]  # not the late answer
        drop_region(region, owner.peer, PATIENCE)
        assert data == bytes(100)


def test_closing_the_peer_fails_a_waiting_transfer(monkeypatch):
    with start("tcp") as owner:
        region = owner.ask("offer(100)")
        owner.freeze()
        expect = stream.Stream.expect_answer
        monkeypatch.setattr(
            stream.Stream,
            "expect_answer",
            lambda self: (owner.peer.close("its host was lost"), expect(self)),
        )
        with pytest.raises(TransferError, match="its host was lost"):
            read(owner, region, 0, 100)


def test_forbidden_system_call_falls_back_to_a_socket(monkeypatch):
    def forbidden(*args):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(process_vm, "_call", forbidden)
    monkeypatch.setattr(process_vm.PATH, "_forbidden", set())
    with start("unix") as owner:
        data = bytearray(100)
        places = [(0, 0, span_of(data))]
        transfer = Transfer(
            owner.ask("offer(100)"), owner.peer, places, writing=False, timeout=PATIENCE
        )
        assert run_transfer(transfer) == "unix"
        assert data == content(100)
        with pytest.raises(ValueError, match="Choose from process_vm"):
            run_transfer(transfer, ["pigeon"])


@pytest.mark.slow
def test_over_two_gibibytes(doomed):
    size = (2 << 30) + (64 << 20) + 1
    region, data = doomed.ask("offer(size)", size=size), bytearray(b"\xff") * size
    move(doomed, region, [(0, 0, data)], timeout=250)
    assert data[-64 * MIB :] == content(64 * MIB)
    assert data.count(0, 0, size - 64 * MIB) == size - 64 * MIB

    marks = range(5, size - 8, 128 * MIB)
    for mark in marks:
        data[mark : mark + 8] = mark.to_bytes(8)
    move(doomed, region, [(0, 0, data)], writing=True, timeout=250)
    assert [int.from_bytes(read(doomed, region, mark, 8)) for mark in marks] == list(marks)
