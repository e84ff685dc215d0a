import os
import random

import numpy as np
import pytest

from monarch.transport import SlabPool, SlabReader, dumps, loads, take_buffer
from monarch.transport._memory import address_of

MIB = 1 << 20


@pytest.fixture
def pool():
    pool = SlabPool(max_bytes=16 * MIB)
    yield pool
    pool.close()


def receive(pool, lease, reader=None):
    return (reader or SlabReader()).open(lease.descriptor, os.dup(lease.fd), pool.release)


def filled(byte, size=MIB):
    return [memoryview(bytes([byte]) * size)]


def slab_of(lease):
    return os.fstat(lease.fd).st_ino


def test_buffers_arrive_exact_aligned_and_writable(pool):
    rng, reader = random.Random(0), SlabReader()
    for _ in range(20):
        sizes = [rng.choice([0, 1, 63, rng.randrange(MIB), 5 * MIB]) for _ in range(3)]
        parts = [memoryview(rng.randbytes(min(size, 999)).ljust(size, b"x")) for size in sizes]
        views = receive(pool, pool.pack(parts, 1), reader)
        assert [bytes(view) for view in views] == [part.obj for part in parts]
        assert not any(view.readonly or address_of(view) % 64 for view in views)
        del views


def test_slab_is_reused_only_after_the_last_reference(pool):
    lease = pool.pack(filled(1), 1)
    first = slab_of(lease)
    kept = np.frombuffer(receive(pool, lease)[0][10:20], "u1")
    assert slab_of(pool.pack(filled(2), 1)) != first
    assert kept.tolist() == [1] * 10
    del kept
    assert slab_of(pool.pack(filled(3), 1)) == first


def test_readers_of_a_cast_do_not_see_each_others_writes(pool):
    lease = pool.pack(filled(1), 2)
    first = slab_of(lease)
    (one,), (other,) = receive(pool, lease), receive(pool, lease)
    one[0] = 9
    assert other[0] == 1
    del one
    assert slab_of(pool.pack(filled(2), 1)) != first
    del other
    assert slab_of(pool.pack(filled(2), 1)) == first


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_slab_held_across_a_fork_is_not_reused(pool):
    lease = pool.pack(filled(1), 1)
    first = slab_of(lease)
    views = receive(pool, lease)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    del views
    assert slab_of(pool.pack(filled(2), 1)) != first


def test_full_pool_declines_and_makes_room_from_idle_slabs(pool):
    assert pool.pack(filled(0, 17 * MIB), 1) is None
    lease = pool.pack(filled(0, 12 * MIB), 1)
    assert pool.pack(filled(0, 8 * MIB), 1) is None
    pool.release(lease.id)
    assert pool.pack(filled(0, 8 * MIB), 1) is not None


def test_received_buffers_outlive_the_pool_and_the_reader(pool):
    reader = SlabReader()
    (view,) = receive(pool, pool.pack(filled(5), 1), reader)
    reader.close()
    pool.close()
    assert view[-1] == 5
    assert pool.pack(filled(5), 1) is None


def test_descriptor_larger_than_its_slab_is_rejected(pool):
    small, large = pool.pack(filled(0), 1), pool.pack(filled(0, 2 * MIB), 1)
    with pytest.raises(ValueError, match="more bytes"):
        SlabReader().open(large.descriptor, os.dup(small.fd), pool.release)


def test_private_buffer_returns_with_its_last_slice():
    buffer = take_buffer(MIB + 1)
    address, part = address_of(buffer), buffer[5:]
    assert len(buffer) == MIB + 1
    del buffer
    assert address_of(take_buffer(MIB + 1)) != address
    del part
    assert address_of(take_buffer(MIB + 2)) == address
    assert len(take_buffer(0)) == 0
    with pytest.raises(MemoryError, match="cannot allocate"):
        take_buffer(1 << 60)


@pytest.mark.slow
def test_over_two_gibibytes():
    pool, array = SlabPool(max_bytes=8 << 30), np.zeros((2 << 30) + 5, "u1")
    array[-1] = 7
    for value in (array, array.tobytes()):
        body, buffers = dumps(value)
        copy = loads(body, receive(pool, pool.pack(buffers, 1)))
        assert (len(copy), copy[-1]) == (len(array), 7)
        del copy
    pool.close()
