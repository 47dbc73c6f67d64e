"""One module for each kind of normalizer that a checkpoint can hold. The files in `data/` were saved from these."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from tests.fakes import mlp
from tests.training import Climber

DATA = Path(__file__).with_name("data")
SHIFT = torch.zeros(3)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


class Stores(Climber):
    """Each batch moves the statistics, so that blank ones give another score."""

    def __init__(self):
        super().__init__()
        self.net = mlp(3, 1, width=4)
        self.norm = self.build()

    def training_step(self, batch, batch_idx):
        self.move()
        return super().training_step(batch, batch_idx)


class InEnv(Stores):
    def build(self):
        return gym.wrappers.NormalizeObservation(pendulum())

    def move(self):
        self.norm.reset(seed=self.global_step)


class InTorchRL(Stores):
    def __init__(self):
        super().__init__()
        vars(self)["norm"] = self._modules.pop("norm")  # A TorchRL env is a module; keep it out of the state dict.

    def build(self):
        from torchrl.envs import GymWrapper, TransformedEnv, VecNormV2

        return TransformedEnv(GymWrapper(pendulum()), VecNormV2(["observation"]))

    def move(self):
        self.norm.rollout(10)


class Standardize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3), persistent=False)
        self.scale, self.count = nn.Parameter(torch.ones(3), requires_grad=False), 0

    def forward(self, obs):
        return (obs - self.mean) / self.scale


class InModule(Stores):
    def build(self):
        return nn.Sequential(Standardize())

    def move(self):
        self.norm[0].mean += 0.3
        self.norm[0].scale.data *= 0.9
        self.norm[0].count += 1


class Nested:
    def __init__(self):
        self.moments = SimpleNamespace(mean=np.zeros(3), count=np.float64(0))
        self.alias, self.scales, self.table = self.moments, [torch.ones(3)], {"a.b": np.zeros(3), "gain": 1.0}

    def normalize(self, obs):
        return (obs - torch.tensor(self.moments.mean + self.table["a.b"])) / self.scales[0] * self.table["gain"]


class InObject(Stores):
    def build(self):
        return Nested()

    def move(self):
        self.norm.moments.mean += 0.3
        self.norm.moments.count += 1
        self.norm.scales[0] *= 0.9
        self.norm.table["a.b"] -= 0.1
        self.norm.table["gain"] += 0.5


class InClosure(Stores):
    def build(self):
        SHIFT.zero_()
        statistics, scale, gain = {"mean": torch.zeros(3)}, np.ones(3, np.float32), 1.0

        def move():
            nonlocal gain
            statistics["mean"], scale[:], gain = statistics["mean"] + 0.3, scale * 0.9, gain + 0.5
            SHIFT.add_(0.1)

        self.move = move
        return lambda obs: (obs - statistics["mean"] + SHIFT) / torch.tensor(scale) * gain


class InPartial(Stores):
    def build(self):
        self.parts = SimpleNamespace(mean=torch.zeros(3)), SimpleNamespace(mean=torch.zeros(3))
        return partial(lambda first, second, obs: obs - first.mean + 2 * second.mean, *self.parts)

    def move(self):
        self.parts[0].mean += 0.3
        self.parts[1].mean -= 0.2


class InMethod(Stores):
    def build(self):
        self.centre, self.spread, self.replay = torch.zeros(3), SimpleNamespace(std=torch.ones(3)), np.zeros(99)
        return self.standardized

    def standardized(self, obs):
        return (obs - self.centre) / self.spread.std

    def move(self):
        self.centre += 0.3
        self.spread.std *= 0.9


KINDS = {
    "env": InEnv,
    "module": InModule,
    "object": InObject,
    "closure": InClosure,
    "partial": InPartial,
    "method": InMethod,
}
