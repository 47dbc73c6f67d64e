"""Isaac Lab's and mjlab's conventions, without their simulators, which need a GPU."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict


class IsaacLike(gym.Env):
    """A point must reach the origin. Observation groups, reused outputs, same-step reset, process-wide seeding."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    actor_group = "policy"
    single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (num_envs, 1))
        sizes = {self.actor_group: 1, "critic": 2}
        self.observation_space = gym.spaces.Dict(
            {group: gym.spaces.Box(-np.inf, np.inf, (num_envs, size)) for group, size in sizes.items()}
        )
        self.position, self.reward = torch.zeros(num_envs, 1), torch.zeros(num_envs)
        self.steps = torch.zeros(num_envs, dtype=torch.int64)
        self.terminated, self.timed_out = torch.zeros(2, num_envs, dtype=torch.bool)
        self.extras = {}

    @property
    def max_episode_length(self):
        return 12

    def reset(self, *, seed=None, options=None):
        assert options is None
        if seed is not None:
            torch.manual_seed(seed)
            np.random.seed(seed)
        self.restart(torch.ones(self.num_envs, dtype=torch.bool))
        return self.observe(), self.extras

    def step(self, actions):
        self.position += actions
        self.steps += 1
        self.reward.copy_(-self.position[:, 0].abs())
        self.terminated.copy_(self.reward > -0.05)
        self.timed_out.copy_(self.steps >= self.max_episode_length)
        self.restart(self.terminated | self.timed_out)
        return self.observe(), self.reward, self.terminated, self.timed_out, self.extras

    def restart(self, rows):
        if rows.any():
            self.extras["log"] = {"Episode_Reward/distance": self.reward[rows].mean()}
            self.position[rows] = torch.rand(int(rows.sum()), 1) ** 2 + 0.1
            self.steps[rows] = 0

    def observe(self):
        return {self.actor_group: self.position, "critic": torch.cat([self.position, self.steps[:, None]], 1)}


@dataclass
class Box:
    """mjlab has spaces of its own."""

    shape: tuple


class MjlabLike(IsaacLike):
    metadata = {}  # noqa: RUF012
    actor_group = "actor"
    single_action_space = Box((1,))


class RslRlWrapper(VecEnv):
    """As both projects write it: an unseeded reset, integer dones, time-outs in the extras."""

    def __init__(self, env):
        self.env, self.num_envs, self.num_actions = env, env.num_envs, 1

    def get_observations(self):
        return TensorDict(self.env.observe(), [self.num_envs])

    def reset(self):
        return self.get_observations(), self.env.reset()[1]

    def step(self, actions):
        _, reward, terminated, truncated, extras = self.env.step(actions)
        extras["time_outs"] = truncated
        return self.get_observations(), reward, (terminated | truncated).long(), extras


def approach(position):
    return -0.2 * position


def point_loop(act, episodes, rows, seed):
    """Each episode is its row's first, after a reset with its round's seed. `act` is made anew for each."""
    scores = []
    for index in range(episodes):
        env, row, policy = IsaacLike(rows), index % rows, act()
        observations, _ = env.reset(seed=seed + index - row)
        rewards, done = [], False
        while not done:
            with torch.no_grad():
                observations, reward, terminated, truncated, _ = env.step(policy(observations))
            rewards.append(reward[row].item())
            done = terminated[row] or truncated[row]
        scores.append((sum(rewards), len(rewards)))
    return scores
