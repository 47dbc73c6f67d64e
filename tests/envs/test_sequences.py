"""A change that resets alone cause is a sequence, whenever it first shows. Only one that needs steps is wear."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv

from rl_eval_callback import Evaluator, evaluate
from tests.envs.test_starts import PaysItsStart, twice
from tests.fakes import SEED, Spy, sync, zeros


def one_envs_loop(env, episodes, act=lambda observation: 0):
    returns = []
    for index in range(episodes):
        observation, total, done = env.reset(seed=SEED + index)[0], 0.0, False
        while not done:
            observation, reward, *ends, _ = env.step(act(observation))
            total, done = total + reward, any(ends)
        returns.append(total)
    return returns


class Prices:
    """A data set that cannot be read from outside, as one in a C library."""

    __slots__ = ()

    def __reduce__(self):
        raise TypeError


class DataSets(PaysItsStart):
    """It moves to its next data set at every fourth reset. All of them start alike."""

    def __init__(self, kind):
        make = {"array": np.array, "unreadable": lambda price: type("Prices", (Prices,), {"sum": lambda _: price})()}
        self.sets, self.resets = itertools.cycle(map(make[kind], [1.0, 20.0, 300.0])), 0
        self.data = next(self.sets)

    def draw(self):
        self.resets += 1
        if self.resets % 4 == 0:
            self.data = next(self.sets)
        return super().draw()

    def pay(self):
        return float(self.data.sum()) + self.start


FORMS = {
    "one-row": (lambda make: make, {"num_envs": 1}),
    "five-rows": (lambda make: make, {"num_envs": 5}),
    "a-row-each": (lambda make: make, {}),
    "sync": (lambda make: partial(sync, make, 3), {}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["array", "unreadable"])
def test_an_env_that_changes_its_data_set_at_every_fourth_reset_is_scored_on_all(kind, form):
    wrap, settings = FORMS[form]
    assert twice(wrap(partial(DataSets, kind)), 14, **settings) == one_envs_loop(DataSets(kind), 14)


class InTurn(gym.Wrapper):
    """Three tasks take turns. They start alike."""

    turn = 0

    def reset(self, **keywords):
        self.unwrapped.g, self.turn = (9.8, 1.6, 3.7)[self.turn % 3], self.turn + 1
        return self.env.reset(**keywords)


def planets():
    return InTurn(gym.make("Pendulum-v1", max_episode_steps=20))


@pytest.mark.parametrize("settings", [{}, {"num_envs": 2}, {"num_workers": 2, "policy_in_workers": False}])
def test_tasks_that_take_turns_and_start_alike_are_all_played(settings):
    result = evaluate(lambda obs: torch.ones(len(obs), 1), planets, num_episodes=7, **settings)
    assert result.returns.tolist() == one_envs_loop(planets(), 7, lambda _: np.ones(1, np.float32))


class Jackpot(PaysItsStart):
    """Only the last step of its eleventh episode shows that it counts them."""

    episodes = 0

    def draw(self):
        self.episodes += 1
        return super().draw()

    def pay(self):
        return self.start + 1000 * (self.episodes == 11 and self.t == 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_count_of_resets_that_shows_once_and_late_is_a_sequence(form):
    wrap, settings = FORMS[form]
    assert twice(wrap(Jackpot), 13, **settings) == one_envs_loop(Jackpot(), 13)


def test_a_goal_that_takes_turns_is_followed_although_the_first_policy_never_reaches_it():
    class HiddenGoal(PaysItsStart):
        goal = 2

        def draw(self):
            self.goal = (self.goal + 1) % 3
            return super().draw()

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action * self.goal), *rest

    with Evaluator(HiddenGoal, num_episodes=6) as evaluator:
        assert not evaluator.evaluate(zeros).returns.any()
        assert evaluator.evaluate(lambda obs: zeros(obs) + 1).returns.tolist() == [0, 2, 4] * 2


def test_the_rows_of_an_async_vector_env_share_a_sequence_that_shows_in_their_later_starts():
    class Later(PaysItsStart):
        resets = 0

        def draw(self):
            self.resets += 1
            return self.resets // 3

    assert twice(partial(AsyncVectorEnv, [Later] * 2), 8) == one_envs_loop(Later(), 8)


def test_an_env_whose_count_of_resets_changes_nothing_is_kept():
    built = Spy()

    class Counts(Jackpot):
        def pay(self):
            return self.start

    with Evaluator(lambda: built(1) or Counts(), num_episodes=8, num_envs=4) as evaluator:
        evaluator.evaluate(zeros)
        built.seen.clear()
        assert evaluator.evaluate(zeros).returns.tolist() == one_envs_loop(Counts(), 8)
    assert len(built.seen) == 1  # The witness.


@pytest.mark.parametrize("num_envs", [1, 3])
def test_wear_that_no_number_shows_is_kept_out_of_a_sequence(num_envs):
    class Both(DataSets):
        def __init__(self):
            super().__init__("unreadable")
            self.wear = np.zeros(1)

        def pay(self):
            self.wear += 1
            return super().pay() - self.wear[0]

    unworn = np.array(one_envs_loop(DataSets("array"), 9)) - (1 + 2) / 2
    np.testing.assert_allclose(twice(Both, 9, num_envs=num_envs), unworn)
