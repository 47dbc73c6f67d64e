"""Envs that change with use and with settings, and their plain loop. This module does not import torch."""

import itertools
import os
import random
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

SEED = 1_000_000
BONUSES = {"parts": [1.0]}
PREFIX = "CHANGING"


def set_bonus(channel, value, monkeypatch):
    if channel == "global":
        monkeypatch.setitem(BONUSES, "parts", [value])
    elif channel == "variable":
        monkeypatch.setenv(f"{PREFIX}_BONUS", str(value))
    else:
        Path("bonus").write_text("0" * int(value) + str(value))  # Its size changes too, however coarse the clock.


def read_bonus(channel):
    if channel == "variable":
        return float(os.environ[f"{PREFIX}_BONUS"])
    if channel == "file":
        return float(Path("bonus").read_text())
    parts = []
    for part in BONUSES["parts"]:
        parts.append(part)
    return sum(parts)


@dataclass(frozen=True)
class Recipe:
    starts: str
    cycle: str | None
    """Where it keeps its place among three levels."""
    period: int
    """Each level lasts so many resets."""
    shows: str
    wear: str | None
    draws_globally: bool
    channel: str

    @classmethod
    def drawn(cls, seed):
        pick = random.Random(seed).choice
        starts = pick(["seed", "sequence", "building"])
        cycle = None if starts == "building" else pick([None, "number", "array", "iterator", "closure"])
        wear, channel = pick([None, None, "number", "array"]), pick(["global", "variable", "file"])
        return cls(starts, cycle, pick(range(1, 10)), pick(["start", "steps", "end"]), wear, pick([0, 0, 1]), channel)

    def factory(self):
        return (lambda seed: Changing(self, seed)) if self.starts == "building" else (lambda: Changing(self, 5))


class Changing(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, recipe, seed):
        self.recipe, self.own, self.bonus = recipe, np.random.default_rng(seed), read_bonus(recipe.channel)
        self.steps = {"number": 0, "array": np.zeros(1)}.get(recipe.wear)
        self.resets = {"number": 0, "array": np.zeros(1), "iterator": itertools.count()}.get(recipe.cycle)
        if recipe.cycle == "closure":
            self.resets = counter()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.start = 0, (self.np_random if self.recipe.starts == "seed" else self.own).random()
        self.count = self.count_reset()
        return np.array([self.start, self.level() * (self.recipe.shows == "start")]), {}

    def step(self, action):
        self.t += 1
        is_over = self.t >= 2 + 6 * self.start
        reward = self.bonus + self.start + action * self.t + self.level() * (is_over or self.recipe.shows == "steps")
        if self.recipe.wear:
            self.steps += 1
            reward -= float(np.sum(self.steps)) / 8
        reward += np.random.rand() if self.recipe.draws_globally else 0
        return np.array([self.start, self.t]), float(reward), is_over, False, {}

    def count_reset(self):
        if self.recipe.cycle in ("number", "array"):
            self.resets += 1
            return int(np.sum(self.resets)) - 1
        return {None: int, "iterator": lambda: next(self.resets), "closure": self.resets}[self.recipe.cycle]()

    def level(self):
        return 100 * (self.count // self.recipe.period % 3)


def counter():
    count = -1

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


def act(observation):
    return (observation[..., 0] + observation[..., 1] / 4 > 0.9) * 1


def plain_returns(recipe, episodes):
    """Episode `i` is what one new env gives at its reset number `i + 1`, unless the env is built for each."""
    returns = []
    for index in range(episodes):
        is_built = recipe.starts == "building"
        env = Changing(recipe, SEED + index if is_built else 5)
        for number in range(index if is_built else 0, index + 1):
            np.random.seed(SEED + number)
            observation, _ = env.reset(seed=SEED + number)
        total, done = 0.0, False
        while not done:
            observation, reward, done, _, _ = env.step(act(observation))
            total += reward
        returns.append(total)
    return returns
