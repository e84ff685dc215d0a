"""Real processes fail in every way we know, and somebody is always told."""

import asyncio
import ctypes
import os
import queue
import resource
import signal
import sys
import threading
import time

import pytest

import monarch
import monarch.actor
from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    DeadlockError,
    ProcEvent,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    proc_mesh,
    this_host,
    this_proc,
)


class Worker(Actor):
    def __init__(self, name="worker", events=None, broken_rank=None):
        if current_rank().rank == broken_rank:
            raise ValueError("cannot start")
        self.name, self.events, self.count = name, events, 0

    @endpoint
    def bump(self):
        self.count += 1
        return self.count

    @endpoint
    def run(self, function, *args):
        return function(self, *args)

    def __cleanup__(self, error):
        if self.events is not None:
            self.events.send((self.name, error and str(error)))


class AsyncWorker(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(self, *args)

    @concurrent_endpoint
    async def run_freely(self, function, *args):
        return await function(self, *args)


class Parent(Worker):
    def __init__(self, events, verdict):
        super().__init__("parent", events)
        self.verdict = verdict
        self.children = this_host().spawn_procs({"n": 2}).spawn("child", Worker, "child", events)

    def __supervise__(self, failure):
        self.events.send(("supervise", failure.crashed_ranks))
        return self.verdict(failure)


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    """The failures that reach the client. A test must take every one."""
    from monarch._core.runtime.client import stop_children

    reported = queue.SimpleQueue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", reported.put)
    yield reported
    stop_children()
    assert reported.empty(), reported.get()


def workers(count=2, *args, **kwargs):
    return this_host().spawn_procs({"n": count}).spawn("worker", Worker, *args, **kwargs)


def kill(actor):
    print("last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def segfault(actor):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def die_leaving_a_child(actor):
    if ctypes.CDLL(None).fork() == 0:  # Python's fork would close our sockets in the child.
        signal.pause()
    os._exit(5)


@pytest.mark.parametrize(
    ("how", "says"),
    [
        (kill, r"(?s)SIGKILL.*last words"),
        (segfault, "SIGSEGV"),
        (lambda actor: os._exit(3), "exited with non-zero code 3"),
        (lambda actor: sys.exit(4), "SystemExit: 4"),
        (die_leaving_a_child, "exited with non-zero code 5"),
        (lambda actor: context().actor_instance.abort("enough"), "abort.*enough"),
    ],
)
def test_a_death_fails_its_calls_is_reported_once_and_can_be_restarted(how, says, faults):
    actors = workers()
    assert actors.bump.call().get().values() == [1, 1]
    victim = actors.slice(n=1)
    fatal, queued = victim.run.call_one(how), victim.bump.call_one()
    for future in (fatal, queued):
        with pytest.raises(SupervisionError, match=says):
            future.get()
    with pytest.raises(SupervisionError, match="and all its descendants have failed"):
        actors.bump.call().get()
    failure = faults.get()
    assert (failure.mesh, failure.crashed_ranks) == (actors, [1])
    assert "actor worker (Worker) at rank 1" in failure.report()
    assert "crashed_ranks=[1]" in str(failure)
    assert actors.slice(n=0).bump.call_one().get() == 3

    actors.restart().get()
    assert actors.bump.call().get().values() == [4, 1]


def test_a_restart_straight_after_a_kill_replaces_the_rank(faults, monkeypatch, patience):
    monkeypatch.setattr("monarch._core.supervision.owned._FENCE_PATIENCE", patience)
    actors = workers()
    actors.bump.call().get()
    os.kill(actors.slice(n=1).run.call_one(lambda actor: os.getpid()).get(), signal.SIGKILL)
    actors.restart().get()
    assert actors.bump.call().get().values() == [2, 1]
    assert faults.get().crashed_ranks == [1]
    actors.restart().get()
    assert actors.bump.call().get().values() == [3, 2]

    first, second = actors.run.call(lambda actor: os.getpid()).get().values()
    os.kill(first, signal.SIGKILL)
    assert faults.get().crashed_ranks == [0]
    os.kill(second, signal.SIGKILL)
    actors.restart().get()
    assert actors.bump.call().get().values() == [1, 1]
    assert faults.get().crashed_ranks == [1]


def test_a_raising_constructor(faults):
    actors = workers(broken_rank=0)
    assert actors.initialized.get() is None
    with pytest.raises(SupervisionError, match="ValueError: cannot start"):
        actors.bump.call().get()
    assert "__init__" in faults.get().report()
    with pytest.raises(SupervisionError, match="cannot start"):
        actors.restart().get()
    assert faults.get().crashed_ranks == [0]


def test_a_raising_broadcast_fails_the_actor_and_cleanup_hears_why(faults):
    events, received = Channel.open()
    actor = workers(1, "one", events)
    actor.run.broadcast(lambda actor: 1 / 0)
    assert received.recv().get() == ("one", "division by zero")
    assert "ZeroDivisionError" in faults.get().report()


def test_a_proc_with_no_actor_is_reported_through_its_mesh(faults):
    procs = this_host().spawn_procs(bootstrap=lambda: os._exit(9), name="doomed")
    with pytest.raises(SupervisionError, match="code 9"):
        procs.initialized.get()
    assert faults.get().mesh is procs


def test_restart_reruns_the_bootstrap_and_keeps_references_alive(faults):
    procs = this_host().spawn_procs({"n": 2}, lambda: os.environ.update(BOOTED=str(os.getpid())))
    actors, neighbours = procs.spawn("worker", Worker, "original"), procs.spawn("other", Worker)
    holder = workers(1)
    holder.run.call_one(lambda self, peers: setattr(self, "peers", peers), actors).get()

    def bump_peers(self):
        return self.peers.bump.call().get().values()

    assert holder.run.call_one(bump_peers).get() == [1, 1]
    actors.slice(n=0).run.broadcast(kill)
    assert {faults.get().mesh_name.split("-")[0] for _ in range(2)} == {"worker", "other"}
    with pytest.raises(ActorError, match="SIGKILL"):
        holder.run.call_one(lambda self: self.peers.slice(n=0).bump.call_one().get()).get()
    actors.slice(n=0).bump.broadcast()  # For the old incarnation, so it must vanish.
    actors.slice(n=0).bump.call_one().exception()

    actors.restart().get()
    assert holder.run.call_one(bump_peers).get() == [1, 2]
    state = actors.run.call(lambda self: (self.name, os.environ["BOOTED"] == str(os.getpid())))
    assert state.get().values() == [("original", True)] * 2
    with pytest.raises(SupervisionError, match="SIGKILL"):
        neighbours.bump.call().get()
    neighbours.restart()
    assert neighbours.slice(n=0).bump.call_one().get() == 1


def test_a_supervisor_restarts_its_child():
    def restart(failure):
        failure.mesh.restart().get()
        return True

    events, received = Channel.open()
    parent = this_host().spawn_procs().spawn("parent", Parent, events, restart)
    parent.run.broadcast(lambda self: self.children.slice(n=1).run.broadcast(kill))
    assert received.recv().get() == ("supervise", [1])
    counts = parent.run.call_one(lambda self: self.children.bump.call().get().values())
    assert counts.get() == [1, 1]
    parent.stop().get()
    assert [received.recv().get()[0] for _ in range(3)][-1] == "parent"


@pytest.mark.parametrize("verdict", [lambda failure: False, lambda failure: 1 / 0])
def test_an_unhandled_failure_climbs_the_tree(verdict, faults):
    events, received = Channel.open()
    parent = this_host().spawn_procs().spawn("parent", Parent, events, verdict)
    parent.run.broadcast(lambda self: self.children.slice(n=1).run.broadcast(kill))
    failure = faults.get()
    assert failure.mesh is parent
    assert "actor child (Worker) at rank 1" in failure.report() and "SIGKILL" in failure.report()
    assert received.recv().get() == ("supervise", [1])


def test_an_orderly_stop_finishes_the_running_message_and_drops_the_rest():
    def hold(self, entered):
        port, released = Channel.open()
        entered.send(port)
        return released.recv().get()

    events, received = Channel.open()
    actor = workers(1, "one", events)
    running, queued = actor.run.call_one(hold, events), actor.bump.call_one()
    release = received.recv().get()
    stopped = actor.stop("enough")
    release.send("finished")
    assert (running.get(), stopped.get(), actor.stop().get()) == ("finished", None, None)
    with pytest.raises(SupervisionError, match=r"has status: stopped \(enough\)"):
        queued.get()
    assert received.recv().get() == ("one", None)


def test_a_stuck_cleanup_is_abandoned():
    class Stuck(Worker):
        def __cleanup__(self, error):
            threading.Event().wait()

    with monarch.configured(cleanup_timeout="100ms"):
        actor = this_host().spawn_procs().spawn("stuck", Stuck)
    actor.bump.call_one().get()
    actor.stop().get()
    assert isinstance(actor.bump.call_one().exception(), SupervisionError)


def test_undeliverable_messages_go_to_the_senders_hook(faults):
    class Forgiving(Worker):
        def _handle_undeliverable_message(self, envelope):
            self.events.send(envelope.error_msg())
            return True

    events, received = Channel.open()
    procs = this_host().spawn_procs()
    stopped = this_proc().spawn("stopped", Worker)
    stopped.stop().get()
    closed = Channel.open()[0]
    forgiving = procs.spawn("forgiving", Forgiving, "forgiving", events)
    forgiving.run.broadcast(lambda self: stopped.bump.broadcast())
    assert "stopped" in received.recv().get()
    forgiving.run.broadcast(lambda self: closed.send(1))
    assert "receiver is gone" in received.recv().get()
    forgiving.stop().get()
    procs.spawn("strict", Worker).run.broadcast(lambda self: closed.send(1))
    assert "undeliverable message" in faults.get().report()


async def test_the_classic_monitor(faults):
    procs = await proc_mesh(gpus=2)
    monitor = await procs.monitor()
    with pytest.raises(RuntimeError, match="already registered a monitor"):
        await procs.monitor()
    actors = await procs.spawn("worker", Worker)
    with pytest.raises(SupervisionError, match="supervision error:.*not in a healthy state"):
        await actors.slice(gpus=1).run.call(kill)
    event = await anext(monitor)
    assert isinstance(event, ProcEvent.Crashed) and event[0] == 1 and "SIGKILL" in event[1]
    await asyncio.to_thread(faults.get)
    await procs.stop()
    assert [type(event) async for event in monitor] == [ProcEvent.Stopped]


@pytest.fixture
def watchful():
    with monarch.configured(deadlock_timeout="50ms"):
        return this_host().spawn_procs({"n": 2})


def test_an_actor_that_waits_for_itself_is_told_and_lives(watchful):
    actor = watchful.slice(n=0).spawn("loner", Worker)
    with pytest.raises(ActorError, match=r"loner\.run \(rank 0\) waits for.*broadcast") as caught:
        actor.run.call_one(lambda self: actor.bump.call_one().get()).get()
    assert isinstance(caught.value.exception, DeadlockError)
    assert actor.bump.call_one().get() == 2


def test_a_cycle_names_its_endpoints(watchful):
    ping = watchful.slice(n=0).spawn("ping", AsyncWorker)
    pong = watchful.slice(n=1).spawn("pong", Worker)

    async def nothing(self):
        return "free"

    async def there(self):
        return await asyncio.gather(pong.run.call(lambda self: ping.run.call_one(nothing).get()))

    with pytest.raises(ActorError, match="Deadlock") as caught:
        ping.run.call_one(there).get()
    assert "ping.run (rank 0)" in str(caught.value) and "pong.run (rank 1)" in str(caught.value)
    assert ping.run_freely.call_one(there).get()[0].values() == ["free"]


def test_slow_is_not_dead(watchful):
    def hold_the_gil(self):
        ctypes.PyDLL(None).usleep(700_000)
        return "alive"

    waiter, slow = (watchful.slice(n=n).spawn("worker", Worker) for n in range(2))
    relayed = waiter.run.call_one(lambda self: slow.run.call_one(hold_the_gil).get())
    assert relayed.get() == "alive"


@pytest.mark.slow
def test_a_minute_with_the_gil_held_is_not_a_death():
    assert workers(1).run.call_one(lambda self: ctypes.PyDLL(None).sleep(60)).get() == 0


@pytest.mark.slow
def test_a_message_over_two_gibibytes():
    size = (2 << 30) + 5
    echoed = workers(1).run.call_one(lambda self, data: data, b"\x07" * size).get()
    assert (len(echoed), echoed[-1]) == (size, 7)


def test_a_message_over_the_limit_is_refused():
    actor = workers(1)
    with (
        monarch.configured(codec_max_frame_length=1 << 20),
        pytest.raises(ValueError, match="limit"),
    ):
        actor.run.call_one(len, bytes(2 << 20))


def test_a_fast_sender_is_held_back(monkeypatch):
    from monarch._core.runtime import link
    from monarch.actor.extension import local_actors

    def consume(self, data):
        time.sleep(0.001)  # Slower than the sender, which is the point.
        self.count = max(self.count, local_actors()[0][2])

    monkeypatch.setattr(link, "STALL_SECONDS", 120)
    actor = workers(1)
    with monarch.configured(max_pending_bytes=1 << 20):
        for _ in range(200):
            actor.run.broadcast(consume, bytes(100_000))
    assert actor.run.call_one(lambda self: self.count).get() <= 12


def test_actors_that_flood_each_other_do_not_deadlock():
    def flood(self, peers):
        from monarch._core.runtime import link

        link.STALL_SECONDS = 0.05
        peer = peers.slice(n=1 - current_rank().rank)
        for _ in range(20):
            peer.run.broadcast(lambda self, data: None, bytes(200_000))
        return "sent"

    with monarch.configured(max_pending_bytes=1 << 19):
        actors = workers()
    assert actors.run.call(flood, actors).get().values() == ["sent"] * 2


def test_running_out_of_descriptors_is_an_error_that_says_so():
    def starve(self, peer):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            error = peer.bump.call_one().exception()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return str(error), peer.bump.call_one().get()

    actors = workers()
    error, count = actors.slice(n=0).run.call_one(starve, actors.slice(n=1)).get()
    assert "ulimit -n" in error and count == 1
