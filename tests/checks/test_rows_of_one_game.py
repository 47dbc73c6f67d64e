"""The rows of a vector env count as episodes only if each is a world of its own."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import EvalError, evaluate
from tests.fakes import zeros


class Agents(gym.vector.VectorEnv):
    num_envs = 3
    single_action_space = gym.spaces.Discrete(4)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.t, self.generator = 0, np.random.default_rng(seed)
        self.moves = np.zeros(3)
        return self.generator.random((3, 1)), {}

    def step(self, actions):
        self.t, self.moves = self.t + 1, self.moves + actions
        done = np.full(3, self.t == 5)
        return self.moves[:, None], self.pay(self, actions), done, np.zeros(3, bool), {}


def team_reward(env, actions):
    return np.full(3, actions.sum() + 1.0)


def team_reward_at_the_end(env, actions):
    return np.full(3, env.moves.sum() * (env.t == 5))


def own_reward_from_one_generator(env, actions):
    return np.array([env.generator.random(action + 1).sum() for action in actions])


@pytest.mark.parametrize("pay", [team_reward, team_reward_at_the_end])
@pytest.mark.parametrize("is_built", [False, True])
def test_agents_of_one_game_are_refused_with_the_recipe(pay, is_built):
    env = Agents(pay) if is_built else partial(Agents, pay)
    with pytest.raises(EvalError, match=r"agents of one game.*one whole game.*shared_world"):
        evaluate(zeros, env, num_episodes=6)
    assert len(evaluate(zeros, env, num_episodes=6, skip_checks=["shared_world"]).episodes) == 6


@pytest.mark.parametrize("pay", [lambda env, actions: actions + 1.0, own_reward_from_one_generator])
def test_rows_that_share_at_most_a_generator_are_scored(pay):
    assert evaluate(zeros, partial(Agents, pay), num_episodes=6).lengths.tolist() == [5] * 6
