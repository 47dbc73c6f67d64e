"""Envs in a module that does not import torch."""

import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Hallway(gym.Env):
    """Seed `s` gives `2 + s % 5` steps. Only one action is legal at each, and it pays `pay` more than the other."""

    observation_space = gym.spaces.Box(0, 9, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1, pause=0, dies=0, render_mode=None):
        self.pay, self.pause, self.dies, self.render_mode = pay, pause, dies, render_mode

    def reset(self, *, seed=None, options=None):
        self.t, self.length = 0, 2 + (seed or 0) % 5
        return np.float32([0, self.length]), self.info()

    def step(self, action):
        assert self.t < self.length, "a finished env was stepped"
        if self.length == 3 and (deaths := len(list(Path().glob("died-*")))) < self.dies:
            Path(f"died-{deaths}").touch()
            os._exit(1)
        time.sleep(self.pause)
        reward = 1.0 + self.pay * (action == self.t % 2)
        self.t += 1
        return np.float32([self.t, self.length]), reward, self.t == self.length, False, self.info()

    def info(self):
        here = {"pid": os.getpid(), "has_torch": "torch" in sys.modules}
        return {"t": self.t, "success": self.t > 3, "action_mask": np.arange(2) == self.t % 2, **here}

    def render(self):
        return np.full((16, 16, 3), 20 * self.t, np.uint8)


class Timed(Hallway):
    """Each step is a second on a `StepClock`."""

    def __init__(self, steps, pause):
        super().__init__(pause=pause)
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        self.t, self.length = 0, self.steps
        return np.float32([0, 0]), self.info()

    def step(self, action):
        with open("seconds", "a") as file:
            file.write(".")
        return super().step(action)


class Whole(gym.vector.VectorWrapper):
    def step(self, actions):
        return self.env.step(actions)


def whole():
    return Whole(gym.vector.SyncVectorEnv([Hallway] * 3, autoreset_mode="SameStep"))


def split():
    return gym.vector.SyncVectorEnv([Hallway] * 3)


def normalized():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
