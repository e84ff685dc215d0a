"""Several hosts, each a worker process reached over TCP."""

import time

from harness.model import MIB, PATIENCE, Row, Target, beats, check, micros, millis, reaches, within

from groups import floors, payloads

tcp_call = Row("tcp_round_trip", "Call round trip over TCP", "µs", [beats("torchmonarch", 4)])
tcp_tensor = Row("tcp_tensor", "64 MiB tensor over TCP", "GB/s", [reaches("plain socket", 0.6)], 5)
call_256 = Row("call_256", "One call to 256 procs on 32 hosts", "ms", [Target("all answer")], 3)
broadcast = Row(
    "broadcast_256", "Controller CPU a broadcast, 256 procs", "µs", [within("8 procs", 3)], 3
)


@tcp_call.case("ours", "torchmonarch", needs_network=True)
def _(effort):
    from groups import on_monarch

    with on_monarch.tcp_hosts(1) as hosts:
        echo = on_monarch.fastest_echo(hosts.spawn_procs(per_host={"gpus": 1}))
        yield from micros(lambda i: check(echo.call_one(i).get(), i), effort(1000))


@tcp_call.case("socket and pickle", system="floor")
def _(effort):
    sockets = [floors.echo_socket(tcp=True)]
    yield from micros(lambda i: floors.round_trip(sockets, i), effort(1000))


@tcp_tensor.case("ours", needs_network=True)
def _(effort):
    import torch  # noqa: F401

    from groups import on_monarch

    with on_monarch.tcp_hosts(1) as hosts:
        ends = hosts.spawn_procs(per_host={"gpus": 1}).spawn("echo", on_monarch.Echo).ends
        yield from payloads.sending(lambda t: ends.call_one(t).get(), 64 * MIB, effort(6))


@tcp_tensor.case("plain socket", system="floor", needs_network=True)
def _(effort):
    yield from floors.tcp_stream(64 * MIB, effort(6))


@call_256.case("ours", needs_network=True)
def _(effort):
    from groups import on_monarch

    with on_monarch.tcp_hosts(effort(32)) as hosts:
        actors = hosts.spawn_procs(per_host={"gpus": 8}).spawn("echo", on_monarch.Echo)

        def call(i):
            check(actors.echo.call(i).get(timeout=PATIENCE).values(), [i] * len(actors))

        yield from millis(call, effort(10))


def broadcast_costs(host_count, count):
    """CPU time of every thread of the controller, until its broadcasts have been handled."""
    from groups import on_monarch

    with on_monarch.tcp_hosts(host_count) as hosts:
        counters = hosts.spawn_procs(per_host={"gpus": 8}).spawn("counter", on_monarch.Counter)
        last = counters.slice(hosts=host_count - 1, gpus=7)
        sent = 0
        while True:
            check(counters.total.call().get(timeout=PATIENCE).values(), [sent] * len(counters))
            start = time.process_time()
            for _ in range(count):
                counters.add.broadcast()
            sent += count
            check(last.total.call_one().get(timeout=PATIENCE), sent)
            cost = (time.process_time() - start) / count
            check(counters.total.call().get(timeout=PATIENCE).values(), [sent] * len(counters))
            if sent > count:  # The first round warms up.
                yield cost * 1e6


@broadcast.case("ours", needs_network=True)
def _(effort):
    yield from broadcast_costs(effort(32), effort(200))


@broadcast.case("8 procs", system="ours", needs_network=True)
def _(effort):
    yield from broadcast_costs(1, effort(200))
