"""A process that owns regions, for the transfer tests. It evaluates what its parent sends."""

import mmap
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import weakref

import monarch.transport as transport

PATIENCE = 60


class Owner:
    def __init__(self, tcp=False):
        self._tcp = tcp
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._door, their_door = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, their_door:
            fds = theirs.fileno(), their_door.fileno()
            command = [sys.executable, __file__, *map(str, fds)]
            self.process = subprocess.Popen(command, pass_fds=fds)
        self._link.settimeout(PATIENCE)
        self.peer = transport.Peer(self._connect)

    def _connect(self, timeout):
        if self._tcp:
            listener, address = transport.listen("tcp://127.0.0.1:0")
            with listener:
                near, far = transport.connect(address, PATIENCE), listener.accept()[0]
        else:
            near, far = socket.socketpair()
        with far:
            try:
                socket.send_fds(self._door, [b"."], [far.fileno()])
            except OSError:
                near.close()
                raise transport.TransferError("the owner has ended") from None
        return near

    def ask(self, expression, **names):
        self._link.send(pickle.dumps((expression, names)))
        return pickle.loads(self._link.recv(1 << 17))

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.peer.close()
        self.kill()
        self._link.close()
        self._door.close()


def content(size, seed=0):
    """Bytes with a prime period, so that no misplaced chunk matches."""
    block = random.Random(seed).randbytes(65537)
    return bytearray((block * (size // len(block) + 1))[:size])


memories = {}


def offer(*sizes, filled=64 << 20):
    """Expose blocks that end in `filled` bytes of content, after zeros that cost no memory."""
    blocks = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for size in sizes]
    for seed, block in enumerate(blocks):
        start = max(len(block) - filled, 0)
        block[start:] = content(len(block) - start, seed)
    region = transport.expose([transport.span_of(block) for block in blocks])
    memories[region.key] = weakref.ref(blocks[0])
    return region


def offer_file(path):
    with open(path, "r+b") as file:
        return transport.expose([transport.span_of(mmap.mmap(file.fileno(), 0))])


def accept(door):
    while fds := socket.recv_fds(door, 1, 1)[1]:
        transport.serve_transfers(socket.socket(fileno=fds[0]))


if __name__ == "__main__":
    link, door = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    threading.Thread(target=accept, args=(door,), daemon=True).start()
    while message := link.recv(1 << 17):
        expression, names = pickle.loads(message)
        link.send(pickle.dumps(eval(expression, {**globals(), **names})))
