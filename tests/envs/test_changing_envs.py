"""However an env starts, cycles, wears, draws and reads its settings, kept envs give the plain loop's scores."""

import random

import numpy as np
import pytest

from rl_eval_callback import Evaluator
from tests.changing_envs import Recipe, act, plain_returns, set_bonus

CHANNELS = ("global", "variable", "file")


def hold_to_plain_loops(seeds, episodes, monkeypatch, **settings):
    """Each seed's env is a task. Between two evaluations, one channel's setting changes, or none."""
    recipes = {str(seed): Recipe.drawn(seed) for seed in seeds}
    for channel in CHANNELS:
        set_bonus(channel, 1.0, monkeypatch)
    tasks = {name: recipe.factory() for name, recipe in recipes.items()}
    with Evaluator(tasks=tasks, num_episodes=episodes, **settings) as evaluator:
        for number, channel in enumerate((None, "file", None, "variable", "global")):
            if channel is not None:
                set_bonus(channel, 2.0 + number, monkeypatch)
            found = evaluator.evaluate(lambda observations: act(observations.numpy())).returns.reshape(-1, episodes)
            for returns, recipe in zip(found, recipes.values(), strict=True):
                np.testing.assert_allclose(returns, plain_returns(recipe, episodes), err_msg=f"{recipe}, {number}")


@pytest.mark.parametrize("seed", range(60))
def test_in_this_process(seed, monkeypatch):
    pick = random.Random(-seed).choice
    hold_to_plain_loops([seed], pick([2, 7, 12]), monkeypatch, num_envs=pick([1, 3, None]))


def test_as_tasks_that_share_a_batch(monkeypatch):
    hold_to_plain_loops(range(100, 112), 8, monkeypatch)


@pytest.mark.usefixtures("clean_exit")
@pytest.mark.workers_without_torch
@pytest.mark.parametrize("policy_in_workers", [True, False])
def test_with_workers(policy_in_workers, monkeypatch):
    seeds = range(200, 217) if policy_in_workers else range(300, 317)
    hold_to_plain_loops(seeds, 11, monkeypatch, num_envs=4, num_workers=2, policy_in_workers=policy_in_workers)
