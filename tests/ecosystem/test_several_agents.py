"""SuperSuit's wrappers and vector envs, and the manual's recipe on a PettingZoo game."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import supersuit
import torch
from mpe2.simple_spread_v4 import parallel_env

from rl_eval_callback import EvalError, evaluate
from tests.fakes import SEED, mlp, plain_loop, records
from tests.processes import ROOT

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


def test_the_manuals_recipe_scores_whole_games():
    recipe = {}
    exec((ROOT / "docs/ecosystem.md").read_text().partition("### Several agents")[2].split("```")[1][6:], recipe)
    policy, game, expected = mlp(18, 5), spread(), []
    for index in range(6):
        observations, total = game.reset(seed=SEED + index)[0], 0.0
        while game.agents:
            actions = {agent: int(policy(torch.tensor(observations[agent])).argmax()) for agent in game.agents}
            observations, rewards, *_ = game.step(actions)
            total += sum(rewards.values())
        expected.append(total)
    result = evaluate(policy, lambda: recipe["WholeGame"](spread()), num_episodes=6)
    assert result.returns.tolist() == pytest.approx(expected)
