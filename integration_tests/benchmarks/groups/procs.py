"""What procs cost to start and to keep."""

import statistics
import time
from pathlib import Path

from harness.model import Row, beats, check, memory_mib, under

spawn_8 = Row("spawn_8", "Spawn 8 procs, to first replies", "ms", [beats("torchmonarch", 5)], 3)
idle_memory = Row("idle_memory", "PSS of an idle proc", "MiB", [beats("torchmonarch", 4)], 1)
idle_cpu = Row("idle_cpu", "CPU use of an idle mesh of 8", "ms/s", [under(1, "ms/s")], 1)


def spawn_times(count):
    """Milliseconds from asking for procs to a reply from each, with the runtime already up."""
    from groups import on_monarch

    def once():
        start = time.perf_counter()
        procs, actors = on_monarch.spawn(count)
        check(actors.echo.call(1).get().values(), [1] * count)
        elapsed = time.perf_counter() - start
        procs.stop().get()
        return elapsed * 1e3

    once()
    while True:
        yield once()


@spawn_8.case("ours", "torchmonarch")
def _(effort):
    yield from spawn_times(8)


@spawn_8.case("ray")
def _(effort):
    from groups import on_ray

    check(on_ray.get(on_ray.spawn()[0].echo.remote(1)), 1)
    while True:
        start = time.perf_counter()
        actors = on_ray.spawn(8)
        check(on_ray.get([actor.echo.remote(1) for actor in actors]), [1] * 8)
        elapsed = time.perf_counter() - start
        for actor in actors:
            on_ray.kill(actor)
        yield elapsed * 1e3


@idle_memory.case("ours", "torchmonarch")
def _(effort):
    from groups import on_monarch

    pids = on_monarch.spawn(8)[1].pid.call().get().values()
    yield statistics.mean(memory_mib(pid, "Pss") for pid in pids)


@idle_memory.case("ray")
def _(effort):
    from groups import on_ray

    actors = on_ray.spawn(8)
    pids = on_ray.get([actor.pid.remote() for actor in actors])
    yield statistics.mean(memory_mib(pid, "Pss") for pid in pids)


@idle_cpu.case("ours")
def _(effort):
    import psutil

    from groups import on_monarch

    pids = on_monarch.spawn(8)[1].pid.call().get().values()
    time.sleep(0.5)
    tree = [process.pid for process in [psutil.Process(), *psutil.Process().children(True)]]
    check(set(pids) - set(tree), set())
    # The main thread is left out: it is the one doing the measuring.
    files = [path for pid in tree for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    files.remove(Path(f"/proc/{tree[0]}/task/{tree[0]}/schedstat"))

    def used():
        return sum(int(path.read_text().split()[0]) for path in files) / 1e6

    seconds, before = effort(5, least=1), used()
    time.sleep(seconds)
    yield (used() - before) / seconds
