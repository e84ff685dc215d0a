"""What the machine can do with nothing in the way: plain sockets and memcpy."""

import os
import pickle
import socket
import subprocess
import sys

from harness.model import bandwidth, check

HERE, THERE = "10.99.0.1", "10.99.0.2"


def echo_socket(tcp=False):
    """A socket whose other end is a process that unpickles each message and sends it back."""
    if tcp:
        with socket.create_server(("127.0.0.1", 0)) as server:
            ours = socket.create_connection(server.getsockname())
            theirs = server.accept()[0]
        for end in (ours, theirs):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    else:
        ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        while data := theirs.recv(4096):
            theirs.sendall(pickle.dumps(pickle.loads(data)))
        os._exit(0)
    theirs.close()
    return ours


def round_trip(sockets, value):
    data = pickle.dumps(("echo", value))
    for sock in sockets:
        sock.sendall(data)
    for sock in sockets:
        check(pickle.loads(sock.recv(4096))[1], value)


def memcpy(nbytes, count):
    import numpy

    source, target = numpy.ones(nbytes // 4, "float32"), numpy.ones(nbytes // 4, "float32")

    def copy(i):
        source[-1] = i
        numpy.copyto(target, source)
        check(target[-1], i)

    return bandwidth(copy, count, nbytes)


def start_in_second_namespace(command, **options):
    """Run `command` on a host at THERE, joined to ours at HERE by a veth pair."""
    script = (
        f"echo; read go; ip addr add {THERE}/24 dev there; ip link set there up; "
        'ip link set lo up; echo; exec "$@" >&2'
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    child = subprocess.Popen(
        ["unshare", "-n", "sh", "-c", script, "sh", *command], **pipes, **options
    )
    child.stdout.readline()
    for step in (
        f"link add here type veth peer name there netns {child.pid}",
        f"addr add {HERE}/24 dev here",
        "link set here up",
    ):
        subprocess.run(["ip", *step.split()], check=True)
    child.stdin.write(b"\n")
    child.stdout.readline()
    return child


def tcp_stream(nbytes, count, across_namespaces=False):
    """Read `nbytes` from another process, over one TCP connection, into warm memory."""
    with socket.create_server(("", 0)) as server:
        address = [HERE if across_namespaces else "127.0.0.1", str(server.getsockname()[1])]
        start = start_in_second_namespace if across_namespaces else subprocess.Popen
        start([sys.executable, "-m", "groups.floors", *address, str(nbytes)])
        sock = server.accept()[0]
    target = bytearray(b"x" * nbytes)

    def read(i):
        sock.sendall(bytes([i % 256]))
        check((sock.recv_into(target, nbytes, socket.MSG_WAITALL), target[-1]), (nbytes, i % 256))

    return bandwidth(read, count, nbytes)


if __name__ == "__main__":
    source = bytearray(b"x" * int(sys.argv[3]))
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as reader:
        reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while mark := reader.recv(1):
            source[-1] = mark[0]
            reader.sendall(source)
