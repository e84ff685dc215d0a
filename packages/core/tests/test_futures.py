"""Futures behave like Python's, from any thread or loop."""

import asyncio
import concurrent.futures
import logging
import queue
import threading

import pytest

from monarch.actor import (
    Actor,
    Channel,
    Future,
    as_completed,
    endpoint,
    returns_future,
    this_host,
    wait,
)
from monarch.actor.extension import Promise


class Holder(Actor):
    """Holds a call until the caller answers on the port that it hands out."""

    def __init__(self):
        self.log = []

    @endpoint
    async def hold(self, entered):
        port, released = Channel.open()
        entered.send(port)
        try:
            return await released.recv()
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise

    @endpoint
    async def record(self, item):
        self.log.append(item)
        return self.log

    @endpoint
    async def fail(self):
        raise ValueError("nobody looked")


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"n": 2})


def hold(actor):
    port, entered = Channel.open()
    future = actor.hold.call_one(port)
    release = entered.recv().get()
    release.return_undeliverable = False
    return future, release


def test_many_waiters_on_threads_and_loops(procs):
    future, release = hold(procs.slice(n=0).spawn("holder", Holder))

    async def awaiting():
        return await future

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(future.get) for _ in range(4)]
        waits += [pool.submit(asyncio.run, awaiting()) for _ in range(4)]
        called = queue.SimpleQueue()
        future.add_done_callback(lambda done: called.put(done.get()))
        assert not future.done()
        release.send(7)
        assert [w.result() for w in waits] == [7] * 8
    assert (called.get(), future.get(), future.exception()) == (7, 7, None)


def test_threads_share_a_connection(procs):
    actor = procs.slice(n=0).spawn("holder", Holder)

    def chat(name):
        return [
            [x for x in actor.record.call_one((name, i)).get() if x[0] == name] for i in range(40)
        ]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for name, logs in enumerate(pool.map(chat, range(4))):
            assert logs[-1] == [(name, i) for i in range(40)]


def test_a_timeout_names_the_ranks_and_leaves_the_future_usable(procs):
    actors = procs.spawn("holder", Holder)
    port, entered = Channel.open_ranked()
    future = actors.hold.call(port)
    releases = dict(entered.recv().get() for _ in range(2))
    releases[0].send("a")
    actors.slice(n=0).record.call_one(None).get()
    with pytest.raises(TimeoutError, match=r"holder\.hold\(\) on rank 1\."):
        future.get(timeout=0.01)
    releases[1].send("b")
    assert future.get().values() == ["a", "b"]


def test_cancel_drops_a_queued_call_and_interrupts_a_running_one(procs):
    actor = procs.slice(n=0).spawn("holder", Holder)
    running, _release = hold(actor)
    queued = actor.record.call_one("dropped")
    assert queued.cancel() and running.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        running.get()
    after = actor.record.call_one("after")
    assert after.get() == ["cancelled", "after"]
    assert not after.cancel()


def test_wait_and_as_completed(procs):
    actors = procs.spawn("holder", Holder)
    (slow, release), (fast, release_fast) = hold(actors.slice(n=0)), hold(actors.slice(n=1))
    assert wait([slow, fast], timeout=0.01) == (set(), {slow, fast})
    release_fast.send(1)
    assert wait([slow, fast], return_when="FIRST_COMPLETED") == ({fast}, {slow})
    finishing = as_completed([slow, fast])
    assert next(finishing) is fast
    release.send(2)
    assert list(finishing) == [slow]


async def test_asyncio_functions(procs):
    actor = procs.slice(n=0).spawn("holder", Holder)
    held, release = await asyncio.to_thread(hold, actor)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(held, 0.01)
    with pytest.warns(UserWarning, match="active event loop"), pytest.raises(TimeoutError):
        held.get(timeout=0.01)
    release.send(3)
    assert await asyncio.wait([held]) == ({held}, set())
    assert await held.as_asyncio() == 3


def test_an_unread_error_is_logged(procs, caplog):
    actor = procs.slice(n=0).spawn("holder", Holder)
    with caplog.at_level(logging.ERROR, "monarch"):
        read, unread = actor.fail.call_one(), actor.fail.call_one()
        assert read.exception() is not None
        actor.record.call_one(None).get()
        del read
        assert "nobody looked" not in caplog.text
        del unread
    assert caplog.text.count("ValueError: nobody looked") == 1


def test_lazy_futures_run_once_when_waited_for():
    runs = []
    cancelled = threading.Event()

    async def body():
        runs.append(1)
        return "value"

    @returns_future
    async def forever(started):
        try:
            started.set_result(None)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    for future in (Future(body), Future(impl=body, requires_loop=False)):
        runs.clear()
        assert (future.get(), future.get(), runs) == ("value", "value", [1])
    assert Future(body, lambda: "blocking").get() == "blocking"

    started = Promise()
    future = forever(started)
    future.add_done_callback(lambda _: None)
    started.future.get()
    with pytest.raises(TimeoutError):
        future.get(timeout=0.01)
    assert cancelled.wait(120) and future.cancelled()


def test_signals_in_the_main_thread_lose_no_reply(run_script):
    done = run_script("""
        import signal
        from monarch.actor import Actor, endpoint, this_host

        class Echo(Actor):
            @endpoint
            def echo(self, x):
                return x

        class Tick(BaseException):
            pass

        actor = this_host().spawn_procs().spawn("echo", Echo)
        actor.echo.call_one(0).get()
        armed = False

        def tick(*_):
            global armed
            if armed:
                armed = False
                raise Tick

        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.00013)
        for i in range(3000):
            future = actor.echo.call_one(i)
            try:
                armed = True
                future.get()
                armed = False
            except Tick:
                pass
            assert future.get(timeout=100) == i
        signal.setitimer(signal.ITIMER_REAL, 0)

        # A handler may itself call an actor while the main thread waits for one.
        from monarch.actor import Channel
        port, receiver = Channel.open()
        signal.signal(signal.SIGALRM, lambda *_: port.send(actor.echo.call_one("nested").get()))
        future = receiver.recv()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(future.get(timeout=100))
    """)
    assert done.stdout == "nested\n"
