"""SuperSuit's wrappers and vector envs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import supersuit
import torch
from mpe2.simple_spread_v4 import parallel_env

from rl_eval_callback import EvalError, evaluate
from tests.fakes import mlp, plain_loop, records

spread = partial(parallel_env, N=3, max_cycles=5)


def stacked_cartpole():
    return supersuit.frame_stack_v1(supersuit.dtype_v0(gym.make("CartPole-v1"), np.float32), 2)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_factory_may_use_supersuits_wrappers(num_workers):
    policy = mlp(8, 2)
    expected = plain_loop(stacked_cartpole, lambda observation: int(policy(torch.tensor(observation)).argmax()), 4)
    assert records(evaluate(policy, stacked_cartpole, num_episodes=4, num_workers=num_workers)) == expected


def agents_as_rows(games, base_class):
    rows = supersuit.pettingzoo_env_to_vec_env_v1(spread())
    return rows if base_class is None else supersuit.concat_vec_envs_v1(rows, games, base_class=base_class)


@pytest.mark.parametrize(("games", "base_class"), [(1, None), (2, "gymnasium"), (2, "stable_baselines3")])
def test_agents_as_rows_are_refused_with_the_recipe(games, base_class):
    play = partial(evaluate, mlp(18, 5), partial(agents_as_rows, games, base_class), num_episodes=6)
    with pytest.raises(EvalError, match=r"agents of one game.*one whole game"):
        play()
    assert play(skip_checks=["shared_world"]).episodes == play(skip_checks=["shared_world"]).episodes
