"""An env that shows every action in its return, and a plain loop with `epsilon` and `stop_on_success` by hand."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from tests.fakes import MODES, SEED, Opaque


class Walk(gym.Env):
    """Each action moves it, and it pays its place. Seed `s` lasts 5 + `s % 4` steps, and succeeds at step `s % 10`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, action_space=None, mask=None, longer=0, render_mode=None):
        """`mask` is a function of the step."""
        self.action_space, self.mask, self.longer = action_space or spaces.Discrete(5), mask, longer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        seed = 3 if seed is None else seed
        self.t, self.place, self.length, self.goal = 0, 0.0, 5 + seed % 4 + self.longer, seed % 10
        return self.observe(), self.masks()

    def step(self, action):
        assert self.action_space.contains(action), action
        flat = spaces.flatten(self.action_space, action)
        self.t, self.place = self.t + 1, self.place / 2 + float(flat @ np.arange(1, len(flat) + 1))
        info = {"success": self.t == self.goal, "t": self.t, **self.masks()}
        return self.observe(), self.place, self.t == self.length, False, info

    def observe(self):
        return np.array([self.t, self.place], np.float32)

    def masks(self):
        return {} if self.mask is None else {"action_mask": self.mask(self.t)}

    def render(self):
        return np.full((16, 16, 3), 20 * self.place, np.uint8)


def by_parity(observations):
    return observations[:, 0].long() % 2


def whole_vector(make, mode):
    return lambda num_envs: Opaque(gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode))


def ways(make=Walk):
    """An env and settings for each way to play the same episodes."""
    env_workers = {"num_workers": 2, "policy_in_workers": False}
    return {
        "single envs": (make, {}),
        "one row": (make, {"num_envs": 1}),
        "three rows": (make, {"num_envs": 3}),
        "a built env": (make(), {}),
        **{mode.value: (whole_vector(make, mode), {"num_envs": 4}) for mode in MODES},
        "workers": (make, {"num_workers": 2, "num_envs": 3}),
        "env workers": (make, {**env_workers, "num_envs": 3}),
        "a vector env in an env worker": (whole_vector(make, MODES[1]), {**env_workers, "num_envs": 4}),
    }


def plain_steps(make, policy, episodes, epsilon=0.0, stop_on_success=False, mask_of=lambda mask: mask):
    """For each episode, its steps' (observation, action, reward, next observation, terminated)."""
    return list(map(partial(_episode, make, policy, epsilon, stop_on_success, mask_of), range(SEED, SEED + episodes)))


def _episode(make, policy, epsilon, stop_on_success, mask_of, seed):
    env, steps, done = make(), [], False
    observation, info = env.reset(seed=seed)
    rng = np.random.default_rng([seed, 1])
    env.action_space.seed(int(rng.integers(2**31)))
    while not done:
        action = _first_row(policy(torch.as_tensor(observation)[None]))
        if rng.random() < epsilon:
            action = env.action_space.sample(mask_of(info["action_mask"]) if "action_mask" in info else None)
        following, reward, terminated, truncated, info = env.step(action)
        steps.append((observation, action, reward, following, terminated))
        observation, done = following, terminated or truncated or (stop_on_success and info["success"])
    return steps


def _first_row(actions):
    if isinstance(actions, dict):
        return {key: _first_row(each) for key, each in actions.items()}
    return tuple(map(_first_row, actions)) if isinstance(actions, tuple) else actions.numpy()[0]


def records_of(episodes):
    return [(sum(step[2] for step in steps), len(steps)) for steps in episodes]
