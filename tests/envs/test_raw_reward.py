"""Scores are the task's own, whatever training's wrappers do to rewards and episode ends."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv

from rl_eval_callback import evaluate
from tests.fakes import Corridor, Opaque, records, sync, zeros


class Fives(Corridor):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 5.0, *rest


class Sign(gym.Wrapper):
    """Not a RewardWrapper, so only its place says what it is."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, min(reward, 1.0), *rest


class LosesALifeEachStep(gym.Wrapper):
    was_real_done = True

    def __init__(self, env):
        super().__init__(env)
        self.was_real_done = True

    def step(self, action):
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        return self.observation, reward, True, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if self.was_real_done else (self.observation, {})


STACKS = {
    "normalized": lambda: wrappers.NormalizeReward(Fives()),
    "normalized-then-clipped": lambda: wrappers.TransformReward(wrappers.NormalizeReward(Fives()), lambda r: min(r, 1)),
    "clipped-outside-statistics": lambda: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Fives()), -1, 1),
    "normalized-inside-statistics": lambda: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(Fives())),
    "custom-outside-statistics": lambda: Sign(wrappers.RecordEpisodeStatistics(Fives())),
    "task-reward-inside-statistics": lambda: wrappers.RecordEpisodeStatistics(
        wrappers.TransformReward(Corridor(), lambda r: 5 * r)
    ),
}
FORMS = {
    "factory": lambda make: make,
    "sync": sync,
    "opaque": lambda make: Opaque(sync(make)),
    "async": lambda make: partial(AsyncVectorEnv, [make] * 2),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stack", STACKS)
def test_the_score_is_the_raw_return(stack, form):
    assert records(evaluate(zeros, FORMS[form](STACKS[stack]), num_episodes=5)) == [(15, 3)] * 5


@pytest.mark.parametrize("core", [sync, lambda make: Opaque(sync(make)), lambda make: AsyncVectorEnv([make] * 2)])
def test_vector_reward_wrappers_are_read_beneath(core):
    def make():
        return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(core(Fives)), -1, 1)

    assert records(evaluate(zeros, make, num_episodes=3)) == [(15, 3)] * 3


@pytest.mark.parametrize("form", ["factory", "sync", "async"])
@pytest.mark.parametrize(("cap", "expected"), [(None, (15, 3)), (2, (10, 2))])
def test_the_whole_game_is_the_episode(form, cap, expected):
    env = FORMS[form](lambda: Sign(LosesALifeEachStep(wrappers.RecordEpisodeStatistics(Fives()))))
    assert records(evaluate(zeros, env, num_episodes=5, num_envs=2, max_episode_steps=cap)) == [expected] * 5


def test_a_wrapper_that_really_ends_the_episode_is_believed():
    class EndsEarly(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, observation[0] == 2, truncated, info

    assert records(evaluate(zeros, lambda: EndsEarly(wrappers.RecordEpisodeStatistics(Fives())), num_episodes=1)) == [
        (10, 2)
    ]


def test_a_given_env_is_left_as_it_was():
    env = STACKS["normalized"]()
    evaluate(zeros, env, num_episodes=1)
    assert not {"step", "reset"} & vars(env.env).keys()
