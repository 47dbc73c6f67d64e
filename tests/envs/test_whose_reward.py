"""Whose reward is the score is settled by where a wrapper sits and what it does, not by its name or its base class."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv

from rl_eval_callback import EvalError, evaluate
from tests.fakes import Corridor, Opaque, records, sync, zeros


class Triples(gym.RewardWrapper):
    def reward(self, reward):
        return 3 * reward


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 2, *rest


class PaysAtTheEnd(gym.Wrapper):
    def reset(self, **keywords):
        self.owed = 0.0
        return self.env.reset(**keywords)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.owed += reward
        return observation, self.owed * (terminated or truncated), terminated, truncated, info


class TwoObjectives(Corridor):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array([1.0, 4.0]), *rest


class Weighted(gym.RewardWrapper):
    def reward(self, reward):
        return float(reward @ [1, 0.5])


class Checkpoints(gym.Wrapper):
    """Ends the episode at each second step, and its `reset` carries on with the game."""

    is_over = True

    def step(self, action):
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return self.observation, reward, terminated or self.observation[0] % 2 == 0, truncated, info

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.is_over else (self.observation, {})


FORMS = {
    "factory": lambda make: make,
    "sync": lambda make: partial(sync, make),
    "opaque": lambda make: lambda: Opaque(sync(make)),
    "async": lambda make: partial(AsyncVectorEnv, [make] * 2, context="fork"),  # So that it knows our ids.
}


def scored(env, **settings):
    return set(records(evaluate(zeros, env, num_episodes=4, **settings)))


@pytest.fixture
def register():
    yield partial(gym.register, "Paid-v0")
    del gym.registry["Paid-v0"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", [Triples, Bonus])
def test_a_wrapper_that_pays_otherwise_is_refused_until_the_level_to_score_is_marked(wrapper, form):
    with pytest.raises(EvalError, match=rf"wrappers \({wrapper.__name__}\) pay 9.*RecordEpisodeStatistics"):
        scored(FORMS[form](lambda: wrapper(Corridor())))
    assert scored(FORMS[form](lambda: wrappers.RecordEpisodeStatistics(wrapper(Corridor())))) == {(9, 3)}
    assert scored(FORMS[form](lambda: wrapper(wrappers.RecordEpisodeStatistics(Corridor())))) == {(3, 3)}


@pytest.mark.parametrize("form", FORMS)
def test_the_outermost_reward_counts_when_the_reward_check_is_skipped(form):
    assert scored(FORMS[form](lambda: Triples(Corridor())), skip_checks=["reward"]) == {(9, 3)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", [Triples, Bonus])
def test_a_registered_ids_own_wrappers_are_its_task(wrapper, form, register):
    register(lambda: wrapper(Corridor()))
    assert scored("Paid-v0") == {(9, 3)}
    assert scored(FORMS[form](lambda: wrappers.NormalizeReward(gym.make("Paid-v0")))) == {(9, 3)}
    with pytest.raises(EvalError, match="pays 9 where its wrappers"):
        scored(FORMS[form](lambda: Bonus(gym.make("Paid-v0"))))


@pytest.mark.parametrize("form", FORMS)
def test_a_known_clipper_does_not_count_wherever_it_sits(form):
    def make():
        return wrappers.RecordEpisodeStatistics(Triples(wrappers.ClipReward(Corridor(), 0, 0.5)))

    assert scored(FORMS[form](make)) == {(9, 3)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stock", [wrappers.ClipReward, wrappers.RecordEpisodeStatistics])
def test_a_namesake_of_a_stock_wrapper_is_not_taken_for_it(stock, form):
    namesake = type(stock.__name__, (Bonus,), {})
    with pytest.raises(EvalError, match="pays 3 where its wrappers"):
        scored(FORMS[form](lambda: namesake(Corridor())))
    assert scored(FORMS[form](lambda: wrappers.ClipReward(Corridor(), 0, 0.5))) == {(3, 3)}


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapper_that_only_pays_later_changes_nothing(form):
    assert scored(FORMS[form](lambda: PaysAtTheEnd(Corridor()))) == {(3, 3)}


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapper_that_makes_a_vector_reward_scalar_defines_the_task(form):
    assert scored(FORMS[form](lambda: Weighted(TwoObjectives()))) == {(9, 3)}


@pytest.mark.parametrize("form", ["factory", "sync"])
def test_a_vector_reward_is_refused_by_name(form):
    with pytest.raises(EvalError, match="reward"):
        scored(FORMS[form](TwoObjectives))


@pytest.mark.parametrize("form", FORMS)
def test_a_lost_life_does_not_end_the_episode_whatever_the_wrapper_is_called(form):
    assert scored(FORMS[form](lambda: Checkpoints(Corridor((7,))))) == {(7, 7)}
