"""A cluster without sockets, threads or clocks, which runs the real routing code.

Every link is a FIFO queue. A seeded scheduler picks which one moves next, so any interleaving
that the network allows can happen. Only the agents' links, the broker and the actors are models.
"""

import itertools
import marshal
import random
from collections import defaultdict, deque
from functools import partial
from threading import RLock
from types import SimpleNamespace

from monarch._core.actors import casting
from monarch._core.casts.inbound import Receiver
from monarch._core.casts.sender import Sender
from monarch._core.casts.switchboard import Switchboard
from monarch._core.meshes.placement import Placement
from monarch._core.runtime import wire
from monarch._core.runtime.link import Link, Loss
from monarch._core.shape import Shape
from monarch.transport import REPLY

CLIENT = ("home", "client")
ROUTE = marshal.dumps(("actors", "method"))


class Network:
    """It is also every process's poller. Long timers fire only when nothing else can happen."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sent = defaultdict(int)
        self._queues = {}
        self._ready = []
        self._slow = deque()
        self._names = itertools.count()

    def post(self, channel, action):
        self.sent[channel] += 1
        if channel not in self._queues:
            self._queues[channel] = deque()
            self._ready.append(channel)
        self._queues[channel].append(action)

    def call_soon(self, action):
        self.post(next(self._names), action)

    def call_later(self, delay, action):
        (self._slow.append if delay > 0.02 else self.call_soon)(action)

    def step(self):
        ready = self._ready
        if not ready:
            return False
        at = self.random.randrange(len(ready))
        channel = ready[at]
        action = self._queues[channel].popleft()
        if not self._queues[channel]:
            del self._queues[channel]
            ready[at] = ready[-1]
            ready.pop()
        action()
        return True

    def tick(self):
        """Let the next long timer fire."""
        if self._slow:
            self._slow.popleft()()

    def settle(self):
        while self.step() or self._slow:
            if not self._ready:
                self.tick()


class Agent:
    """What `Switchboard` needs of a session."""

    def __init__(self, cluster, host):
        self.cluster, self.host, self.poller, self.broker = cluster, host, cluster.net, self
        self.members, self.member_handlers = {}, {}
        self.host_handlers = {"tell": lambda _, name, message: self.members[name].send(message)}
        self.alive = True
        self.casts = Switchboard(self)

    def setting(self, key, default):
        return default

    def find(self, address, found, refuse):
        member = self.members[address[1]]
        found(member) if member.death is None else refuse(*member.death)

    def send(self, host, message, if_linked=False):
        if self.alive:
            self.poller.post((self.host, host), partial(self._arrive, host, message, if_linked))

    def tell(self, address, message):
        self.send(address[0], ("tell", address[1], message))

    def lose(self, host):
        if self.alive:
            self.casts.host_lost(host, f"{host} was lost", False)

    def _arrive(self, host, message, if_linked):
        peer = self.cluster.agents[host]
        if peer.alive and self.alive and {self.host, host} not in self.cluster.partitions:
            peer.host_handlers[message[0]](self.host, *message[1:])
        elif not if_linked:
            self.lose(host)


class Member:
    def __init__(self, agent, name):
        self.agent, self.address = agent, (agent.host, name)
        self.life, self.death, self.restarted_by = (self.address, 0), None, frozenset()
        agent.members[name] = self

    def send(self, message):
        self.agent.poller.post((self, "down"), partial(self._if_alive, self.receive, message))

    def tell_agent(self, message):
        handle = partial(self.agent.member_handlers[message[0]], self)
        self.agent.poller.post((self, "up"), partial(self._if_alive, handle, *message[1:]))

    def _if_alive(self, function, *args):
        if self.death is None:
            function(*args)


class Echo(Member):
    """A proc that is no more than an answer to each cast, for meshes of great size."""

    received = 0

    def receive(self, message):
        if message[0] == "cast":
            _, stream, _, number, wants, _, frame, _ = message
            self.received += 1
            if wants:
                self.tell_agent(("cast_answer", stream, number, (frame[3], 1, 0, frame[6], ())))


class Process(Member):
    """What the casting code needs of a runtime, with one actor that logs and echoes its calls."""

    def __init__(self, agent, name):
        super().__init__(agent, name)
        self.log, self.unread, self.is_busy, self.heard_of = [], [], False, set()
        self.poller, self.tokens = agent.poller, itertools.count(1)
        self.supervisor = SimpleNamespace(lock=RLock(), owned={})
        self._handlers = {}
        self.control = SimpleNamespace(
            on=self._handlers.__setitem__, send=self.tell_agent, open=int
        )
        self.links = SimpleNamespace(open={}, to=self._link_to, own=None)
        self.casts, self.receiver = Sender(self), Receiver(self)

    def receive(self, message):
        self._handlers[message[0]](*message[1:])

    def dispatch(self, link, frame, buffers):
        if frame[0] == wire.CALL:
            self.unread.append((link, frame))
            if not self.is_busy:
                self.work()
        elif frame[0] == wire.SYNC:
            link.send(REPLY, 0, frame[2])
        elif frame[0] == wire.FORWARDED_REPLY:
            self.casts.on_direct_reply((REPLY, *frame[1:]), buffers)
        else:
            self.receiver.on_frame(link, frame, buffers)

    def work(self):
        while self.unread:
            link, (_, flags, token, _, _, _, body) = self.unread.pop(0)
            self.log.append(int(body))
            link.processed(len(body))
            if not flags & wire.ONE_WAY:
                link.send(REPLY, 0, token, 0, 0, b"", body)

    def hear_of(self, dead):
        if dead in self.heard_of and dead.agent.members[dead.address[1]] is not dead:
            return  # A link that the restart has superseded.
        self.heard_of.add(dead)
        loss = Loss(*dead.death)
        self.casts.on_death(dead.address, loss)
        if link := self.links.open.pop(dead.address, None):
            link.end(loss)

    def _link_to(self, address):
        if address not in self.links.open:
            peer = self.agent.cluster.agents[address[0]].members[address[1]]
            near, far = Link(address, self.dispatch), Link(self.address, peer.dispatch)
            near.send, far.send = partial(peer._carry, far), partial(self._carry, near)
            self.links.open[address] = near
            peer.links.open.setdefault(self.address, far)
            if peer.death is not None:
                self.poller.call_soon(partial(self.hear_of, peer))
        return self.links.open[address]

    def _carry(self, link, kind, flags=0, token=0, rank=0, slot=0, route=b"", body=b"", _=None):
        frame = (kind, flags, token, rank, slot, route, body)
        self.poller.post(link, partial(self._if_alive, link.on_frame, None, frame, None))


class Outcomes(dict):
    """A sink that keeps each rank's first outcome: a body or a `Loss`."""

    def deliver(self, rank, frame, buffers):
        self.setdefault(rank, frame[6])

    def lose(self, rank, loss):
        self.setdefault(rank, loss)


class Cluster:
    def __init__(self, monkeypatch, hosts, per_host, seed=0, proc=Process):
        self.net = Network(seed)
        self.partitions = []
        names = tuple(f"tcp://node{index}:26600#0a1b2c3d.{index}" for index in range(hosts))
        self.placement = Placement("procs", "procs", names, per_host)
        self.shape = Shape.of({"hosts": hosts, "gpus": per_host})
        self.agents = {name: Agent(self, name) for name in (CLIENT[0], *names)}
        self.client = Process(self.agents[CLIENT[0]], CLIENT[1])
        addresses = map(self.placement.address, range(hosts * per_host))
        self.procs = [proc(self.agents[host], name) for host, name in addresses]
        monkeypatch.setattr(casting, "current_runtime", lambda: self.client)

    def cast(self, shape, body, sink=None):
        casting.cast(self.placement.destinations(shape), wire.CALL, ROUTE, (0, body, None), sink)
        return sink

    def kill_proc(self, proc):
        if proc.death is None:
            proc.death = ("killed", False)
            self.net.post((proc.agent.host, CLIENT[0]), partial(self.client.hear_of, proc))
            proc.agent.casts.member_died(proc)

    def restart(self, rank):
        old = self.procs[rank]
        self.client.hear_of(old)
        self.procs[rank] = Process(old.agent, old.address[1])
        self.procs[rank].restarted_by = frozenset({self.client.life})

    def kill_host(self, host):
        agent = self.agents[host]
        agent.alive = False
        for proc in agent.members.values():
            self.kill_proc(proc)
        for other in self.agents.values():
            self.net.call_soon(partial(other.lose, host))

    def partition(self, one, other):
        self.partitions.append({one, other})
        self.net.call_soon(partial(self.agents[one].lose, other))
        self.net.call_soon(partial(self.agents[other].lose, one))
