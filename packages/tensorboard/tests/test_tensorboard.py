"""Event files, read back by TensorBoard's own reader."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import monarch
from monarch.actor import this_host
from monarch.tensorboard import Tensorboard


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"gpus": 2})


def events(path):
    return EventAccumulator(str(path), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def scalars(path, name):
    return [(event.step, event.value) for event in events(path).Scalars(name)]


def test_scalars_and_histograms(procs, tmp_path):
    board = Tensorboard(procs.slice(gpus=1), tmp_path)
    plain = torch.tensor([2.5], requires_grad=True)
    with procs.activate():
        value = procs.rank_tensor("gpus").float()
        for step in range(3):
            board.log("rank plus step", value, step)
            value += 1
        board.log("plain", 1.5, 0)
        board.log("plain", plain, 1)
        board.log_histogram("weights", torch.tensor([1, 2, 3, torch.nan]).requires_grad_(), 4)
    board.flush()
    assert scalars(tmp_path, "rank plus step") == [(0, 1), (1, 2), (2, 3)]
    assert scalars(tmp_path, "plain") == [(0, 1.5), (1, 2.5)]
    [histogram] = events(tmp_path).Histograms("weights")
    assert (histogram.step, histogram.histogram_value.sum) == (4, 6)
    assert scalars(tmp_path, "weights/not_finite") == [(4, 1)]
    board.close()
    board.close()
    with pytest.raises(RuntimeError, match="closed"):
        board.log("plain", 1, 2)


def test_each_rank_of_a_larger_coordinator_is_a_run(procs, tmp_path):
    with Tensorboard(procs, tmp_path) as board, procs.activate():
        board.log("rank", procs.rank_tensor("gpus"), 0)
    assert [scalars(tmp_path / run, "rank") for run in ("", "rank_1")] == [[(0, 0)], [(0, 1)]]


def test_a_tensor_on_another_stream(procs, tmp_path):
    with Tensorboard(procs.slice(gpus=0), tmp_path) as board, procs.activate():
        with monarch.Stream("side").activate():
            value = torch.ones(())
        board.log("side", value, 0)
    assert scalars(tmp_path, "side") == [(0, 1)]


def test_mistakes_are_named(procs, tmp_path):
    first = procs.slice(gpus=0)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write TensorBoard events to .*file/run"):
        Tensorboard(first, tmp_path / "file/run")
    with pytest.raises(RuntimeError, match="manifold"):
        Tensorboard(first, "manifold://bucket")
    with Tensorboard(first, tmp_path) as board:
        with pytest.raises(ValueError, match="one number"):
            board.log("many", [1, 2], 0)
        with pytest.raises(TypeError, match="numeric"):
            board.log("text", "1", 0)
        with procs.slice(gpus=1).activate():
            board.log("elsewhere", torch.ones(()), 0)
        with pytest.raises(RuntimeError, match="1 of 1 values were not written"):
            board.flush()


def test_nothing_is_lost_when_procs_stop_or_the_program_ends(run_script, tmp_path):
    run_script("""
        import torch
        from monarch.actor import this_host
        from monarch.tensorboard import Tensorboard

        for ending in "stop", "exit":
            procs = this_host().spawn_procs({"gpus": 1})
            board = Tensorboard(procs, ending)
            with procs.activate():
                for step in range(200):
                    board.log("step", torch.ones(()) * step, step)
            if ending == "stop":
                procs.stop().get()
    """)
    for ending in "stop", "exit":
        assert scalars(tmp_path / ending, "step") == [(step, step) for step in range(200)]
