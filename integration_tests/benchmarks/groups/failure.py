"""How soon a death is noticed and mended, and whether memory stays flat."""

import os
import signal
import time

from harness.model import PATIENCE, Row, beats, check, memory_mib, under

from groups.procs import spawn_times

FLAT = [under(5, "MiB")]

kill = Row("kill", "SIGKILL to error", "ms", [under(100, "ms"), beats("torchmonarch", 20)], 2)
restart = Row(
    "restart", "SIGKILL to a restarted rank", "ms", [beats("torchmonarch spawning one")], 3
)
leak_calls = Row("leak_calls", "Memory growth, a million calls", "MiB", FLAT, 1)
leak_spawns = Row("leak_spawns", "Memory growth, 200 spawns and stops", "MiB", FLAT, 1)


def kill_during(pid, wait, error_name):
    """Kill `pid`, check that `wait()` raises the right error, and return when the kill was."""
    time.sleep(0.1)  # The call is under way.
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    try:
        wait()
    except Exception as error:
        check(type(error).__name__, error_name)
        return start
    raise AssertionError("a call to a dead process succeeded")


def kill_monarch(actor):
    import monarch.actor

    monarch.actor.unhandled_fault_hook = lambda failure: None
    pid, call = actor.pid.call_one().get(), actor.hang.call_one()
    return kill_during(pid, lambda: call.get(timeout=PATIENCE), "SupervisionError")


@kill.case("ours", "torchmonarch")
def _(effort):
    from groups import on_monarch

    while True:
        start = kill_monarch(on_monarch.spawn()[1])
        yield (time.perf_counter() - start) * 1e3


@kill.case("ray")
def _(effort):
    from groups import on_ray

    while True:
        (actor,) = on_ray.spawn()
        pid, call = on_ray.get(actor.pid.remote()), actor.hang.remote()
        start = kill_during(pid, lambda call=call: on_ray.get(call), "ActorDiedError")
        yield (time.perf_counter() - start) * 1e3


@restart.case("ours")
def _(effort):
    from groups import on_monarch

    actor = on_monarch.spawn()[1]
    while True:
        start = kill_monarch(actor)
        actor.restart().get()
        check(actor.echo.call_one(1).get(), 1)
        yield (time.perf_counter() - start) * 1e3


@restart.case("torchmonarch spawning one", system="torchmonarch")
def _(effort):
    yield from spawn_times(1)


def growth(work, count):
    """How much this process and all below it grow over `count` runs of `work`, once warm."""
    import psutil

    def total():
        work()  # Whatever the last run let go of has been freed by the end of another.
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(memory_mib(process.pid, "Rss") for process in tree)

    for _ in range(count // 10):
        work()
    before = total()
    for _ in range(count):
        work()
    return total() - before


@leak_calls.case("ours")
def _(effort):
    from groups import on_monarch

    echo, values = on_monarch.spawn()[1].echo, list(range(1000))

    def burst():
        check([future.get() for future in list(map(echo.call_one, values))], values)

    yield growth(burst, effort(1000))


@leak_spawns.case("ours")
def _(effort):
    cycles = spawn_times(2)
    yield growth(lambda: next(cycles), effort(200))
