"""Small tasks share a batch. Whatever is asked of them, each scores as it does alone."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import Actor, evaluate


class Walk(gym.Env):
    """Whole numbers throughout, so that no rounding can differ with the batch."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, stride):
        self.stride = stride

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(50)) + (options or {}).get("shift", 0)
        self.left = int(self.np_random.integers(2, 6)) * self.stride
        return self._seen(), {"action_mask": self._mask()}

    def step(self, action):
        assert self.left
        self.place, self.left = self.place + (int(action) + 1) * self.stride, self.left - 1
        info = {"success": self.place % 2 == 0, "cost": self.place % 5, "action_mask": self._mask()}
        return self._seen(), float(self.place % 7), not self.left, False, info

    def _seen(self):
        return np.array([self.place, self.stride], np.float32)

    def _mask(self):
        return np.arange(3) != self.place % 3


def plain(obs):
    return obs.flatten(1).sum(1).long() % 3


def chunk(obs):
    return (plain(obs)[:, None] + torch.arange(3)) % 3


def recurrent(obs, state):
    state = plain(obs) + (0 if state is None else state)
    return state % 3, state


def masked(obs, action_mask):
    return action_mask.long().argmax(1)


class FollowsItsPast(Actor):
    def act(self, step):
        return (step.action + step.reward.long() + step.time) % 3


CASES = {
    "history and chunks": (chunk, {"n_obs_steps": 2, "n_action_steps": 3}),
    "memory": (recurrent, {}),
    "masks": (masked, {}),
    "an actor": (FollowsItsPast(), {}),
    "a cap and options": (plain, {"max_episode_steps": 5, "reset_options": lambda index: {"shift": index}}),
    "info and functions": (
        plain,
        {"info_keys": {"cost": "sum"}, "episode_metrics": {"far": lambda episode: episode["observation"].max()}},
    ),
}
COUNTS = {1: 2, 2: 5, 3: 3}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "policy_in_workers": False}], ids=["here", "env workers"])
@pytest.mark.parametrize("case", CASES)
def test_each_task_scores_as_it_does_alone(case, workers):
    policy, settings = CASES[case]
    tasks = {str(stride): {"env": partial(Walk, stride), "num_episodes": count} for stride, count in COUNTS.items()}
    together = evaluate(policy, tasks=tasks, **settings, **workers).episodes
    alone = [evaluate(policy, tasks={name: task}, **settings).episodes for name, task in tasks.items()]
    assert together == sum(alone, ())
