"""TorchStore, which was written for Monarch, runs unchanged."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio
import os

import torch
import torchstore

from monarch.actor import Actor, current_rank, endpoint, this_host


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.LayerNorm(300))


class Rank(Actor):
    def __init__(self):
        self.rank = current_rank().rank
        os.environ["LOCAL_RANK"] = str(self.rank)

    @endpoint
    async def put(self):
        await torchstore.put(f"tensor {self.rank}", torch.full((600, 500), self.rank + 1.0))
        await torchstore.put(f"object {self.rank}", {"from": self.rank})
        await torchstore.put_state_dict(model(self.rank).state_dict(), f"model {self.rank}")

    @endpoint
    async def get(self):
        peer = 1 - self.rank
        into = torch.zeros(600, 500)
        await torchstore.get(f"tensor {peer}", into)
        assert torch.equal(into, await torchstore.get(f"tensor {peer}"))
        mine = model(self.rank)
        mine.load_state_dict(await torchstore.get_state_dict(f"model {peer}", mine.state_dict()))
        torch.testing.assert_close(mine.state_dict(), model(peer).state_dict(), rtol=0, atol=0)
        return into.mean().item(), await torchstore.get(f"object {peer}")


async def main():
    await torchstore.initialize(2, torchstore.LocalRankStrategy())
    ranks = this_host().spawn_procs({"gpus": 2}).spawn("rank", Rank)
    await ranks.put.call()
    print((await ranks.get.call()).values())
    await torchstore.shutdown()

    await torchstore.initialize(store_name="default strategy")
    weights = torch.arange(1 << 20).bfloat16()
    await torchstore.put("weights", weights, store_name="default strategy")
    assert torch.equal(await torchstore.get("weights", store_name="default strategy"), weights)
    await torchstore.shutdown("default strategy")


asyncio.run(main())
"""


@pytest.mark.slow
def test_tensors_and_state_dicts_pass_through_torchstore(tmp_path, run_script, patience):
    # Without its dependencies, which are torchmonarch and one exact version of torch.
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*pip, "torchstore==0.1.2", "pygtrie"], check=True, timeout=patience)
    done = run_script(PROGRAM, env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.splitlines()[-1] == "[(2.0, {'from': 1}), (1.0, {'from': 0})]"
