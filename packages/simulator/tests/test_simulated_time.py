"""Predicted times against closed forms, on the round numbers of fixtures/toy.toml."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import monarch
from monarch.simulator.profiling import TimingType

N = 1000
BYTES = 4 * N * N
PRODUCT = 2 * N**3 / 1e12
NEAR, NEAR_LATENCY, FAR, FAR_LATENCY = 1e10, 1e-6, 1e9, 1e-5


def matrix(**options):
    return torch.empty(N, N, **options)


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (lambda: matrix() @ matrix(), PRODUCT),
        (lambda: matrix(dtype=torch.bfloat16) @ matrix(dtype=torch.bfloat16), PRODUCT / 4),
        (lambda: matrix().addmm_(matrix(), matrix()), PRODUCT),
        (lambda: matrix() + matrix(), 3 * BYTES / 1e12),
        (lambda: matrix() + torch.empty(N).expand(N, N), (2 * BYTES + 4 * N) / 1e12),
        (lambda: matrix().zero_(), BYTES / 1e12),
        (lambda: F.embedding(torch.empty(2, dtype=torch.long), matrix()), (16 * N + 16) / 1e12),
        (lambda: matrix().t()[3:].unsqueeze(0), 0),
    ],
)
def test_an_op_costs_its_flops_or_its_bytes(simulate, work, seconds):
    simulator = simulate()
    work()
    assert simulator.report().seconds == approx(seconds)


def test_convolution_counts_only_the_gradients_that_are_needed(simulate):
    simulator = simulate()
    images, weight = torch.empty(8, 256, 34, 34), torch.empty(256, 256, 3, 3, requires_grad=True)
    out = F.conv2d(images, weight)
    torch.autograd.grad(out, weight, torch.empty_like(out))
    assert simulator.report().seconds == approx(2 * (2 * 8 * 256 * 256 * 9 * 32 * 32) / 1e12)


def test_the_default_hardware_gives_an_h100s_known_rates(simulate):
    simulator = simulate(hardware="h100")
    a = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
    a @ a
    first = simulator.report()
    assert 2 * 8192**3 / first.seconds == approx(800e12, rel=0.01)
    assert first.groups[0].flop_utilization == approx(800 / 989, rel=0.01)
    torch.empty(2**30, device="cuda").clone()
    assert 2 * 4 * 2**30 / simulator.report(since=first).seconds == approx(3.0e12, rel=0.01)


def test_tf32_is_used_when_the_program_allows_it(simulate):
    simulator = simulate(hardware="a100")
    a = torch.empty(8192, 8192, device="cuda")
    a @ a
    exact = simulator.report()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        a @ a
    finally:
        matmul.fp32_precision = before
    assert exact.seconds / simulator.report(since=exact).seconds == approx(156 / 19.5, rel=0.01)


def ring(ranks, latency, bandwidth):
    return (ranks - 1) * (latency + BYTES / ranks / bandwidth)


@pytest.mark.parametrize(
    ("collective", "seconds"),
    [
        (lambda: matrix().reduce("gpu"), 2 * ring(4, NEAR_LATENCY, NEAR)),
        (lambda: matrix().reduce_("host"), 2 * ring(2, FAR_LATENCY, FAR)),
        (lambda: torch.empty(N * N // 4).reduce("gpu", "stack"), ring(4, NEAR_LATENCY, NEAR)),
        (lambda: matrix().view(4, -1).reduce("gpu", scatter=True), ring(4, NEAR_LATENCY, NEAR)),
        (lambda: matrix().view(2, -1).reduce("host", "stack", True), ring(2, FAR_LATENCY, FAR)),
        # Four rings at once, one through each GPU's adapter.
        (lambda: matrix().reduce(()), 2 * (6 * NEAR_LATENCY + FAR_LATENCY + ring(8, 0, 4 * FAR))),
    ],
)
def test_a_collective_costs_a_ring_over_the_links_it_crosses(simulate, collective, seconds):
    simulator = simulate(2, 4)
    collective()
    (group,) = simulator.report().groups
    assert group.exposed_communication_seconds == approx(seconds)


def test_the_link_follows_the_ranks_not_the_name_of_the_dimension(simulate):
    simulator = simulate(2, 3)
    with simulator.mesh.flatten("all").split(all=("pair", "member"), member=2).activate():
        matrix().reduce("member")
    times = {g.ranks: g.exposed_communication_seconds for g in simulator.report().groups}
    assert times == {
        (0, 1, 4, 5): approx(2 * ring(2, NEAR_LATENCY, NEAR)),
        (2, 3): approx(2 * ring(2, FAR_LATENCY, FAR)),
    }


def test_a_collective_waits_only_for_its_own_group(simulate):
    simulator = simulate(2, 2)
    with simulator.mesh.slice(host=0, gpu=0).activate():
        matrix() @ matrix()
    with monarch.set_meta("shared"):
        matrix().reduce_("gpu")
    with simulator.mesh.slice(host=1).activate():
        matrix() @ matrix()
    report = simulator.report()
    assert report.seconds == approx(PRODUCT + 2 * ring(2, NEAR_LATENCY, NEAR))
    idle = {rank: group.idle_seconds for group in report.groups for rank in group.ranks}
    assert idle == approx({0: 0, 1: PRODUCT, 2: 0, 3: 0})


def test_to_mesh_pairs_dimensions_by_name_and_broadcasts(simulate):
    simulator = simulate(2, 2)
    matrix().slice_mesh(host=0).to_mesh(simulator.mesh.slice(host=1))
    sent = simulator.report()
    assert sent.seconds == approx(FAR_LATENCY + BYTES / FAR)
    matrix().slice_mesh(gpu=0).to_mesh(simulator.mesh)
    assert simulator.report(since=sent).seconds == approx(NEAR_LATENCY + BYTES / NEAR)


@pytest.mark.parametrize(("stages", "microbatches"), [(4, 1), (4, 8), (3, 5)])
def test_a_pipeline_has_the_textbook_bubble(simulate, stages, microbatches):
    simulator = simulate(stages, 2)
    simulator.runtime.set_custom_timing({TimingType.SEND_TENSOR: 0})
    meshes = [simulator.mesh.slice(host=stage) for stage in range(stages)]
    for _ in range(microbatches):
        x = None
        for mesh in meshes:
            with mesh.activate():
                x = matrix() if x is None else x.to_mesh(mesh)
                x = x @ x
    report = simulator.report()
    assert report.seconds == approx((microbatches + stages - 1) * PRODUCT)
    for group in report.groups:
        bubble = (stages - 1) / (microbatches + stages - 1)
        assert group.idle_seconds / report.seconds == approx(bubble)


@pytest.mark.parametrize("products", [1, 3])
def test_a_borrow_hides_communication_behind_compute(simulate, products):
    simulator = simulate(2, 1)
    network = monarch.Stream("network")
    gradient = matrix() @ matrix()
    alias, borrow = network.borrow(gradient, mutable=True)
    with network.activate():
        alias.reduce_("host")
    for _ in range(products):
        matrix() @ matrix()
    borrow.drop()
    gradient @ gradient
    transfer, hidden = 2 * ring(2, FAR_LATENCY, FAR), products * PRODUCT
    report = simulator.report()
    assert report.seconds == approx(2 * PRODUCT + max(transfer, hidden))
    assert report.groups[0].exposed_communication_seconds == approx(max(transfer - hidden, 0))


def test_to_mesh_crosses_streams(simulate):
    simulator = simulate(1, 2)
    side = monarch.Stream("side")
    second = simulator.mesh.slice(gpu=1)
    with second.activate():
        matrix() @ matrix()
    matrix().slice_mesh(gpu=0).to_mesh(second, side)
    assert simulator.report().seconds == approx(PRODUCT)


def test_a_collective_in_a_remote_function_is_priced_as_one(simulate):
    simulator = simulate(2, 2)
    all_reduce = monarch.remote(dist.all_reduce, propagate="inspect")
    all_reduce(matrix(), group=simulator.mesh.process_group(("host",)))
    assert simulator.report().seconds == approx(2 * ring(2, FAR_LATENCY, FAR))


def test_a_remote_function_is_not_run_and_the_report_says_so(simulate):
    def untouchable(x):
        raise AssertionError("the simulator ran a remote function")

    simulator = simulate()
    monarch.remote(untouchable, propagate=torch.empty_like)(matrix())
    report = simulator.report()
    assert report.seconds == approx(2 * BYTES / 1e12)
    assert "untouchable" in str(report)


def test_uploads_are_host_copies_and_the_engines_own_calls_are_not_flagged(simulate):
    simulator = simulate(hardware="h100")
    with monarch.no_mesh.activate():
        weight = torch.empty(10_000, 10_000, device="meta")
    monarch.distribute(weight, simulator.mesh)
    simulator.mesh.rank("gpu")
    torch.manual_seed(0)
    report = simulator.report()
    assert report.seconds == approx(4e8 / 50e9, rel=0.01)
    assert report.opaque_functions == ()


def test_a_compiled_function_costs_the_same_on_each_replay(simulate):
    simulator = simulate()
    square = monarch.compile(lambda x: x @ x @ x)
    x = matrix()
    for _ in range(4):
        x = square(x)
    report = simulator.report()
    assert report.seconds == approx(8 * PRODUCT)
    assert report.peak_memory_bytes == 3 * BYTES


def test_custom_timings_replace_the_hardware(simulate):
    simulator = simulate(1, 2)
    simulator._ctrl.simulator.runtime.set_custom_timing(
        {
            TimingType.CALL_FUNCTION: lambda command: 7000 if "mm" in command.op.name else 1000,
            TimingType.REDUCE: 100_000,
            TimingType.KERNEL_LAUNCH: 500,
        }
    )
    x = torch.ones(4, 4)
    (x @ x.view(4, 4)).reduce("gpu")
    assert simulator._ctrl.step() == approx((109_000e-9, 3 * 64 / 1e6))
    with pytest.raises(ValueError, match="REDUCE must be a number of nanoseconds"):
        simulator.runtime.set_custom_timing({TimingType.REDUCE: -1})


def test_a_failure_inside_the_simulator_surfaces_later(simulate):
    simulator = simulate()
    simulator.runtime.set_custom_timing({TimingType.CALL_FUNCTION: lambda command: 1 / 0})
    x = torch.ones(2)
    for read in (simulator.report, lambda: monarch.inspect(x)):
        with pytest.raises(monarch.tensor_engine.DeviceException, match="has an internal error"):
            read()


def test_the_controllers_clock_delays_commands(simulate, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("monarch.simulator._stream.backend.perf_counter", lambda: now[0])
    simulator = simulate(trace_mode="EVERYTHING")
    x = matrix()
    now[0] += 5
    x @ x
    assert simulator.report().seconds == approx(5 + PRODUCT)


blocks = st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 3), st.integers(1, 4))
actions = st.sampled_from(["mm", "host", "gpu", "all", "shift", "spread", "borrow", "free"])


def run_program(program, **options):
    with monarch.Simulator(3, 4, simulate_mode="simulate_with_report_only", **options) as simulator:
        side, kept = monarch.Stream("side"), []
        for action, (host, hosts, gpu, gpus) in program:
            block = {"host": slice(host, host + hosts), "gpu": slice(gpu, gpu + gpus)}
            mesh = simulator.mesh.slice(**block)
            with mesh.activate():
                x = torch.empty(100 * hosts, 100 * gpus)
                if action == "mm":
                    kept.append(x @ x.t())
                elif action == "shift":
                    corner = {name: slice(0, size) for name, size in mesh.sizes.items()}
                    kept.append(x.to_mesh(simulator.mesh.slice(**corner)))
                elif action == "spread":
                    kept.append(x.slice_mesh(host=0, gpu=0).to_mesh(simulator.mesh))
                elif action == "borrow":
                    alias, borrow = side.borrow(x)
                    with borrow, side.activate():
                        kept.append(alias.reduce("host"))
                elif action == "free":
                    del kept[:1]
                else:
                    kept.append(x.reduce(() if action == "all" else action))
        return simulator.report()


@settings(max_examples=40)
@given(st.lists(st.tuples(actions, blocks), min_size=3, max_size=12))
def test_grouped_ranks_give_exactly_the_ungrouped_results(program):
    grouped = run_program(2 * program, group_workers=True)
    assert grouped == run_program(2 * program, group_workers=False)


def test_a_large_cluster_keeps_one_record_for_each_behaviour(simulate):
    simulator = simulate(2048, 8)
    x = matrix().reduce("gpu").reduce("host")
    monarch.inspect(x, host=5, gpu=3)
    with simulator.mesh.slice(host=slice(0, 1024)).activate():
        matrix() @ matrix()
    x.reduce_("gpu")
    assert [len(record.ranks) for record in simulator._timeline.records.all()] == [8192, 8192]
