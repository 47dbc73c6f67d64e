"""Modules whose checkpoints hold more than a normalizer. The files in `data/` were saved from these, and name them."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from tests.fakes import mlp
from tests.stored_normalizers import pendulum
from tests.training import Climber

OFFSET = np.zeros(3, np.float32)


class Shifts(Climber):
    """Each batch moves statistics that `act` reads and that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.net = mlp(3, 1, width=4)
        self.build()

    def training_step(self, batch, batch_idx):
        self.move()
        return super().training_step(batch, batch_idx)


class WithTensors(Shifts):
    def build(self):
        self.mean = torch.zeros(3)
        self.register_buffer("std", torch.ones(3), persistent=False)

    def move(self):
        self.mean += 0.3
        self.std *= 0.9

    def act(self, obs):
        return self.net((obs - self.mean) / self.std)


class WithArrays(Shifts):
    def build(self):
        self.statistics, self.scales = {"mean": np.zeros(3)}, [np.ones(3, np.float32)]

    def move(self):
        self.statistics["mean"] += 0.3
        self.scales[0] *= 0.9

    def act(self, obs):
        return self.net((obs - torch.tensor(self.statistics["mean"]).float()) / torch.tensor(self.scales[0]))


class WithNumbers(Shifts):
    def build(self):
        self.gain, self.shift = 1.0, np.float32(0)

    def move(self):
        self.gain += 0.5
        self.shift += np.float32(0.3)

    def act(self, obs):
        return self.net(obs * self.gain - float(self.shift))


class WithGrownNumber(Shifts):
    def build(self):
        self.mean = 0.0

    def move(self):
        self.mean = self.mean + np.float32([0.1, 0.2, 0.3])

    def act(self, obs):
        return self.net(obs - torch.tensor(self.mean))


class WithClosure(Shifts):
    def build(self):
        OFFSET[:] = 0
        scale = torch.ones(3)
        self.move = lambda: (scale.mul_(0.9), np.add(OFFSET, 0.3, out=OFFSET))
        self.normalize = lambda obs: (obs - torch.tensor(OFFSET)) / scale

    def act(self, obs):
        return self.net(self.normalize(obs))


FORMS = {
    "tensors": WithTensors,
    "arrays": WithArrays,
    "numbers": WithNumbers,
    "grown": WithGrownNumber,
    "closure": WithClosure,
}


class Pushed(gym.Wrapper):
    """A pendulum whose torque is not limited, so that clipping changes the score."""

    def __init__(self, push=(0.0,)):
        super().__init__(pendulum())
        self.unwrapped.max_torque, self.push = 99, np.float32(push)

    def step(self, action):
        *outcome, _ = super().step(action + self.push)
        return *outcome, {"effort": abs(float(action[0]))}


def stays_up(episode):
    return episode["reward"].mean() > -6


def best_reward(episode):
    return episode["reward"].max()


class Clips(Climber):
    """Its policy leaves the bounds and is never trained. Training's env is given the clipped action."""

    def __init__(self):
        super().__init__()
        self.net, self.env = nn.Linear(3, 1), Pushed()
        nn.init.constant_(self.net.weight, 3)
        self.obs, _ = self.env.reset(seed=0)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            for _ in range(16):
                self.obs, *_ = self.env.step(self.net(torch.as_tensor(self.obs)).clamp(-2, 2).numpy())
        self.obs, _ = self.env.reset()
        return super().training_step(batch, batch_idx)


SUITE = {
    "env": Pushed,
    "policy": "net",
    "tasks": {
        "plain": {"num_episodes": 3},
        "pushed": {"env_kwargs": {"push": np.float32([0.5])}, "reset_options": [{"x_init": 0.1}, {"x_init": 3.0}]},
    },
    "success": stays_up,
    "episode_metrics": {"best_reward": best_reward},
    "info_keys": {"effort": "sum"},
    "seed": 7,
    "max_episode_steps": 15,
    "step_counter": "env_steps",
    "every_n_steps": 6,
}
