"""Envs for costly evaluations. This module does not import torch, so neither do the workers that step them."""

import time

import gymnasium as gym
import numpy as np


class Uneven(gym.Env):
    """Three episodes in four have a length within `others`, and the rest the `longest`. A step keeps a core busy."""

    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, pixels=False, step_s=0.0, longest=200, others=(10, 30)):
        self.step_s, self.longest, self.others = step_s, longest, others
        box = gym.spaces.Box
        self.observation_space = box(0, 255, (3, 64, 64), np.uint8) if pixels else box(-1, 1, (16, 16))
        self.observation_space.seed(0)
        self.views = [self.observation_space.sample() for _ in range(8)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = (
            self.longest
            if self.np_random.random() < 0.25
            else int(self.np_random.integers(*self.others, endpoint=True))
        )
        return self.views[self.left % 8], {}

    def step(self, action):
        done = time.thread_time() + self.step_s if self.step_s else 0
        while done and time.thread_time() < done:
            pass
        self.left -= 1
        return self.views[self.left % 8], float(action[0]), self.left == 0, False, {}


def meta_world(task):
    import metaworld  # noqa: F401 (it registers the id)

    return gym.make("Meta-World/MT1", env_name=task, seed=0, max_episode_steps=150, disable_env_checker=True)
