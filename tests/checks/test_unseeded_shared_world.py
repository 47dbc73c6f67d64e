"""Copies that share a simulator are refused also if the env draws from a generator that no seed reaches."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Echo, zeros

pytestmark = pytest.mark.filterwarnings("ignore:The env ignores its reset seed")
ENTROPY = itertools.count()


class Walk(Echo):
    """It pays the number of steps that its world has taken, so 1 + 2 + 3 if it has that world to itself."""

    def __init__(self, world, draws_in):
        super().__init__(length=3)
        self.world, self.draws_in, self.rng = world, draws_in, np.random.default_rng(next(ENTROPY))

    def reset(self, *, seed=None, options=None):
        self.t = self.world["steps"] = 0
        return self.observe("reset"), {}

    def step(self, action):
        self.t, self.world["steps"] = self.t + 1, self.world["steps"] + 1
        return self.observe("step"), float(self.world["steps"]), self.t >= self.length, False, {}

    def observe(self, method):
        return np.array([self.rng.random() if method == self.draws_in else 0], np.float32)


@pytest.mark.parametrize("draws_in", ["reset", "step"])
def test_copies_in_one_world_are_refused_and_the_fix_gives_the_plain_loops_score(draws_in):
    world = {}
    with pytest.raises(EvalError, match=r"share one world.*shared_world"):
        evaluate(zeros, lambda: Walk(world, draws_in), num_episodes=4)
    assert list(evaluate(zeros, lambda: Walk(world, draws_in), num_episodes=4, num_envs=1).returns) == [6] * 4


@pytest.mark.parametrize("draws_in", ["reset", "step"])
def test_copies_in_worlds_of_their_own_are_scored(draws_in):
    result = evaluate(zeros, lambda: Walk({}, draws_in), num_episodes=4)
    assert list(result.returns) == [6] * 4


class DrawsFromTheUsers(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, drawn_from, only_held):
        self.drawn_from, self.only_held = drawn_from, only_held

    def reset(self, *, seed=None, options=None):
        return self.drawn_from.random(1, np.float32), {}

    def step(self, action):
        return self.drawn_from.random(1, np.float32), 1.0, False, False, {}


@pytest.mark.filterwarnings("ignore:The env ignores its reset seed")
def test_copies_may_share_a_generator_and_the_users_generators_are_not_seeded():
    drawn_from, only_held = np.random.default_rng(1), np.random.default_rng(2)
    result = evaluate(zeros, lambda: DrawsFromTheUsers(drawn_from, only_held), max_episode_steps=5)
    assert result.metrics["avg_reward"] == 5
    assert only_held.random() == np.random.default_rng(2).random()
