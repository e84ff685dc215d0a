"""Spawning actors and calling them."""

import asyncio
import functools
import gc
import os
import threading
import weakref

import pytest

import monarch
from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    as_endpoint,
    concurrent_endpoint,
    context,
    current_rank,
    current_size,
    default_bootstrap_cmd,
    endpoint,
    get_or_spawn_controller,
    local_proc_mesh,
    proc_mesh,
    send,
    this_host,
    this_proc,
)


class Counter(Actor):
    def __init__(self, start=0):
        self.value = start
        self.log = []

    @endpoint
    def add(self, amount=1):
        self.value += amount
        return self.value

    @endpoint
    def record(self, item):
        self.log.append(item)

    @endpoint
    def recorded(self):
        return self.log

    @endpoint
    def run(self, function, *args):
        return function(*args)

    def plain(self, x):
        return x * 2


class AsyncCounter(Actor):
    def __init__(self):
        asyncio.get_running_loop()
        self.log = []
        self.gate = asyncio.Event()

    @endpoint
    async def slow_record(self, item):
        self.log.append(("start", item))
        await asyncio.sleep(0)
        self.log.append(("end", item))

    @concurrent_endpoint
    async def wait(self):
        await self.gate.wait()
        return "opened"

    @endpoint
    async def wait_in_turn(self):
        await self.gate.wait()
        return "opened"

    @endpoint
    async def open(self):
        self.gate.set()
        return self.log

    @endpoint
    async def run(self, function, *args):
        return await function(*args)


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"a": 2, "b": 2})


@pytest.fixture(params=["processes", "in-process"])
def anywhere(request, procs):
    if request.param == "processes":
        return procs
    return local_proc_mesh(hosts=2, gpus=2).rename(hosts="a", gpus="b")


def test_each_adverb(anywhere):
    actors = anywhere.spawn("counter", Counter, 10)
    assert actors.add.call(1).get().values() == [11] * 4
    assert actors.slice(a=1, b=0).add.call_one(amount=5).get() == 16
    assert actors.add.broadcast(100) is None
    assert sorted(future.get() for future in actors.add.stream(0)) == [111, 111, 111, 116]
    assert Accumulator(actors.add, 0, int.__add__).accumulate(0).get() == 449
    assert actors.add.choose(0).get() in (111, 116)


async def test_adverbs_under_asyncio(anywhere):
    actors = await anywhere.spawn("counter", Counter)
    assert [value async for value in actors.add.stream()] == [1] * 4
    first, second = await asyncio.gather(actors.add.call(), actors.add.call())
    assert (first.values(), second.values()) == ([2] * 4, [3] * 4)


def test_ranks_are_within_the_called_view(anywhere):
    def where():
        return dict(current_rank()), current_size(), context().actor_instance.rank.rank

    actors = anywhere.spawn("counter", Counter)
    assert actors.slice(a=1).run.call(where).get().values() == [
        ({"b": 0}, {"b": 2}, 2),
        ({"b": 1}, {"b": 2}, 3),
    ]
    assert actors.slice(a=0, b=1).run.call_one(where).get() == ({}, {}, 1)
    assert (current_rank().rank, current_size()) == (0, {})


def test_order_holds_across_adverbs_slices_and_sizes(procs):
    actors = procs.spawn("counter", Counter)
    one = actors.slice(a=0, b=1)
    ways = [actors.record.broadcast, one.record.call_one, actors.slice(b=1).record.call]
    for i in range(300):
        ways[i % 3]((i, bytes(200_000 if i % 7 == 0 else 1)))
    assert [i for i, _ in one.recorded.call_one().get()] == list(range(300))


def test_async_messages_run_one_at_a_time_unless_concurrent(procs):
    actor = procs.slice(a=0, b=0).spawn("async", AsyncCounter)
    waiting = actor.wait.call_one()
    actor.slow_record.broadcast(1)
    actor.slow_record.broadcast(2)
    assert actor.open.call_one().get() == [("start", 1), ("end", 1), ("start", 2), ("end", 2)]
    assert waiting.get() == "opened"


def test_classic_meshes_and_the_setting_interleave():
    with monarch.configured(interleave_async_endpoints=True):
        configured = this_proc().spawn("async", AsyncCounter)
    for actor in (configured, local_proc_mesh(gpus=1).get().spawn("async", AsyncCounter).get()):
        waiting = actor.wait_in_turn.call_one()
        actor.open.broadcast()
        assert waiting.get() == "opened"


def test_an_async_actor_can_use_timers_sockets_and_threads(procs):
    async def work():
        async def echo(reader, writer):
            writer.write(await reader.readline())
            writer.close()

        await asyncio.sleep(0.01)
        async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"hi\n")
            line = await reader.readline()
            writer.close()
        return line, await asyncio.to_thread(lambda: current_rank().rank)

    actors = procs.slice(a=0).spawn("async", AsyncCounter)
    assert actors.run.call(work).get().values() == [(b"hi\n", 0), (b"hi\n", 1)]


def test_a_sync_actor_has_one_thread_and_no_loop(procs):
    def thread():
        assert asyncio.run(asyncio.sleep(0, "ran")) == "ran"
        return threading.get_ident(), threading.current_thread() is threading.main_thread()

    actor = procs.slice(a=0, b=0).spawn("counter", Counter)
    first, second = (actor.run.call_one(thread).get() for _ in range(2))
    assert first == second and not first[1]


def test_actors_spawn_and_pass_meshes(procs):
    def delegate(peers):
        inner = this_host().spawn_procs({"n": 2}).spawn("inner", Counter, 7)
        beside = this_proc().spawn("beside", Counter)
        assert beside.run.call_one(os.getpid).get() == os.getpid()
        return inner, peers.add.call().get().values()

    parent = procs.slice(a=0, b=0).spawn("parent", Counter)
    inner, seen = parent.run.call_one(delegate, procs.spawn("peers", Counter)).get()
    assert (seen, inner.add.call().get().values()) == ([1] * 4, [8, 8])
    assert inner.initialized.get() is None
    with pytest.raises(NotImplementedError, match="requires an owned ActorMesh"):
        inner.stop()
    parent.stop().get()
    with pytest.raises(SupervisionError, match="stopped"):
        inner.add.call().get()


def test_arguments_are_copied_at_the_call():
    actor = this_proc().spawn("counter", Counter)
    item = [bytearray(100_000)]
    actor.record.broadcast(item)
    item[0][0] = 1
    assert actor.recorded.call_one().get()[0][0][0] == 0


def test_arguments_and_results_are_freed_without_the_collector():
    class Thing:
        pass

    def keep_weakly(thing):
        os.seen = weakref.ref(thing)
        return thing

    actor = this_proc().spawn("counter", Counter)
    gc.disable()
    try:
        result = weakref.ref(actor.run.call_one(keep_weakly, Thing()).get())
        assert actor.run.call_one(lambda: vars(os).pop("seen")() is None).get()
        assert result() is None
    finally:
        gc.enable()


def test_a_remote_error_shows_the_users_line_only(procs):
    def fail():
        if current_rank().rank == 2:
            raise KeyError("missing")

    actors = procs.spawn("counter", Counter)
    with pytest.raises(ActorError) as caught:
        actors.run.call(fail).get()
    text = str(caught.value)
    assert "Actor call counter.run failed." in text and "rank 2" in text
    assert 'raise KeyError("missing")' in text and "_core" not in text
    assert isinstance(caught.value.exception, KeyError)
    assert [f.exception() is None for f in actors.run.stream(fail)].count(False) == 1


def test_awkward_exceptions_and_results_leave_the_actor_alive(procs):
    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def throw(make):
        raise make()

    actor = procs.slice(a=0, b=0).spawn("counter", Counter)
    with pytest.raises(ActorError, match="NeedsTwo: 1 and 2") as caught:
        actor.run.call_one(throw, lambda: NeedsTwo(1, 2)).get()
    assert type(caught.value.exception).__name__ == "NeedsTwo"
    with pytest.raises(ActorError, match="ValueError: <unlocked"):
        actor.run.call_one(throw, lambda: ValueError(threading.Lock())).get()
    with pytest.raises(ActorError, match=r"result\['lock'\].* cannot be pickled"):
        actor.run.call_one(lambda: {"lock": threading.Lock()}).get()
    assert actor.add.call_one().get() == 1


def test_mistakes_are_explained_at_the_call_site(procs):
    actors = procs.spawn("counter", Counter)
    with pytest.raises(ValueError, match=r"call_one requires exactly 1 actor.*slice\(a=0, b=0\)"):
        actors.add.call_one()
    with pytest.raises(TypeError, match="too many positional"):
        actors.add.call(1, 2)
    with pytest.raises(TypeError, match=r"item\[1\].* cannot be pickled"):
        actors.record.call(item=[0, threading.Lock()])
    with pytest.raises(RuntimeError, match="is not annotated as an endpoint"):
        actors.plain.call(1)
    with pytest.raises(AttributeError, match="Did you mean 'record'"):
        actors.recrod  # noqa: B018
    with pytest.raises(TypeError, match=r"add\.call"):
        actors.add(1)
    with pytest.raises(ValueError, match="must subclass"):
        procs.spawn("x", dict)
    with pytest.raises(TypeError, match="unexpected keyword"):
        procs.spawn("x", Counter, begin=1)
    assert as_endpoint(actors.plain).call(4).get().values() == [8] * 4


def test_endpoints_win_over_mesh_members(procs):
    def passthrough(method):
        return functools.wraps(method)(lambda *args: method(*args))

    class Clashing(Actor):
        get = endpoint(lambda self: "get")
        stop = endpoint(lambda self: "stop")
        sizes = passthrough(endpoint(lambda self: "sizes"))

    actor = procs.spawn("clash", Clashing).slice(a=0, b=0)
    assert actor.get() is actor
    names = ["get", "stop", "sizes"]
    assert [getattr(actor, name).call_one().get() for name in names] == names


def test_ports(procs):
    actors = procs.spawn("counter", Counter)
    port, receiver = Channel[int].open()
    with pytest.raises(TimeoutError):
        receiver.recv().get(timeout=0.01)
    actors.slice(a=0, b=0).run.broadcast(lambda: [port.send(i) for i in range(50)])
    assert [receiver.recv().get() for _ in range(50)] == list(range(50))
    port.send("exception", KeyError("classic"))
    with pytest.raises(KeyError, match="classic"):
        receiver.recv().get()

    port, ranked = Channel.open_ranked()
    send(actors.slice(a=1).add, (3,), {}, port)
    assert sorted(ranked.recv().get() for _ in range(2)) == [(0, 3), (1, 3)]

    once, _receiver = Channel.open(once=True)
    once.send(1)
    with pytest.raises(ValueError, match="already used"):
        once.send(2)


async def test_a_cancelled_receive_swallows_nothing():
    port, receiver = Channel.open()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(receiver.recv(), 0.01)
    task = asyncio.ensure_future(receiver.recv())
    await asyncio.sleep(0)
    task.cancel()
    port.send("kept")
    await asyncio.wait([task])
    assert await receiver.recv() == "kept"


async def test_a_dropped_receive_swallows_nothing():
    port, receiver = Channel.open()
    receiver.recv()
    await asyncio.wait([receiver.recv()], timeout=0.01)
    port.send("kept")
    assert await receiver.recv() == "kept"

    heard = asyncio.Queue()
    receiver.recv().add_done_callback(heard.put_nowait)
    port.send("for the callback")
    assert (await heard.get()).result() == "for the callback"


def test_explicit_response_ports(procs):
    class Later(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, helper=None):
            if helper is None:
                self.port = port
            else:
                helper.run.broadcast(port.send, "from the helper")

        @endpoint
        def answer(self, error):
            self.port.exception(error)

        @endpoint(explicit_response_port=True)
        def forget(self, port):
            pass

    actor = procs.slice(a=0, b=0).spawn("later", Later)
    asked = actor.ask.call_one()
    actor.answer.broadcast(KeyError("as is"))
    assert isinstance(asked.exception(), KeyError)
    helper = procs.slice(a=1, b=1).spawn("helper", Counter)
    assert actor.ask.call_one(helper).get() == "from the helper"
    with pytest.raises(ActorError, match="without an answer"):
        actor.forget.call_one().get()
    unanswered = actor.ask.call_one()
    actor.stop().get()
    assert isinstance(unanswered.exception(), SupervisionError)


def test_one_controller_serves_the_whole_program(procs):
    def use():
        return get_or_spawn_controller("shared", Counter, 1000).get().add.call_one().get()

    get_or_spawn_controller("shared", Counter, 0).get()
    assert sorted(procs.spawn("user", Counter).run.call(use).get().values()) == [1, 2, 3, 4]


def test_bootstrap_and_environment():
    async def bootstrap():
        os.environ["SEEN_RANK"] = str(current_rank().rank)

    def read():
        return os.environ["SEEN_RANK"], os.environ["EARLY"]

    def command(point):
        return default_bootstrap_cmd().with_env({"EARLY": f"e{point.rank}"})

    meshes = {
        ("e0", "e1"): this_host().spawn_procs({"n": 2}, bootstrap, bootstrap_command=command),
        ("x", "x"): proc_mesh(gpus=2, env={"EARLY": "x"}, setup=bootstrap),
    }
    for early, procs in meshes.items():
        assert procs.initialized.get() is True
        seen = procs.spawn("reader", Counter).run.call(read).get().values()
        assert seen == list(zip("01", early, strict=True))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        this_host().spawn_procs(bootstrap=lambda: 1 / 0).initialized.get()


@pytest.mark.parametrize("size", [0, -1, 5000])
def test_impossible_mesh_sizes_are_refused(size):
    with pytest.raises(ValueError, match=str(size)):
        this_host().spawn_procs({"n": size})


async def test_stopping_procs():
    async with this_host().spawn_procs({"n": 2}) as procs:
        actors = procs.spawn("counter", Counter)
        copy = await actors.slice(n=0).run.call_one(lambda: procs)
        for unowned in (procs.slice(n=0), copy):
            with pytest.raises(ValueError, match="ProcMesh is not owned"):
                unowned.stop()
    await procs.stop()
    with pytest.raises(RuntimeError, match="`ProcMesh` has already been stopped"):
        procs.spawn("late", Counter)
    with pytest.raises(SupervisionError, match="has status: stopped"):
        await actors.add.call()
