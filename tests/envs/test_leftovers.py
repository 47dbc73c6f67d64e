"""What one episode leaves in an env reaches no other, whichever episodes write it and whichever read it."""

import itertools
from fractions import Fraction
from functools import cached_property, partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import Evaluator, evaluate
from tests.clocks import Clock, use_clock
from tests.fakes import SEED, Spy, plain_loop, records, sync, zeros

GOAL, PIT = 1, 2


class Ends(gym.Env):
    """The seed decides whether an episode ends at the goal, in the pit, or nowhere, as the first one does."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t, self.end = 0, (seed - SEED) % 3
        self.begin()
        return np.array([self.end], np.float64), {}

    def step(self, action):
        self.t += 1
        is_over = self.t == 6
        return np.array([self.end], np.float64), float(self.pay() if is_over else 0), is_over, False, {}

    def begin(self):
        pass


class BonusPaidOnce(Ends):
    def pay(self):
        if self.end != GOAL or hasattr(self, "is_paid"):
            return 0
        self.is_paid = True
        return 10


class LevelRisesAtTheNextReset(Ends):
    level, has_won = 0, False

    def begin(self):
        self.level, self.has_won = self.level + self.has_won, False

    def pay(self):
        self.has_won = self.end == GOAL
        return self.has_won * (10 - self.level)


class HandicapForOneEpisode(Ends):
    has_won = False

    def begin(self):
        self.handicap, self.has_won = self.has_won, False

    def pay(self):
        self.has_won = self.end == GOAL
        return self.end * (10 - self.handicap)


class Coin:
    is_taken = False


EASY, HARD = [0], [1]
KEEPS = {
    "shared list": (lambda: EASY, lambda env: setattr(env, "kept", HARD), sum),
    "number": (lambda: 0, lambda env: setattr(env, "kept", env.kept + 1), lambda kept: kept),
    "list": (list, lambda env: env.kept.append(1), len),
    "set": (set, lambda env: env.kept.add((1, 2)), len),
    "array": (lambda: np.zeros(3), lambda env: env.kept.fill(1), np.sum),
    "table": (dict, lambda env: env.kept.update({(1, 2): 1}), len),
    "entry": (lambda: {"wins": 0}, lambda env: env.kept.update(wins=1), lambda kept: kept["wins"]),
    "namespace": (lambda: SimpleNamespace(wins=0), lambda env: setattr(env.kept, "wins", 1), lambda kept: kept.wins),
    "generator": (lambda: np.random.default_rng(0), lambda env: env.kept.random(), lambda kept: kept.integers(99)),
    "object": (Coin, lambda env: setattr(env.kept, "is_taken", True), lambda kept: kept.is_taken),
    "objects": (lambda: [Coin()], lambda env: setattr(env.kept[0], "is_taken", True), lambda kept: kept[0].is_taken),
}


class OnlyThePitReads(Ends):
    def __init__(self, keeps, written_at=(GOAL,)):
        self.keeps, self.written_at, self.kept = keeps, written_at, KEEPS[keeps][0]()

    def pay(self):
        _, write, read = KEEPS[self.keeps]
        if self.end in self.written_at:
            write(self)
        return -5 * read(self.kept) if self.end == PIT else 1


class LoadsItsFeesWhenNeeded(Ends):
    table, fee = None, 0

    def pay(self):
        if self.end == PIT and self.table is None:
            self.table, self.fee = Fraction(1, 2), 3  # Another library's object, and plain data.
        return 10 - self.fee * (self.end == PIT)


class RepairsAtTheNextReset(Ends):
    def __init__(self):
        self.map, self.dug = np.zeros((300, 300)), None

    def begin(self):
        if self.dug is not None:
            self.map[self.dug] = 0

    def pay(self):
        if self.end != GOAL:
            return 0
        found, self.map[3, 3], self.dug = self.map[3, 3], 1, (3, 3)
        return 10 - found


class KeepsAListAndThenANumber(Ends):
    def __init__(self):
        self.last = [0, 0]

    def pay(self):
        self.last = np.int64(self.end)
        return self.end


WORN = {each.__name__: each for each in (BonusPaidOnce, LevelRisesAtTheNextReset, HandicapForOneEpisode)}
WORN |= {each.__name__: each for each in (LoadsItsFeesWhenNeeded, RepairsAtTheNextReset, KeepsAListAndThenANumber)}
WORN |= {f"the goal writes {keeps}": partial(OnlyThePitReads, keeps) for keeps in KEEPS}
WORN["all write"] = partial(OnlyThePitReads, "number", (0, GOAL, PIT))


def hold_to_the_plain_loop(make, env=None, **settings):
    with Evaluator(env or make, num_episodes=12, **settings) as evaluator:
        assert [records(evaluator.evaluate(zeros)) for _ in range(3)] == [plain_loop(make, lambda _: 0, 12)] * 3


@pytest.mark.parametrize("num_envs", [1, 4, None])
@pytest.mark.parametrize("name", WORN)
def test_wear_that_the_first_episode_does_not_show_changes_no_score(name, num_envs):
    hold_to_the_plain_loop(WORN[name], num_envs=num_envs)


def test_nor_does_it_in_a_vector_env_or_in_workers():
    hold_to_the_plain_loop(BonusPaidOnce, partial(sync, BonusPaidOnce))
    hold_to_the_plain_loop(BonusPaidOnce, num_envs=4, num_workers=2, policy_in_workers=False)


@pytest.mark.filterwarnings("ignore:The env ignores")
@pytest.mark.parametrize("num_envs", [1, 4, None])
@pytest.mark.parametrize("keeps", ["number", "array", "table"])
@pytest.mark.parametrize("starts", ["counter", "iterator", "chance"])
def test_nor_does_it_in_an_env_that_ignores_its_seed(starts, keeps, num_envs):
    class OwnStarts(OnlyThePitReads):
        def __init__(self, keeps):
            super().__init__(keeps)
            self.resets, self.numbers = 0, itertools.count() if starts == "iterator" else None

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            number = (
                next(self.numbers) if starts == "iterator" else self.resets - 1 if starts == "counter" else seed - SEED
            )
            observation, info = super().reset(seed=SEED + number)
            return observation + (starts == "chance") * np.random.default_rng().random(), info

    with Evaluator(partial(OwnStarts, keeps), num_episodes=12, num_envs=num_envs) as evaluator:
        assert [evaluator.evaluate(zeros).returns.tolist() for _ in range(3)] == [[1, 1, 0] * 4] * 3


class Tallies(Ends):
    """It keeps many things that never matter. Only `log` is the user's."""

    def __init__(self, built, log):
        built(1)
        self.log, self.steps, self.resets, self.wins = log, 0, 0, 0

    def begin(self):
        self.resets += 1

    @cached_property
    def inner_space(self):
        return gym.spaces.Discrete(2)

    def step(self, action):
        self.steps, self.last_action = self.steps + 1, action % self.inner_space.n
        return super().step(action)

    def pay(self):
        self.wins += self.end == GOAL
        self.log.append(self.end)
        return self.end


@pytest.mark.parametrize("num_envs", [1, 4, None])
def test_an_env_whose_counts_never_matter_is_kept_and_the_users_log_is_left_alone(num_envs):
    built, log = Spy(), []
    with Evaluator(lambda: Tallies(built, log), num_episodes=12, num_envs=num_envs) as evaluator:
        for _ in range(2):
            evaluator.evaluate(zeros)
        built.seen.clear()
        before = list(log)
        assert evaluator.evaluate(zeros).returns.tolist() == [0, GOAL, PIT] * 4
    assert (built.seen, log[: len(before)]) == ([1], before)  # The witness.
    assert log[len(before) :].count(PIT) == 4


def test_one_env_that_only_starts_differently_is_built_once():
    class Plain(Ends):
        def pay(self):
            return self.end

    built = Spy()
    with Evaluator(lambda: built(1) or Plain(), num_episodes=12, num_envs=1) as evaluator:
        evaluator.evaluate(zeros)
    assert built.seen == [1]


@pytest.mark.parametrize("num_envs", [1, 4, None])
@pytest.mark.parametrize("complains", [True, False])
def test_an_env_whose_count_must_match_its_simulators_is_built_anew(complains, num_envs):
    class Client(Ends):
        def __init__(self):
            self.sent, self.server = 0, (each for each in range(10**6))

        def pay(self):
            is_in_step, self.sent = self.sent == next(self.server), self.sent + 1
            assert is_in_step or not complains
            return is_in_step

    hold_to_the_plain_loop(Client, num_envs=num_envs)


@pytest.mark.parametrize("num_envs", [1, 4, None])
def test_wear_that_no_attribute_shows_is_found_by_a_replay(num_envs):
    class InTheSimulator(Ends):
        def __init__(self):
            self.simulator = (each for each in range(10**6))

        def pay(self):
            return next(self.simulator)

    hold_to_the_plain_loop(InTheSimulator, num_envs=num_envs)


class Logs(Ends):
    def __init__(self, log):
        self.log = log

    def pay(self):
        self.log.append(self.end)
        return self.end


def test_a_list_that_the_user_gives_to_each_env_loses_nothing():
    logs, paid = [], []

    class Counted(Logs):
        def pay(self):
            paid.append(self.end)
            return super().pay()

    evaluate(zeros, lambda: logs.append([]) or Counted(logs[-1]), num_episodes=12, num_envs=2)
    assert sum(map(len, logs)) == len(paid) >= 12


def test_slow_builds_are_told_of_with_the_attribute_that_causes_them(monkeypatch):
    use_clock(monkeypatch, Clock(tick=1), "envs.slots")
    with pytest.warns(UserWarning, match="built again for later episodes.*`log`"):
        evaluate(zeros, lambda: Logs([]), num_episodes=12, num_envs=2)


@pytest.mark.filterwarnings("ignore:The env ignores")
def test_nothing_is_put_back_where_no_replay_could_show_the_harm():
    class Client(Ends):
        def __init__(self):
            self.sent, self.server = 0, (each for each in range(10**6))

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + np.random.default_rng().random(), {}

        def pay(self):
            is_in_step, self.sent = self.sent == next(self.server), self.sent + 1
            return is_in_step

    assert evaluate(zeros, Client, num_episodes=12, num_envs=2).returns.tolist() == [1] * 12
