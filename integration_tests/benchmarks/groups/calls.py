"""Small calls on one host."""

from harness.model import Row, beats, check, micros, timings, within

from groups import floors

# "core" is ours with no plugin installed.
MONARCHS = ("ours", "core", "torchmonarch")
COMMON = [beats("torchmonarch", 8), within("core", 1.05)]

round_trip = Row(
    "round_trip",
    "Call round trip",
    "µs",
    [*COMMON, beats("Ray Compiled Graph"), within("socket and pickle", 2.5)],
)
pipelined = Row("pipelined", "1,000 pipelined calls", "calls/s", COMMON)
call_8 = Row("call_8", "One call to 8 procs", "µs", COMMON)


def echo_on(count):
    from groups import on_monarch

    return on_monarch.fastest_echo(on_monarch.this_host().spawn_procs(per_host={"gpus": count}))


@round_trip.case(*MONARCHS)
def _(effort):
    echo = echo_on(1)
    yield from micros(lambda i: check(echo.call_one(i).get(), i), effort(1000))


@round_trip.case("ray")
def _(effort):
    from groups import on_ray

    (actor,) = on_ray.spawn()
    yield from micros(lambda i: check(on_ray.get(actor.echo.remote(i)), i), effort(500))


@round_trip.case("Ray Compiled Graph", system="ray", spins=True)
def _(effort):
    from ray.dag import InputNode

    from groups import on_ray

    (actor,) = on_ray.spawn()
    with InputNode() as argument:
        graph = actor.echo.bind(argument).experimental_compile()
    yield from micros(lambda i: check(on_ray.get(graph.execute(i)), i), effort(1000))


@round_trip.case("socket and pickle", system="floor")
def _(effort):
    sockets = [floors.echo_socket()]
    yield from micros(lambda i: floors.round_trip(sockets, i), effort(1000))


def rates(burst, count):
    expected = list(range(count))
    return (count / seconds for seconds in timings(lambda _: check(burst(expected), expected), 2))


@pipelined.case(*MONARCHS)
def _(effort):
    echo = echo_on(1)

    def burst(values):
        return [future.get() for future in [echo.call_one(value) for value in values]]

    yield from rates(burst, effort(1000))


@pipelined.case("ray")
def _(effort):
    from groups import on_ray

    (actor,) = on_ray.spawn()
    yield from rates(lambda values: on_ray.get(list(map(actor.echo.remote, values))), effort(1000))


@call_8.case(*MONARCHS)
def _(effort):
    echo = echo_on(8)
    yield from micros(lambda i: check(echo.call(i).get().values(), [i] * 8), effort(200))


@call_8.case("ray")
def _(effort):
    from groups import on_ray

    actors = on_ray.spawn(8)

    def call(i):
        check(on_ray.get([actor.echo.remote(i) for actor in actors]), [i] * 8)

    yield from micros(call, effort(100))


@call_8.case("socket and pickle", system="floor")
def _(effort):
    sockets = [floors.echo_socket() for _ in range(8)]
    yield from micros(lambda i: floors.round_trip(sockets, i), effort(200))
