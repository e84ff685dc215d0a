"""Reinforcement learning on three meshes: generators, a replay buffer and a learner.

The policy sees two digits and is rewarded for naming the larger. Generators pull the learner's
weights with `monarch.rdma.share`, which needs no call to the learner. Rounds run in lock step and
every random draw is seeded, so a run repeats exactly.

    python docs/examples/rl.py --generators 2 --rounds 60
"""

import argparse

import torch
from torch import nn

from monarch.actor import Actor, current_rank, endpoint, this_host
from monarch.rdma import share

DIGITS = 10
EPISODES = 256  # for each generator, each round
KEPT_ROUNDS = 2


def make_policy():
    return nn.Sequential(
        nn.Embedding(DIGITS, 16), nn.Flatten(), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, DIGITS)
    )


class ReplayBuffer(Actor):
    def __init__(self):
        self.batches = {}

    @endpoint
    def add(self, round, rank, batch):
        self.batches.pop((round - KEPT_ROUNDS, rank), None)
        self.batches[round, rank] = batch

    @endpoint
    def contents(self):
        # Sorted, so that the order in which generators finished does not matter.
        batches = [self.batches[key] for key in sorted(self.batches)]
        return [torch.cat(column) for column in zip(*batches, strict=True)]


class Learner(Actor):
    def __init__(self, replay, seed):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.replay = replay
        self.policy = make_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.003)
        self.shared = share(self.policy.state_dict())

    @endpoint
    def weights(self):
        return self.shared

    @endpoint
    def step(self):
        """Take a few clipped policy-gradient steps. They change the shared tensors in place."""
        digits, answers, old_log_probs, rewards = self.replay.contents.call_one().get()
        advantages = rewards - rewards.mean()
        for _ in range(4):
            choices = torch.distributions.Categorical(logits=self.policy(digits))
            ratio = (choices.log_prob(answers) - old_log_probs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            self.optimizer.zero_grad()
            (-gain.mean() - 0.02 * choices.entropy().mean()).backward()
            self.optimizer.step()


class Generator(Actor):
    def __init__(self, weights, replay, seed):
        torch.set_num_threads(1)
        self.weights = weights
        self.replay = replay
        self.rank = current_rank().rank
        self.random = torch.Generator().manual_seed(1000 * seed + self.rank)
        self.policy = make_policy().requires_grad_(False)

    @endpoint
    def play(self, round):
        self.weights.read_into(self.policy.state_dict()).get()
        digits = torch.randint(DIGITS, (EPISODES, 2), generator=self.random)
        log_probs = self.policy(digits).log_softmax(1)
        answers = torch.multinomial(log_probs.exp(), 1, generator=self.random)
        rewards = (answers[:, 0] == digits.amax(1)).float()
        batch = digits, answers[:, 0], log_probs.gather(1, answers)[:, 0], rewards
        self.replay.add.call_one(round, self.rank, batch).get()
        return rewards.mean().item()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--generators", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    def procs(count):
        return this_host().spawn_procs({"procs": count})

    replay = procs(1).spawn("replay", ReplayBuffer)
    learner = procs(1).spawn("learner", Learner, replay, options.seed)
    weights = learner.weights.call_one().get()
    generators = procs(options.generators).spawn(
        "generator", Generator, weights, replay, options.seed
    )

    for round in range(1, options.rounds + 1):
        reward = sum(generators.play.call(round).get().values()) / options.generators
        learner.step.call_one().get()
        if round in (1, options.rounds) or round % 10 == 0:
            print(f"round {round:3}  reward {reward:.4f}")


if __name__ == "__main__":
    main()
