"""Envs whose episodes are not independent: they draw from the global generators, or wear as they play."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import Evaluator, evaluate

GENERATORS = {
    "numpy": (lambda seed: np.random.seed(seed), lambda: np.random.rand()),
    "python": (lambda seed: random.seed(seed), lambda: random.random()),
    "torch": (lambda seed: torch.manual_seed(seed), lambda: torch.rand(()).item()),
}


class Lottery(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, generator):
        self.reseed, self.draw = GENERATORS[generator]

    def reset(self, *, seed=None, options=None):
        self.reseed(seed)
        self.left = 2 + seed % 4
        return np.array([self.draw()], np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.array([self.draw()], np.float32), self.draw(), not self.left, False, {}


def plain_loop(env, seed):
    env.reset(seed=seed)
    total = 0.0
    while env.left:
        total += env.step(0)[1]  # From Python 3.12 on, `sum` rounds differently.
    return total


def first(obs):
    return torch.zeros(len(obs), dtype=torch.long)


@pytest.mark.parametrize("settings", [{}, {"num_envs": 2}, {"num_workers": 2, "policy_in_workers": False}])
@pytest.mark.parametrize("generator", GENERATORS)
def test_each_episode_draws_what_it_would_alone(generator, settings):
    expected = [plain_loop(Lottery(generator), seed) for seed in range(7)]
    with Evaluator(partial(Lottery, generator), num_episodes=7, seed=0, **settings) as evaluator:
        assert [evaluator.evaluate(first).returns.tolist() for _ in range(2)] == [expected] * 2


class WearsAsItPlays(gym.Env):
    """Where no count in its attributes shows it."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.wear = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros(1, np.float32)
        return self.time + seed % 5, {}

    def step(self, action):
        self.time, self.wear = self.time + 1, self.wear + 1
        return self.time, float(self.wear[0]), bool(self.time[0] == 2), False, {}


def test_wear_is_seen_though_the_first_try_was_given_up_before_its_first_step():
    def remembers(obs, state):
        return torch.tensor(0), obs

    result = evaluate(remembers, WearsAsItPlays, batched=False, num_envs=2, num_episodes=6)
    assert result.returns.tolist() == [3] * 6


class DrawsRarely(gym.Env):
    """Only some episodes draw, and only in their last steps."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, seeds):
        self.length, self.seeds = length, seeds

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        self.left, self.draws = self.length + seed % 2, seed in self.seeds
        return np.array([seed], np.float32), {}

    def step(self, action):
        self.left -= 1
        reward = np.random.rand() if self.draws and self.left < 2 else 0.0
        return np.zeros(1, np.float32), reward, not self.left, False, {}


def first_after_a_draw(obs):
    return first(obs) * int(np.random.rand() < 2)


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_envs": 2}, {"num_workers": 2}, {"num_workers": 2, "policy_in_workers": False}, {"deterministic": False}],
)
@pytest.mark.parametrize(("length", "seeds"), [(120, range(7)), (6, (4, 5))], ids=["late step", "later episode"])
def test_a_draw_counts_whenever_it_first_shows(length, seeds, settings):
    expected = [plain_loop(DrawsRarely(length, seeds), seed) for seed in range(7)]
    policy = first_after_a_draw if "deterministic" in settings else first
    with Evaluator(partial(DrawsRarely, length, seeds), num_episodes=7, seed=0, **settings) as evaluator:
        assert [evaluator.evaluate(policy).returns.tolist() for _ in range(2)] == [expected] * 2


def test_a_draw_counts_in_tasks_that_share_a_batch():
    tasks = {"never": partial(DrawsRarely, 9, ()), "rarely": partial(DrawsRarely, 6, (1, 2))}
    expected = [plain_loop(make(), seed) for make in tasks.values() for seed in range(3)]
    assert evaluate(first, tasks=tasks, num_episodes=3, seed=0).returns.tolist() == expected


def test_a_policys_draws_are_not_taken_for_the_envs(monkeypatch):
    monkeypatch.setattr("rl_eval_callback.envs.singles.with_own_draws", None)  # It would slow each step down.
    result = evaluate(first_after_a_draw, partial(DrawsRarely, 6, ()), num_episodes=7, seed=0, deterministic=False)
    assert result.returns.tolist() == [0] * 7
