"""The timer, the trace and the debugger on tensor workers."""

import json
import time

import pytest
import torch

import monarch
from monarch.actor import Actor, current_rank, endpoint, this_host
from monarch.timer import ExecutionTimer, _timer, mesh_summary


class Timed(Actor):
    @endpoint
    def step(self):
        """Record one span of 1 s, or 5 s on rank 1, on a clock of our own."""
        _timer.perf_counter = iter([0, 5 if current_rank().rank == 1 else 1]).__next__
        with ExecutionTimer.time("step", use_cpu=True):
            pass
        _timer.perf_counter = time.perf_counter


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"gpus": 3})


def test_the_summary_names_the_slowest_rank(procs, patience):
    actors = procs.spawn("timed", Timed)
    actors.step.call().get(patience)
    for mesh in procs, actors:
        step = mesh_summary(mesh, timeout=patience)["step"]
        assert (step.count, step.max_ms, step.slowest_coords) == (3, 5000, {"gpus": 1})
        assert step.p50_ms == pytest.approx(1000, rel=0.005)
        assert "slowest is rank 1 (gpus=1)" in str(step)
    with pytest.raises(TypeError, match="proc, actor or device mesh"):
        mesh_summary(this_host())


def test_timers_in_remote_functions(procs, patience):
    start, stop = (
        monarch.remote(f"monarch.timer.remote_execution_timer.{name}", propagate="inspect")
        for name in ("execution_timer_start", "execution_timer_stop")
    )
    with procs.activate():
        device_mesh = monarch.get_active_mesh()
        start("ops", use_cpu=True)
        torch.ones(4).sum()
        stop("ops", use_cpu=True)
    for mesh in procs, device_mesh:
        assert mesh_summary(mesh, timeout=patience)["ops"].count == 3


def test_the_trace_holds_each_ranks_tensor_commands(procs, tmp_path, patience):
    with procs.activate():
        x = torch.ones(4).cos()
        with monarch.trace(tmp_path / "run.json", timeout=patience):
            x.sin()
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if "aten.sin" in event["name"]}) == 3
    assert not any("aten.cos" in event["name"] for event in events)
    tails, heads = ([event["id"] for event in events if event["ph"] == ph] for ph in "sf")
    assert tails and tails == heads


def test_a_remote_function_takes_the_terminal_one_rank_at_a_time(run_script):
    done = run_script(
        """
        import torch, monarch
        from monarch.actor import this_host

        @monarch.remote(propagate=lambda x: x.clone())
        def look(x):
            import pdb; pdb.set_trace()
            return x.clone()

        procs = this_host().spawn_procs({"gpus": 2})
        with procs.activate():
            y = look(procs.rank_tensor("gpus") + 70).reduce("gpus")
            print("sum", monarch.inspect(y).item())
        """,
        stdin="p x.item()\nc\n" * 2,
    )
    for expected in "(Pdb) 70", "(Pdb) 71", "sum 141":
        assert expected in done.stdout
