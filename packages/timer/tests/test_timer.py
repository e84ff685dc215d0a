"""The timer in one process, on clocks that the tests move."""

import asyncio
import logging
import math
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch import timer
from monarch.timer import ExecutionTimer, _timer
from monarch.timer._samples import Samples


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    ExecutionTimer.reset()
    clock = Clock()
    monkeypatch.setattr(_timer, "perf_counter", clock)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    yield clock
    ExecutionTimer.reset()


@pytest.fixture
def gpu(monkeypatch):
    """Stand-ins for CUDA events, which finish when `done` passes their time."""

    class Event:
        now, done, waits = 0.0, -1.0, 0

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = Event.now

        def query(self):
            return self.at <= Event.done

        def synchronize(self):
            Event.waits += 1
            Event.done = max(Event.done, self.at)

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    return Event


def test_summary_includes_a_block_that_raised(clock):
    with ExecutionTimer.time():
        clock.now += 1
    with pytest.raises(ZeroDivisionError), ExecutionTimer.time():
        clock.now += 3
        raise ZeroDivisionError
    assert ExecutionTimer.summary() == {
        "default": {"count": 2, "mean_ms": 2000, "total_ms": 4000, "min_ms": 1000, "max_ms": 3000}
    }
    assert ExecutionTimer.get_latest_measurement() == 3000


def test_spans_nest_last_in_first_out(clock):
    ExecutionTimer.start("a")
    clock.now = 1
    ExecutionTimer.start("a")
    clock.now = 3
    ExecutionTimer.stop("a")
    assert ExecutionTimer.get_latest_measurement("a") == 2000
    ExecutionTimer.stop("a")
    assert ExecutionTimer.get_latest_measurement("a") == 3000
    with pytest.raises(AssertionError, match="No CPU start time found"):
        ExecutionTimer.stop("a")


def test_reset_forgets_open_spans():
    ExecutionTimer.start("a")
    with ExecutionTimer.time("b"):
        ExecutionTimer.reset()
    with pytest.raises(AssertionError, match="No CPU start time found"):
        ExecutionTimer.stop("a")
    assert ExecutionTimer.summary() == {}


def test_a_thread_closes_its_own_span_first(clock):
    ExecutionTimer.start("a")
    clock.now = 5
    other = threading.Thread(target=ExecutionTimer.start, args=("a",))
    other.start()
    other.join()
    clock.now = 6
    ExecutionTimer.stop("a")
    assert ExecutionTimer.get_latest_measurement("a") == 6000
    ExecutionTimer.stop("a")
    assert ExecutionTimer.get_latest_measurement("a") == 1000


def test_no_sample_is_lost_between_threads():
    def work():
        for _ in range(500):
            ExecutionTimer.start("a", use_cpu=True)
            ExecutionTimer.stop("a", use_cpu=True)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ExecutionTimer.summary()["a"]["count"] == 2000


async def test_interleaved_tasks_keep_their_own_start(clock):
    async def work():
        with ExecutionTimer.time("a"):
            clock.now += 1
            await asyncio.sleep(0)
            clock.now += 1

    await asyncio.gather(work(), work())
    assert ExecutionTimer.percentiles("a", [0, 100]) == {0: 3000, 100: 3000}


def test_warnings(caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            with ExecutionTimer.time("a"):
                pass
        assert ExecutionTimer.get_latest_measurement("b") == 0.0
    first, second = caplog.messages
    assert "CUDA not available" in first
    assert "No measurements found for 'b'" in second


def test_bad_percentile_requests():
    with ExecutionTimer.time("a"):
        pass
    with pytest.raises(KeyError, match=r"\['a'\]"):
        ExecutionTimer.percentiles("b")
    with pytest.raises(ValueError, match="between 0 and 100"):
        ExecutionTimer.percentiles("a", [101])


@given(st.lists(st.floats(1e-3, 1e7), min_size=1), st.integers(0, 100), st.integers(0, 9))
def test_merged_percentiles_are_near_the_exact_ones(values, percent, cut):
    left, right = Samples(), Samples()
    for index, value in enumerate(values):
        (left if index < cut else right).add(value)
    left.merge(right)
    exact = sorted(values)[max(math.ceil(percent * len(values) / 100), 1) - 1]
    assert left.percentile(percent) == pytest.approx(exact, rel=0.005)


def test_memory_does_not_follow_the_sample_count():
    samples = Samples()
    for index in range(50_000):
        samples.add(1 + index / 50_000)
    assert len(samples.buckets) < 100


def test_cuda_stop_never_waits_and_readers_do(gpu):
    for _ in range(3):
        with ExecutionTimer.time("a"):
            gpu.now += 2
    assert gpu.waits == 0
    assert ExecutionTimer.summary()["a"]["total_ms"] == 6


def test_finished_cuda_events_are_let_go_without_a_reader(gpu):
    gpu.done = math.inf
    for _ in range(10):
        with ExecutionTimer.time("a"):
            gpu.now += 1
    assert not _timer._state.series["a"].in_flight


def test_cpu_and_cuda_spans_of_one_name_are_separate(gpu, clock):
    ExecutionTimer.start("a")
    ExecutionTimer.start("a", use_cpu=True)
    gpu.now, clock.now = 7, 1
    ExecutionTimer.stop("a", use_cpu=True)
    ExecutionTimer.stop("a")
    assert ExecutionTimer.get_latest_measurement("a") == 7
    assert ExecutionTimer.summary()["a"]["total_ms"] == 1007
    with pytest.raises(AssertionError, match="No CUDA start time found"):
        ExecutionTimer.stop("a")


@pytest.mark.gpu
def test_real_cuda_events(monkeypatch):
    monkeypatch.undo()
    matrix = torch.ones(512, 512, device="cuda")
    with ExecutionTimer.time("a"):
        matrix @ matrix
    assert ExecutionTimer.get_latest_measurement("a") > 0


def test_functions_for_remote_under_upstream_paths(clock):
    from monarch.timer.execution_timer import get_execution_timer_summary, get_time_perfcounter
    from monarch.timer.remote_execution_timer import execution_timer_start

    execution_timer_start()
    clock.now = 2
    timer.execution_timer_stop()
    for value in timer.get_execution_timer_average_ms(), timer.get_latest_timer_measurement():
        assert (value.dtype, value.shape, value.item()) == (torch.float64, (), 2000)
    assert get_execution_timer_summary()["default"]["count"] == 1
    assert get_time_perfcounter().dtype == torch.float64
