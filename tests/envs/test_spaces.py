"""An env may make its spaces as it resets."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import evaluate
from tests.fakes import Echo, sync


class Configured(Echo):
    """It is built with discrete actions, and its reset applies the configuration."""

    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.action_space = gym.spaces.Box(-9, 9, (2,))
        return super().reset(seed=seed)


class WithoutSpaces(gym.Env):
    def reset(self, *, seed=None, options=None):
        self.observation_space = self.action_space = gym.spaces.Box(-9, 9, (2,))
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), float(action[0]), True, False, {}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Configured, {}),
        (Configured(), {}),
        (lambda: sync(Configured), {}),
        (Configured, {"num_workers": 1, "policy_in_workers": False}),
        (WithoutSpaces, {}),
    ],
    ids=["factory", "built", "sync", "worker", "none-before"],
)
def test_the_spaces_are_those_after_the_first_reset(env, settings):
    result = evaluate(lambda obs: torch.full((len(obs), 2), 3.0), env, num_episodes=2, **settings)
    assert result.returns.tolist() == [3, 3]
