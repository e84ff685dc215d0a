"""Several hosts on one machine, made of Linux namespaces, with partitions on demand.

    with Network(3) as net:           # skips the test, with the reason, without root
        h0, h1, h2 = net.hosts        # named h0.., at 10.77.0.10.. and fd77::10..
        h1.start(["sshd", "-D"])      # a Popen; `h0.run(...)` waits; `h0.command(...)` is argv
        net.partition(h1, h2)
        net.heal(h1, h2)

Each host has its own network, host name, mounts and /etc/hosts, and no route out. With
`Network(1, bridge=False)` it has only a loopback interface.

The namespaces have no names, so runs cannot collide. Each lives as long as a keeper process,
which kills everything on its host when its stdin closes, as it does when the test run dies.
"""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

_NOWHERE = "02:00:00:00:de:ad"
_TOOL_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def _tool(name):
    return shutil.which(name, path=_TOOL_PATH)


@functools.cache
def why_unavailable():
    """Return why this machine cannot make hosts, or None if it can."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    for name in ("ip", "nsenter", "unshare", "mount"):
        if _tool(name) is None:
            return f"`{name}` is not installed (packages iproute2 and util-linux)"
    probe = (
        '"$0" link add br0 type bridge && "$0" link add v0 type veth peer name v1 && '
        '"$1" --bind /etc/hosts /etc/hosts'
    )
    done = subprocess.run(
        [_tool("unshare"), "-num", "sh", "-c", probe, _tool("ip"), _tool("mount")],
        capture_output=True,
        text=True,
    )
    return f"cannot make namespaces: {done.stderr.strip()}" if done.returncode else None


class Host:
    def __init__(self, index, hosts_file):
        self.name = f"h{index}"
        self.ip = f"10.77.0.{10 + index}"
        self.ipv6 = f"fd77::{10 + index}"
        self.device = "br0" if index == 0 else "eth0"
        self._started = []
        self._keeper = subprocess.Popen(
            [_tool("unshare"), "-num", sys.executable, "-IS", __file__, self.name, hosts_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._keeper.pid

    def command(self, argv=(), cwd=None):
        """Return the command line that runs `argv` on this host, without a process between."""
        directory = f"--wd={cwd or os.getcwd()}"
        return [_tool("nsenter"), f"-t{self.pid}", "-n", "-u", "-m", directory, *map(str, argv)]

    def run(self, argv, *, cwd=None, check=True, timeout=120, **options):
        """Run `argv` to its end, and return the `CompletedProcess` with its output as text."""
        command = self.command(argv, cwd)
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        if check and done.returncode:
            raise AssertionError(
                f"{argv} on {self.name} exited with {done.returncode}\n{done.stdout}{done.stderr}"
            )
        return done

    def start(self, argv, *, cwd=None, **options):
        """Start `argv` and return its `Popen`. It is killed with the network."""
        self._started.append(subprocess.Popen(self.command(argv, cwd), **options))
        return self._started[-1]

    def pids(self):
        """Return the living processes of this host."""
        return _neighbours(self.pid)

    def configure(self, *commands):
        """Run `ip` commands."""
        self.run([_tool("ip"), "-batch", "-"], input="\n".join(commands) + "\n")

    def _close(self):
        self._keeper.communicate()
        for process in self._started:
            process.kill()
            with process:
                pass  # Closes its pipes and reaps it.


class Network:
    """`count` hosts on one bridge. Use it in a `with` block."""

    def __init__(self, count, *, bridge=True):
        self.hosts = []
        self.has_ipv6 = os.path.exists("/proc/net/if_inet6")
        self._count = count
        self._bridge = bridge

    def __enter__(self):
        if reason := why_unavailable():
            import pytest

            pytest.skip(reason)
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        while self.hosts:
            self.hosts.pop()._close()

    def partition(self, one, other):
        """Drop, in silence, every IPv4 packet between two hosts."""
        for host, peer in ((one, other), (other, one)):
            host.configure(
                f"neigh replace {peer.ip} lladdr {_NOWHERE} dev {host.device} nud permanent"
            )

    def heal(self, one, other):
        for host, peer in ((one, other), (other, one)):
            host.configure(f"neigh del {peer.ip} dev {host.device}")

    def _build(self):
        with tempfile.NamedTemporaryFile("w", prefix="hosts-") as file:
            file.write("127.0.0.1 localhost\n::1 ip6-localhost\n")
            for index in range(self._count):
                address = f"10.77.0.{10 + index}" if self._bridge else "127.0.0.1"
                file.write(f"{address} h{index}\n")
            file.flush()
            os.chmod(file.name, 0o644)
            for index in range(self._count):
                self.hosts.append(Host(index, file.name))
            for host in self.hosts:
                assert host._keeper.stdout.readline() == b"ready\n", f"{host.name} did not start"
        if not self._bridge:
            return
        hub, *others = self.hosts
        # A fixed address, or the bridge would take a new one with each port.
        hub.configure("link add br0 address 02:00:00:00:00:10 type bridge")
        for host in others:
            hub.configure(
                f"link add to-{host.name} type veth peer name eth0 netns {host.pid}",
                f"link set to-{host.name} master br0 up",
            )
        for host in self.hosts:
            host.configure(f"addr add {host.ip}/24 dev {host.device}", f"link set {host.device} up")
            if self.has_ipv6:
                host.configure(f"addr add {host.ipv6}/64 dev {host.device} nodad")


def _neighbours(keeper):
    def namespace(pid):
        try:
            return os.readlink(f"/proc/{pid}/ns/net")
        except OSError:
            return None

    own = namespace(keeper)
    pids = [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]
    return [pid for pid in pids if own and pid != keeper and namespace(pid) == own]


def _keep(name, hosts_file):
    import socket

    # Run outside a namespace of its own, the loop below would kill the whole machine.
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        sys.exit("This file is started by Network, not by hand.")
    if any(device in ("eth0", "br0") for _, device in socket.if_nameindex()):
        sys.exit("This network namespace is not a new one.")
    socket.sethostname(name)
    subprocess.run([_tool("mount"), "--bind", hosts_file, "/etc/hosts"], check=True)
    subprocess.run([_tool("ip"), "link", "set", "lo", "up"], check=True)
    print("ready", flush=True)
    sys.stdin.read()
    while pids := _neighbours(os.getpid()):
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
        time.sleep(0.01)


if __name__ == "__main__":
    _keep(*sys.argv[1:])
