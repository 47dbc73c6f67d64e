"""Each episode starts where the user's own loop would start it, and plays on an env that is as good as new."""

import itertools
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_eval_callback import EvalError, Evaluator, evaluate
from tests.fakes import SEED, Opaque, Spy, plain_loop, records, sync, zeros
from tests.training import Climber, callback, fit


class PaysItsStart(gym.Env):
    """Two steps, which pay the start between them. Subclasses say where that comes from."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.start = 0, self.draw()
        return np.array([self.start], np.float64), {"success": False}

    def step(self, action):
        self.t += 1
        return np.array([self.start], np.float64), self.pay() / 2, self.t == 2, False, {"success": self.start == 0}

    def draw(self):
        return self.np_random.random()

    def pay(self):
        return float(self.start)


class OwnGenerator(PaysItsStart):
    def __init__(self, seed=42):
        self.generator = np.random.default_rng(seed)

    def draw(self):
        return self.generator.random()


class Listed(PaysItsStart):
    def __init__(self, count=4):
        self.starts = itertools.cycle(range(count))

    def draw(self):
        return next(self.starts)


class Fixed(PaysItsStart):
    def draw(self):
        return 0


class Curriculum(PaysItsStart):
    episodes = 0

    def draw(self):
        self.episodes += 1
        return super().draw()

    def pay(self):
        return 10.0 - (self.episodes - 1) // 5


class Levels(PaysItsStart):
    def __init__(self, level):
        self.level = level

    def pay(self):
        return float(self.level)


class SharedWorld(PaysItsStart):
    """All copies in a process move one body."""

    position = 0.0

    def draw(self):
        SharedWorld.position = super().draw()
        return SharedWorld.position

    def pay(self):
        SharedWorld.position += 1
        return SharedWorld.position


class OneInstance(PaysItsStart):
    open_in = None

    def __init__(self):
        if OneInstance.open_in == os.getpid():
            raise RuntimeError("Only one connection is allowed.")
        OneInstance.open_in = os.getpid()

    def close(self):
        OneInstance.open_in = None


class NoisySteps(PaysItsStart):
    def __init__(self, seed=7):
        self.noise = np.random.default_rng(seed)

    def pay(self):
        return self.noise.random()


def twice(env, episodes=8, **settings):
    """The returns of an evaluation, which a second one must repeat."""
    with Evaluator(env, num_episodes=episodes, **settings) as evaluator:
        first, second = (evaluator.evaluate(zeros).returns.tolist() for _ in range(2))
    assert first == second
    return first


def plain_returns(make, episodes=8):
    return [total for total, _ in plain_loop(make, lambda _: 0, episodes)]


FORMS = {
    "one-row": (lambda make: make, {"num_envs": 1}),
    "three-rows": (lambda make: make, {"num_envs": 3}),
    "a-row-each": (lambda make: make, {}),
    "sync": (lambda make: partial(sync, make, 3), {}),
    "async": (lambda make: partial(AsyncVectorEnv, [make] * 2), {}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("make", "expected"),
    [(OwnGenerator, np.random.default_rng(42).random(8).tolist()), (Listed, [0, 1, 2, 3, 0, 1, 2, 3])],
    ids=["generator", "list"],
)
def test_an_envs_own_sequence_is_played_in_order_each_time(make, expected, form):
    wrap, settings = FORMS[form]
    assert twice(wrap(make), **settings) == expected


class TwoGoals(PaysItsStart):
    """Its first two starts often agree by chance."""

    def __init__(self, seed, source, is_shown):
        self.goals, self.is_shown = gym.spaces.Discrete(2, seed=seed), is_shown
        self.generator = np.random.default_rng(seed) if source == "generator" else None

    def draw(self):
        self.goal = np.array(self.goals.sample() if self.generator is None else self.generator.integers(2))
        return self.goal * self.is_shown

    def pay(self):
        return float(self.goal)


@pytest.mark.filterwarnings("ignore:All episodes had")
@pytest.mark.parametrize("form", ["one-row", "three-rows", "sync"])
@pytest.mark.parametrize("source", ["generator", "space"])
@pytest.mark.parametrize("is_shown", [True, False])
def test_a_sequence_is_played_although_its_first_starts_agree(form, source, is_shown):
    wrap, settings = FORMS[form]
    for seed in range(12):
        expected = np.random.default_rng(seed).integers(2, size=8).tolist()
        assert twice(wrap(partial(TwoGoals, seed, source, is_shown)), **settings) == expected


def test_a_used_env_jumps_back_in_the_sequence_of_one_of_its_spaces():
    built = Spy()
    with Evaluator(lambda: built(1) or TwoGoals(0, "space", True), num_episodes=8, num_envs=2) as evaluator:
        first = evaluator.evaluate(zeros)
        built.seen.clear()
        assert (evaluator.evaluate(zeros).episodes, len(built.seen)) == (first.episodes, 1)  # The witness.


def test_an_unseeded_generator_that_no_start_shows_changes_nothing(recwarn):
    class Tinted(PaysItsStart):
        def __init__(self):
            self.tints = np.random.default_rng()

        def draw(self):
            self.tint = self.tints.random(3)
            return super().draw()

    assert twice(Tinted, num_envs=3) == plain_returns(Tinted)
    assert not recwarn


@pytest.mark.parametrize("num_workers", [0, 2])
def test_rows_with_different_sequences_each_play_their_own(num_workers):
    def make():
        return SyncVectorEnv([partial(OwnGenerator, seed) for seed in (1, 2, 1)])

    one, two = (np.random.default_rng(seed).random(4).tolist() for seed in (1, 2))
    assert twice(make, 6, num_workers=num_workers) == [one[0], two[0], one[1], one[2], two[1], one[3]]


def test_rows_with_different_sequences_are_kept_and_reset_once_for_each_episode():
    calls = []

    class Counted(OwnGenerator):
        def __init__(self, seed):
            super().__init__(seed)
            calls.append("build")

        def draw(self):
            calls.append("reset")
            return super().draw()

    with Evaluator(lambda: SyncVectorEnv([partial(Counted, seed) for seed in range(5)]), num_episodes=50) as evaluator:
        evaluator.evaluate(zeros)
        calls.clear()
        evaluator.evaluate(zeros)
    assert (calls.count("build"), calls.count("reset")) == (5, 50 + 1 + 1)  # One replay, and the witness.


def test_workers_play_their_own_part_of_the_sequence():
    assert twice(OwnGenerator, num_workers=2, num_envs=2) == np.random.default_rng(42).random(8).tolist()


def test_one_task_solved_of_four_is_a_quarter():
    assert evaluate(zeros, Listed).metrics["success_rate"] == 0.25


@pytest.mark.parametrize("num_envs", [1, 2, 8])
@pytest.mark.parametrize("make", [lambda seed: Listed(100), lambda seed=0: Listed(100)], ids=["required", "default"])
def test_a_factorys_seed_does_not_disturb_the_sequence(make, num_envs):
    assert twice(make, num_envs=num_envs) == list(range(8))


def test_an_env_that_we_are_handed_is_not_reset_before_its_first_episode():
    with pytest.warns(UserWarning, match="ignores its reset seed"):
        assert evaluate(zeros, Listed(100), num_episodes=4).returns.tolist() == [0, 1, 2, 3]


def test_rows_that_walk_in_step_and_cannot_be_parted_are_refused():
    class Whole(SyncVectorEnv):
        def step(self, actions):
            return super().step(actions)

    for make in (lambda: Whole([Listed] * 2), lambda: Opaque(sync(Listed))):
        with pytest.raises(EvalError, match="Pass the factory of one single env"):
            evaluate(zeros, make, num_episodes=4)


def test_one_fixed_start_gives_the_score_no_interval_and_one_message():
    with pytest.warns(UserWarning, match="same observations") as caught, Evaluator(Fixed) as evaluator:
        metrics = [evaluator.evaluate(zeros).metrics for _ in range(2)][-1]
    assert (metrics["success_rate"], [name for name in metrics if "_ci_" in name], len(caught)) == (1, [], 1)


@pytest.mark.parametrize("form", FORMS)
def test_an_env_that_gets_harder_with_use_scores_the_same_weights_the_same(form):
    wrap, settings = FORMS[form]
    with Evaluator(wrap(Curriculum), num_episodes=4, **settings) as evaluator:
        assert [evaluator.evaluate(zeros).metrics["avg_reward"] for _ in range(8)] == [10] * 8


def test_a_factorys_default_seed_is_left_to_pick_the_level():
    assert twice(lambda seed=3: Levels(seed)) == [3] * 8


def test_a_factorys_required_seed_follows_the_episode():
    assert twice(lambda seed: Levels(seed - SEED), num_envs=2) == list(range(8))


@pytest.mark.parametrize("make", [SharedWorld, OneInstance])
def test_a_simulator_that_needs_a_process_to_itself_is_refused_and_the_advice_works(make, monkeypatch):
    monkeypatch.setattr(OneInstance, "open_in", None)
    with pytest.raises(EvalError, match="`num_envs=1`, with `num_workers=1`"):
        evaluate(zeros, make, num_episodes=4)
    assert twice(make, 4, num_envs=1) == plain_returns(make, 4)


@pytest.mark.parametrize("make", [SharedWorld, OneInstance])
def test_a_simulator_that_needs_a_process_to_itself_needs_a_worker_beside_trainings_copy(make, monkeypatch):
    monkeypatch.setattr(OneInstance, "open_in", None)
    expected, module = plain_returns(make, 2), Climber()
    module.env = make()
    with pytest.raises(EvalError, match="`num_workers=1`"):
        fit(module, callback(make, policy=lambda _: zeros, num_envs=1), max_steps=1)
    position, evaluation = SharedWorld.position, callback(make, policy=lambda _: zeros, num_envs=1, num_workers=1)
    fit(module, evaluation, max_steps=1)
    assert (evaluation.result.returns.tolist(), SharedWorld.position) == (expected, position)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_noise_that_reset_does_not_seed_is_refused_and_the_advice_works(num_envs):
    with pytest.raises(EvalError, match="a factory that has a `seed` parameter without a default"):
        twice(NoisySteps, num_envs=num_envs)
    expected = [np.random.default_rng(SEED + index).random(2).mean() for index in range(8)]
    assert twice(lambda seed: NoisySteps(seed), num_envs=num_envs) == expected


@pytest.mark.parametrize("vector", [SyncVectorEnv, lambda makes: Opaque(SyncVectorEnv(makes)), AsyncVectorEnv])
def test_rows_that_are_different_tasks_must_be_played_equally_often(vector):
    def make():
        return vector([partial(Levels, level) for level in (1, 0, 0)])

    with pytest.raises(EvalError, match="Pass `num_episodes=6`"):
        evaluate(zeros, make, num_episodes=4)
    assert records(evaluate(zeros, make, num_episodes=6)) == [(1, 2), (0, 2), (0, 2)] * 2


class Draws(gym.Env):
    """Observes a draw from its constructor's generator, and pays that and the next of three hidden goals."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, built, goals):
        built(1)
        self.generator, self.goals = np.random.default_rng(0), itertools.cycle(goals)

    def reset(self, *, seed=None, options=None):
        self.start, self.goal = self.generator.random(1, np.float32), np.array(next(self.goals))
        return self.start, {}

    def step(self, action):
        return self.start, float(self.start[0] + self.goal), True, False, {}


@pytest.mark.parametrize(("goals", "is_reused"), [([0], True), ([0, 0, 5], False)])
def test_a_used_env_jumps_back_in_its_sequence_unless_some_of_that_is_hidden(goals, is_reused):
    built = Spy()
    expected = np.random.default_rng(0).random(6, np.float32) + np.resize(goals, 6)
    with Evaluator(lambda: Draws(built, goals), num_episodes=6, num_envs=3) as evaluator:
        first = evaluator.evaluate(lambda obs: obs)
        built.seen.clear()
        second = evaluator.evaluate(lambda obs: obs)
    np.testing.assert_allclose([first.returns, second.returns], [expected] * 2, rtol=1e-6)
    assert (len(built.seen) == 1) == is_reused  # One is the witness.
