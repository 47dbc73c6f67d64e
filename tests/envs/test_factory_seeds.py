"""A factory's seed counts however late it shows in an episode, and costs no builds where it changes nothing."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import Evaluator
from tests.fakes import SEED, Spy, plain_loop, records, zeros

EPISODES = 20
IN_WORKERS = {"num_envs": 4, "num_workers": 2, "policy_in_workers": False}


class Walk(gym.Env):
    """The reset seed chooses the length. The first episodes are short, so no replay of one shows a late step."""

    lengths = (6, 3, 4, 5, 3, 4, 12, 9)

    def __init__(self, seed):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = gym.spaces.Discrete(1000)
        self.build(seed)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.lengths[(seed - SEED) % len(self.lengths)]
        return self.np_random.random(1), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(1), float(self.pay()), self.t == self.length, False, {}

    def build(self, seed):
        pass

    def pay(self):
        return 1


class BonusAtTheEnd(Walk):
    def build(self, seed):
        self.bonus = np.random.default_rng(seed).random()

    def pay(self):
        return self.bonus * (self.t == self.length)


class LateBonus(BonusAtTheEnd):
    def pay(self):
        return self.bonus * (self.t > 8)


class LateGenerator(Walk):
    def build(self, seed):
        self.rng = np.random.default_rng(seed)

    def pay(self):
        return self.rng.random() if self.t > 8 else 0


class LateSample(Walk):
    def build(self, seed):
        self.action_space.seed(seed)

    def pay(self):
        return self.action_space.sample() if self.t > 8 else 0


class LateSeed(Walk):
    def build(self, seed):
        self.level = seed

    def pay(self):
        return level_of(self) * (self.t > 8)


def level_of(env):
    return env.level


class LateClosure(Walk):
    def build(self, seed):
        self.pay = lambda: seed * (self.t > 8)


class HiddenBonus(Walk):
    """No attribute shows the bonus, as with a simulator. The first episode outlasts several others."""

    __slots__ = ("bonus",)
    lengths = (12, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 12, 12)

    def build(self, seed):
        self.bonus = memoryview(bytes([seed % 256]))

    def pay(self):
        return self.bonus[0] * (self.t == 12)


class HiddenBonusSoonSeen(HiddenBonus):
    """Only one env is reused before the first episode has ended."""

    lengths = (12, 10, 13, 13, 13)


class SomeResetsDraw(LateGenerator):
    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        self.bonus = self.draw() if self.length > 8 else 0
        return start

    def draw(self):
        return self.rng.random()

    def pay(self):
        return self.bonus


class SomeResetsReadTheSeed(SomeResetsDraw):
    def build(self, seed):
        self.level = seed

    def draw(self):
        return self.level % 5


SHAPED = [BonusAtTheEnd, LateBonus, LateGenerator, LateSample, LateSeed, LateClosure, HiddenBonus, HiddenBonusSoonSeen]
SHAPED += [SomeResetsDraw, SomeResetsReadTheSeed]


def hold_to_the_plain_loop(factory, build, **settings):
    seeds = range(SEED, SEED + EPISODES)
    expected = [plain_loop(partial(build, seed), lambda _: 0, 1, seed)[0] for seed in seeds]
    with Evaluator(factory, num_episodes=EPISODES, **settings) as evaluator:
        assert [records(evaluator.evaluate(zeros)) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("num_envs", [1, 4, 8, None])
@pytest.mark.parametrize("make", SHAPED)
def test_a_seed_that_shows_late_is_the_episodes_own(make, num_envs):
    hold_to_the_plain_loop(make, make, num_envs=num_envs)


@pytest.mark.parametrize("make", [BonusAtTheEnd, LateBonus, LateGenerator])
def test_so_it_is_in_workers(make):
    hold_to_the_plain_loop(make, make, **IN_WORKERS)


@pytest.mark.parametrize("settings", [{"num_envs": 1}, {"num_envs": 4}, {"num_envs": 8}, {}, IN_WORKERS], ids=str)
@pytest.mark.parametrize("make", [BonusAtTheEnd, LateGenerator])
def test_a_factory_without_a_seed_builds_the_same_env_for_all(make, settings):
    hold_to_the_plain_loop(partial(make, 3), lambda _: make(3), **settings)


class SeedsItsSpaces(Walk):
    def build(self, seed):
        self.action_space.seed(seed)
        self.observation_space.seed(seed)


class ResetsOnce(Walk):
    def build(self, seed):
        self.reset(seed=seed)


class State:
    """Like MuJoCo's data, it can be read only as a pickle, and that holds an address."""

    __slots__ = ("position",)

    def __reduce__(self):
        return float, (id(self) + self.position,)


class HoldsASimulator(Walk):
    def build(self, seed):
        self.state = State()
        self.state.position = 0

    def reset(self, *, seed=None, options=None):
        self.state.position = 1
        return super().reset(seed=seed)


class KeepsADefaultSeed(Walk):
    def build(self, seed):
        self.default_seed = seed

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.default_seed if seed is None else seed)


class NeverDraws(LateGenerator):
    def pay(self):
        return 1


class NotesTheTime(SeedsItsSpaces):
    def build(self, seed):
        super().build(seed)
        self.built_at = time.perf_counter_ns()


UNSHAPED = [Walk, SeedsItsSpaces, ResetsOnce, HoldsASimulator, KeepsADefaultSeed, NeverDraws, NotesTheTime]


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("make", UNSHAPED)
def test_a_seed_that_changes_no_episode_costs_no_build_for_each(make, num_envs):
    built, spec = Spy(), gym.envs.registration.EnvSpec("Walk-v0", make)

    def factory(seed):
        built(seed)
        return gym.wrappers.RecordEpisodeStatistics(gym.make(spec, seed=seed))

    with Evaluator(factory, num_episodes=EPISODES, num_envs=num_envs) as evaluator:
        evaluator.evaluate(zeros)
    # One env makes way for one with another seed. It takes two more builds to tell a clock from a seed.
    assert len(built.seen) <= num_envs + 1 + 2 * (make is NotesTheTime)
    hold_to_the_plain_loop(factory, make, num_envs=num_envs)


def test_nor_does_a_factory_that_resets_a_checked_env():
    built = Spy()

    def factory(seed):
        built(seed)
        env = gym.make("CartPole-v1")
        env.reset(seed=seed)
        return env

    with Evaluator(factory, num_episodes=EPISODES, num_envs=1) as evaluator:
        evaluator.evaluate(zeros)
    assert len(built.seen) == 2


def test_nor_does_a_seed_among_the_arguments_whose_name_a_step_happens_to_use():
    class Task(Walk):
        def __init__(self, task_kwargs):
            super().__init__(None)

    built, spec = Spy(), gym.envs.registration.EnvSpec("Task-v0", Task)
    with Evaluator(lambda seed: built(seed) or gym.make(spec, task_kwargs={"random": seed}), num_envs=1) as evaluator:
        evaluator.evaluate(zeros)
    assert len(built.seen) == 2
