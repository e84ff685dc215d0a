"""Batches reach the workers once each, and a collective that was cut short gives no result."""

import threading
from types import SimpleNamespace

import pytest
import torch
from in_process import InProcessBackend

import monarch
from monarch import RemoteException, inspect
from monarch.actor.extension import Shape
from monarch.tensor_engine import connect
from monarch.tensor_engine._worker.environment import Placement
from monarch.tensor_engine._worker.messages import Lost
from monarch.tensor_engine._worker.network import Network
from monarch.tensor_engine._worker.poison import Poisoned


@pytest.fixture
def mesh():
    mesh = connect(InProcessBackend(Shape.of({"gpu": 2})))
    with mesh.activate():
        yield mesh
    mesh.exit()


@pytest.mark.parametrize("reached", [0, 1, 2])
def test_an_interrupted_batch_runs_once_on_every_rank(mesh, monkeypatch, reached):
    backend, x = mesh._engine.backend, torch.zeros(2)
    inspect(x)

    def interrupted(batch, start):
        monkeypatch.undo()
        for worker in backend._workers[:reached]:
            worker.submit(batch.copy(), start)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), monarch.coalescing():
        x += 1
        monkeypatch.setattr(backend, "_send", interrupted)
    assert x.reduce("gpu", "stack").tolist() == [[1, 1], [1, 1]]


def test_two_engines_that_send_at_once_do_not_wait_for_each_other(patience):
    both = threading.Barrier(2, timeout=patience)

    class Flushing(InProcessBackend):
        """As over actors, where each message first flushes every engine."""

        def submit(self, batch):
            if self.armed:
                self.armed = False
                both.wait()
                for each in meshes:
                    each._engine.queue.append(-1)
                    each._engine.flush_quietly()
            super().submit(batch)

        armed = True

    meshes = [connect(Flushing(Shape.of({"gpu": 1}))) for _ in range(2)]
    senders = [threading.Thread(target=each._engine.flush, daemon=True) for each in meshes]
    for each, sender in zip(meshes, senders, strict=True):
        each._engine.queue.append(-1)
        sender.start()
    for sender in senders:
        sender.join(patience)
        assert not sender.is_alive()
    for each in meshes:
        each.exit()


def test_a_cuda_collective_is_not_trusted_if_a_peer_died_meanwhile(monkeypatch):
    network = Network(Placement(0, 2, 0, 2), True, lambda event: None)
    channel, meanwhile = network.channel(("reduce", 0), (0, 1)), []

    def synchronize():
        for notice in meanwhile:
            network.notice(notice)
        return True

    monkeypatch.setattr(network, "link", lambda *_: SimpleNamespace(synchronize=synchronize))
    channel.confirm()
    meanwhile.append(Lost(1))
    with pytest.raises(Poisoned, match="rank 1"):
        channel.confirm()


def test_ops_give_the_same_results_when_their_plans_are_cached(mesh):
    def program():
        x, y = torch.arange(6.0).view(2, 3), torch.full((2, 3), 2.0)
        torch._foreach_mul_([x, y], 3.0)
        return torch.cat([x, y]), x.max(1).indices, torch._foreach_add([x, y], [y, y]), x.unbind()

    with monarch.no_mesh.activate():
        expected = program()
    for _ in range(3):
        got = inspect(program())
        with monarch.no_mesh.activate():
            torch.testing.assert_close(got, expected)


def test_a_cached_plan_still_refuses_and_poisons(mesh):
    x, y = torch.ones(2), torch.ones(2)
    for index in (0, 0, 0, 5):
        joined = torch.cat([x, y[torch.full((2,), index)]])
    with pytest.raises(RemoteException, match="out of bounds"):
        inspect(joined.sort().indices)
    y.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        torch.cat([x, y])
