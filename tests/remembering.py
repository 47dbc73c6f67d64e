"""An env on which any leak between episodes or rows shows, and the plain loop for a policy with memory."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import evaluate
from tests.fakes import plain_loop, records

EPISODES, ROWS = 5, 3


class Digits(gym.Env):
    """Observes two seeded digits, for 5 to 8 steps. Step `t` pays `t` times the action, so order counts."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, shortest=5):
        self.shortest, self.resets = shortest, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.t, self.length = 0, self.shortest + (seed or 0) % 4
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.t * float(action[0]), self.t == self.length, False, {}

    def observe(self):
        return self.np_random.integers(1, 10, 2).astype(np.float32)


def played(policy, env=Digits, **settings):
    return records(evaluate(policy, env, **{"num_episodes": EPISODES, "num_envs": ROWS, **settings}))


def alone(act, reset=lambda: None, env=Digits):
    """The plain loop, on batches of one, with `reset()` before each episode."""

    def make():
        reset()
        return env()

    return plain_loop(make, lambda observation: act(torch.as_tensor(observation)[None])[0], EPISODES)


def alone_on_a_copy(policy, method="__call__", env=Digits):
    twin = copy.deepcopy(policy)
    if isinstance(twin, torch.nn.Module):
        twin.eval()
    return alone(getattr(twin, method), getattr(twin, "reset", lambda: None), env)


def close_to(expected):
    return [(pytest.approx(reward, rel=1e-5, abs=1e-4), length) for reward, length in expected]


class Choices(gym.ActionWrapper):
    def __init__(self):
        super().__init__(Digits())
        self.action_space = gym.spaces.Discrete(2)

    def action(self, action):
        return [int(action)]
