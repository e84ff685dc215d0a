"""Carry messages over one stream socket, in order and without blocking.

Threading: any thread may send or close. Reading and every callback happen
under the poller's reader role. Bodies stay as bytes here, because unpickling
them runs user code.
"""

from __future__ import annotations

import marshal
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from . import _frames as frames
from ._buffers import take_buffer
from ._frames import REPLY, TRANSPORT_FLAGS, Frame, ProtocolError, decode, encode
from ._outbox import Outbox
from ._parcel import INLINE_LIMIT, Parcel, lay_out, slab_pool
from ._poller import Poller
from ._slabs import SlabReader

Buffers: TypeAlias = list[memoryview] | None

_READ_SIZE = 64 << 10
_FD_SPACE = socket.CMSG_SPACE(16)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)
_PEEK = int(socket.MSG_PEEK)
_IN, _OUT = select.EPOLLIN, select.EPOLLOUT
_NO_DESCRIPTOR = -1


def _unexpected(connection: Connection, *what: object) -> None:
    raise ProtocolError("the peer sent a kind of message that this connection does not carry")


class Connection:
    """A two-way message stream. What is sent before `attach` is queued.

    `on_frame(connection, frame, buffers)` gets data frames. `on_control(connection, message,
    fd)` gets what the peer gave to `send_control`, and owns `fd`, which is -1 if one was sent
    but this process had no free descriptor. `on_close(connection, reason)` is called once.
    """

    def __init__(
        self,
        poller: Poller,
        *,
        on_close: Callable[[Any, str], None],
        on_frame: Callable[[Any, Frame, Buffers], None] = _unexpected,
        on_control: Callable[[Any, Any, int | None], None] = _unexpected,
        same_machine: bool = False,
    ) -> None:
        self.same_machine = same_machine
        self.closed = False
        self.socket: socket.socket | None = None
        self._poller = poller
        self._on_close = on_close
        self._on_frame = on_frame
        self._on_control = on_control
        self._outbox = Outbox(poller)
        self.post = self._outbox.post
        self._partial = b""
        self._fds: deque[int] = deque()
        self._buffers: Buffers = None
        self._unfilled: memoryview | None = None
        self._chunk_left = 0
        self._slabs: SlabReader | None = None
        self._leases: list[int] = []

    def attach(self, sock: socket.socket) -> None:
        """Start using `sock`, which this connection now owns."""
        if self.closed:
            sock.close()
            return
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._receive = sock.recvmsg
        self._recv = sock.recv
        self._poller.add(sock.fileno(), self)
        self._outbox.attach(sock)

    @property
    def flushed(self) -> bool:
        """Whether all that was sent has left this process, or never will."""
        return self._outbox.flushed

    def send(
        self,
        kind: int,
        flags: int = 0,
        token: int = 0,
        rank: int = 0,
        slot: int = 0,
        route: bytes = b"",
        body: bytes = b"",
        buffers: Sequence[memoryview] | None = None,
    ) -> None:
        """Send one message. It is dropped if the connection is closed."""
        if buffers or len(body) > INLINE_LIMIT:
            self.send_parcel(kind, flags, token, rank, slot, route, Parcel(body, buffers, (self,)))
        else:
            self.post(encode(kind, flags, token, rank, slot, route, body), kind == REPLY)

    def send_parcel(
        self, kind: int, flags: int, token: int, rank: int, slot: int, route: bytes, parcel: Parcel
    ) -> None:
        """Send a message whose bytes are shared with other connections."""
        frame = encode(kind, flags | parcel.flags, token, rank, slot, route, parcel.body)
        lease = parcel.lease
        if lease is not None and self in parcel.readers:
            self._leases.append(lease.id)
            slab = encode(frames.SLAB, frames.HAS_FD, body=lease.descriptor)
            self._outbox.post_with_fd(slab + frame, lease.fd)
            if self.closed:
                self._poller.call_soon(self._end_leases)
        elif parcel.units:
            self._outbox.post_bulk([*parcel.units, ((frame,), None)])
        else:
            self.post(frame)

    def send_control(self, message: object, fd: int | None = None) -> None:
        """Send plain data to a trusted peer, with a copy of `fd`, which stays the caller's."""
        body = pickle.dumps(message, 5)
        if fd is not None:
            self._outbox.post_with_fd(encode(frames.CONTROL, frames.HAS_FD, body=body), fd)
        elif len(body) <= 1 << 20:
            self.post(encode(frames.CONTROL, body=body))
        else:
            self.send_parcel(frames.CONTROL, 0, 0, 0, 0, b"", Parcel(body, None, ()))

    def close(self, reason: str = "closed by this side") -> None:
        """Close soon, dropping what is not yet written. For any thread."""
        self._poller.call_soon(partial(self.close_now, reason))

    def close_now(self, reason: str) -> None:
        """Close at once. Only under the reader role."""
        if self.closed:
            return
        self.closed = True
        self._outbox.close()
        if self.socket is not None:
            self._poller.unwatch(self.socket.fileno())
        self._release_descriptors()
        self._buffers = self._unfilled = None
        if self._slabs is not None:
            self._slabs.close()
        self._end_leases()
        self._on_close(self, reason)

    def abandon(self) -> None:
        """Close in a forked child, without telling the peer."""
        self.closed = True
        self._outbox.abandon()
        self._release_descriptors()

    def on_ready(self, events: int) -> None:
        try:
            if events & _OUT:
                self._outbox.drain()
                if events == _OUT:
                    return
            if self._chunk_left:
                self._read_chunk()
                return
            data, ancillary, flags, _ = self._receive(_READ_SIZE, _FD_SPACE, _CLOEXEC)
            if ancillary or flags & _TRUNCATED:
                self._keep_descriptors(ancillary)
            if not data:
                self.close_now("the peer closed the connection")
                return
            if self._partial:
                data = self._partial + data
            while True:
                whole, used = decode(data)
                for frame in whole:
                    if frame[0] >= REPLY and not frame[1] & TRANSPORT_FLAGS:
                        self._on_frame(self, frame, None)
                    else:
                        self._unpack(frame)
                    if self.closed:
                        return
                data = data[used:]
                if not (self._chunk_left and data):
                    break
                data = self._copy_chunk(data)
            self._partial = data
        except BlockingIOError:
            pass
        except OSError as error:
            self.close_now(str(error))
        except Exception as error:
            self.close_now(f"the peer sent a message that could not be read: {error!r}")

    def take_replies(self, events: int) -> bool:
        # Peek, deliver, then consume: wherever a signal interrupts this, nothing is lost.
        if events != _IN or self._partial or self._chunk_left:
            return False
        nested_waits = self._poller.nested_waits
        try:
            whole, used = decode(self._recv(_READ_SIZE, _PEEK))
        except (BlockingIOError, ConnectionError):
            return False
        for frame in whole:
            if frame[0] != REPLY or frame[1] & TRANSPORT_FLAGS:
                if frame[0] == frames.RELEASE and frame[3] and slab_pool().is_small:
                    continue
                return False
        for frame in whole:
            if frame[0] == REPLY:
                self._on_frame(self, frame, None)
            elif frame[2] in self._leases:
                self._leases.remove(frame[2])
                slab_pool().release_lazily(frame[2])
        if self._poller.nested_waits != nested_waits:
            return True  # A signal handler has read the socket since the peek.
        return used > 0 and len(self._recv(used)) == used

    def _unpack(self, frame: Frame) -> None:
        kind, flags, token, rank, slot, route, body = frame
        if kind == frames.SLAB:
            self._open_slab(body)
        elif kind == frames.RELEASE:
            if token in self._leases:
                self._leases.remove(token)
                slab_pool().release(token, bool(rank))
        elif kind == frames.BUFFERS:
            sizes = struct.unpack(f"<{len(body) // 8}Q", body)
            offsets, total = lay_out(sizes)
            self._unfilled = block = take_buffer(total)
            self._buffers = [block[at : at + n] for at, n in zip(offsets, sizes, strict=True)]
        elif kind == frames.CHUNK:
            if self._unfilled is None or token > len(self._unfilled):
                raise ProtocolError("the peer sent more bytes than it announced")
            self._chunk_left = token
        else:
            body, buffers = self._contents(flags, body)
            if kind == frames.CONTROL:
                fd = self._fds.popleft() if flags & frames.HAS_FD else None
                self._on_control(self, pickle.loads(body), fd)
            else:
                frame = (kind, flags & ~TRANSPORT_FLAGS, token, rank, slot, route, body)
                self._on_frame(self, frame, buffers)

    def _contents(self, flags: int, body: bytes) -> tuple[bytes, Buffers]:
        if flags & frames.BUFFERS_INLINE:
            body, parts = marshal.loads(body)
            return body, [memoryview(bytearray(part)) for part in parts]
        if not flags & frames.HAS_BUFFERS:
            return body, None
        buffers, self._buffers = self._buffers, None
        if buffers is None or self._unfilled is not None:
            raise ProtocolError("the peer sent a message without its buffers")
        if flags & frames.BODY_IS_BUFFER:
            body = bytes(buffers.pop())
        return body, buffers or None

    def _open_slab(self, descriptor: bytes) -> None:
        fd = self._fds.popleft()
        if fd == _NO_DESCRIPTOR:
            raise ConnectionError(
                "this process ran out of file descriptors; raise the limit with `ulimit -n`"
            )
        if self._slabs is None:
            self._slabs = SlabReader()
        self._buffers = self._slabs.open(descriptor, fd, self._release)

    def _release(self, lease: int, reusable: bool) -> None:
        self.post(encode(frames.RELEASE, token=lease, rank=reusable), True)

    def _end_leases(self) -> None:
        while self._leases:
            # The peer may outlive the connection and still read the slab.
            slab_pool().release(self._leases.pop(), False)

    def _read_chunk(self) -> None:
        assert self.socket is not None and self._unfilled is not None
        count = self.socket.recv_into(self._unfilled, self._chunk_left)
        if count:
            self._filled(count)
        else:
            self.close_now("the peer closed the connection in the middle of a message")

    def _copy_chunk(self, data: bytes) -> bytes:
        assert self._unfilled is not None
        count = min(len(data), self._chunk_left)
        self._unfilled[:count] = data[:count]
        self._filled(count)
        return data[count:]

    def _filled(self, count: int) -> None:
        assert self._unfilled is not None
        self._chunk_left -= count
        self._unfilled = self._unfilled[count:] if count < len(self._unfilled) else None

    def _keep_descriptors(self, ancillary: list[tuple[int, int, bytes]]) -> None:
        fds = [fd for _, _, data in ancillary for (fd,) in struct.iter_unpack("i", data)]
        self._fds.extend(fds or [_NO_DESCRIPTOR])

    def _release_descriptors(self) -> None:
        if self.socket is not None:
            self.socket.close()
        while self._fds:
            fd = self._fds.pop()
            if fd != _NO_DESCRIPTOR:
                os.close(fd)
