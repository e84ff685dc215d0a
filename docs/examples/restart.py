"""Lose a rank of a DDP run to SIGKILL, replace it, and finish as if nothing had happened.

Run with `python docs/examples/restart.py`.
"""

import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import monarch.actor
from monarch.actor import Actor, ActorError, SupervisionError, current_rank, endpoint, this_host

RANKS = 2
STEPS = 20


class Trainer(Actor):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.rank = current_rank().rank
        self.model = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)

    @endpoint
    def join(self, port: int) -> None:
        if dist.is_initialized():
            del self.ddp
            dist.destroy_process_group()
        store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(minutes=2))
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=RANKS)
        self.ddp = DistributedDataParallel(self.model)

    @endpoint
    def step(self, step: int, doomed_rank: int | None) -> float:
        if self.rank == doomed_rank:
            os.kill(os.getpid(), signal.SIGKILL)
        # The batch depends only on the step and the rank, so a step can be run again.
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * RANKS + self.rank))
        loss = (self.ddp(x) - x.sin().sum(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @endpoint
    def state(self) -> tuple[dict, dict]:
        return self.model.state_dict(), self.optimizer.state_dict()

    @endpoint
    def restore(self, state: tuple[dict, dict]) -> None:
        self.model.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])


def form_group(trainers: Trainer) -> dist.TCPStore:
    """Give the trainers a new process group. Its store lives here, where no rank's death hits."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    trainers.join.call(store.port).get()
    return store


def train(kill_at: int | None) -> float:
    with this_host().spawn_procs({"ranks": RANKS}) as procs:
        trainers = procs.spawn("trainer", Trainer)
        stores = [form_group(trainers)]
        for step in range(STEPS):
            try:
                losses = trainers.step.call(step, 1 if step == kill_at else None).get()
            except (ActorError, SupervisionError):
                # The survivor's collective fails too, so either error can come first.
                states = [trainers.slice(ranks=rank).state.call_one() for rank in range(RANKS)]
                survivors = [state for state in states if state.exception() is None]
                print(f"step {step}: {RANKS - len(survivors)} rank lost; restarting it")
                trainers.restart().get()
                trainers.restore.call(survivors[0].get()).get()
                stores.append(form_group(trainers))
                losses = trainers.step.call(step, None).get()
    return sum(losses.values()) / RANKS


if __name__ == "__main__":
    monarch.actor.unhandled_fault_hook = lambda failure: print(failure.report())
    print(f"undisturbed: final loss {train(kill_at=None):.6f}")
    print(f"after a kill: final loss {train(kill_at=STEPS // 2):.6f}")
