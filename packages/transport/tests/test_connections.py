"""Frames survive any way of cutting the stream, and junk costs only its own connection."""

import os
import queue
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch.transport import FIRST_FREE_FLAG, FIRST_FREE_KIND, REPLY, Connection, Poller
from monarch.transport._frames import ProtocolError, decode, encode

u32 = st.integers(0, 2**32 - 1)
frames = st.tuples(
    st.integers(REPLY, 255),
    st.integers(0, 255).map(lambda flags: flags * FIRST_FREE_FLAG),
    st.integers(0, 2**64 - 1),
    u32,
    u32,
    st.binary(max_size=20),
    st.binary(max_size=60),
)


@given(st.lists(frames, max_size=8), st.lists(st.integers(1, 90), min_size=1))
def test_frames_survive_any_cuts(sent, cuts):
    stream = b"".join(encode(*frame) for frame in sent)
    received, held = [], b""
    while stream:
        cuts.append(cut := cuts.pop(0))
        held, stream = held + stream[:cut], stream[cut:]
        whole, used = decode(held)
        received += whole
        held = held[used:]
    assert (received, held) == (sent, b"")


@given(st.binary(max_size=200), st.booleans())
def test_junk_is_refused_or_waited_on(junk, plausible):
    data = b"\x01" * plausible + junk
    try:
        whole, used = decode(data)
    except ProtocolError:
        return
    assert b"".join(encode(*frame) for frame in whole) == data[:used]


@pytest.fixture(scope="module")
def poller():
    poller = Poller()
    poller.start()
    yield poller
    poller.stop()
    poller.close()


class End:
    def __init__(self, poller, sock, same_machine=False):
        self.events = queue.SimpleQueue()
        self.connection = Connection(
            poller,
            on_frame=lambda _, f, buffers: self.events.put((f, [bytes(b) for b in buffers or ()])),
            on_control=lambda _, message, fd: self.events.put((message, fd)),
            on_close=lambda _, reason: self.events.put(reason),
            same_machine=same_machine,
        )
        self.socket = sock

    def attach(self):
        self.connection.attach(self.socket)
        return self


sizes = st.sampled_from([0, 1, 1000, 49_152, 49_153, 70_000, 3_000_001])


@settings(max_examples=30)
@given(st.lists(st.tuples(sizes, st.lists(sizes, max_size=2)), max_size=6), st.booleans())
def test_messages_of_every_size_arrive_whole_and_in_order(poller, messages, same_machine):
    near, far = (End(poller, sock, same_machine) for sock in socket.socketpair())
    sent = [(os.urandom(body), [os.urandom(n) for n in parts]) for body, parts in messages]
    for token, (body, parts) in enumerate(sent):
        if token == len(sent) // 2:
            near.attach()
        buffers = [memoryview(part) for part in parts]
        near.connection.send(FIRST_FREE_KIND, 0, token, 0, 0, b"r", body, buffers)
    if not sent:
        near.attach()
    far.attach()
    for token, (body, parts) in enumerate(sent):
        assert far.events.get() == ((FIRST_FREE_KIND, 0, token, 0, 0, b"r", body), parts)
    near.connection.close()
    assert isinstance(far.events.get(), str)


def test_a_reply_passes_bulk_data(poller):
    near, far = (End(poller, sock) for sock in socket.socketpair())
    near.attach().connection.send(FIRST_FREE_KIND, buffers=[memoryview(bytes(32 << 20))])
    near.connection.send(REPLY)
    far.attach()
    assert [far.events.get()[0][0] for _ in range(2)] == [REPLY, FIRST_FREE_KIND]
    near.connection.close()
    assert isinstance(far.events.get(), str)


@pytest.mark.parametrize(
    "junk", [b"GET / HTTP/1.1\r\n" * 4, encode(REPLY, body=b"cut short")[:-3], encode(4, token=9)]
)
def test_junk_costs_only_its_connection(poller, junk):
    near, far = (End(poller, sock).attach() for sock in socket.socketpair())
    stranger, exposed = socket.socketpair()
    victim = End(poller, exposed).attach()
    with stranger:
        stranger.sendall(junk)
    assert isinstance(victim.events.get(), str)

    read, write = os.pipe()
    near.connection.send_control(("here", 1), write)
    message, fd = far.events.get()
    os.write(fd, b"x")
    assert (message, os.read(read, 1)) == (("here", 1), b"x")
    for descriptor in (read, write, fd):
        os.close(descriptor)
    near.connection.close()
    assert isinstance(far.events.get(), str)
