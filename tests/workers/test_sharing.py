"""Workers get the episodes so that they finish together, and no score follows from who played what."""

import os
from fractions import Fraction
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_eval_callback import Episode, Evaluator, evaluate
from rl_eval_callback.rollout.jobs import Shard
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.workers.sharing import Shares
from tests.fakes import SEED, mlp


def play(shares, lengths, seconds_a_step, shard=None, tasks=None, times=1, **outcome):
    """Tell the shares of some evaluations, and give how many episodes each worker had in the last."""
    for _ in range(times):
        parts = [part.of(len(lengths)) for part in shares.of(shard or Shard())]
        outcomes = [Outcome(**outcome) for _ in parts]
        for part, own in zip(parts, outcomes, strict=True):
            for at in part:
                own.episodes[at] = Episode(at, at, 0.0, lengths[at], "terminated", task=tasks and tasks[at])
                own.seconds_by_task[own.episodes[at].task] += lengths[at] * seconds_a_step[at]
        shares.learn(outcomes)
    return list(map(len, parts))


UNEVEN = [30, 30, 10, 10, 10, 10, 10, 10]


def test_the_worker_with_the_long_episodes_gets_fewer():
    shares = Shares(2, 8)
    assert play(shares, UNEVEN, [1] * 8) == [4, 4]
    assert play(shares, UNEVEN, [1] * 8, times=10) == [2, 6]


def test_the_worker_with_the_slow_task_gets_fewer():
    assert play(Shares(2, 12), [10] * 12, [3] * 6 + [1] * 6, tasks="aaaaaabbbbbb", times=10) == [4, 8]


def test_a_slow_core_moves_nothing_within_a_task():
    assert play(Shares(2, 12), [10] * 12, [3] * 6 + [1] * 6, times=10) == [6, 6]


def test_a_small_gain_moves_nothing():
    assert play(Shares(2, 100), [11] * 50 + [10] * 50, [1] * 100, times=10) == [50, 50]


def test_episodes_that_are_played_in_rounds_are_shared_equally_again():
    shares = Shares(2, 8)
    play(shares, UNEVEN, [1] * 8, times=10)
    assert [play(shares, UNEVEN, [1] * 8, is_divisible=False) for _ in range(2)] == [[2, 6], [4, 4]]


@pytest.mark.parametrize("seed", range(20))
def test_the_workers_of_all_ranks_cover_each_episode_and_each_round_once(seed):
    generator = np.random.default_rng(seed)
    ranks, workers, episodes = map(int, generator.integers([1, 2, 4], [4, 5, 30]))
    lengths, covered = (generator.integers(1, 6, episodes) ** 4).tolist(), []
    for rank in range(ranks):
        shares, shard = Shares(workers, episodes), Shard(Fraction(rank, ranks), Fraction(rank + 1, ranks))
        play(shares, lengths, [1] * episodes, shard, times=6)
        covered += shares.of(shard)
    for count in (episodes, 3, 7):
        assert [each for part in covered for each in part.of(count)] == list(range(count))


class FirstIsLong(gym.Env):
    """Reports the process that plays it. With `draws`, it draws from NumPy late in its first episode."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, draws=False):
        self.draws = draws

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 150 if seed == SEED else 5
        return self.np_random.normal(size=1).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        reward = action.item() + (np.random.rand() if self.draws and self.left == 20 else 0)
        return action + 1, reward, not self.left, False, {"process": os.getpid()}


@pytest.mark.parametrize("draws", [False, True])
def test_real_workers_take_over_episodes_only_where_no_bit_can_change(draws):
    policy, settings = mlp(1, 1), {"num_episodes": 8, "env_kwargs": {"draws": draws}, "info_keys": "process"}
    with Evaluator(FirstIsLong, num_workers=2, **settings) as evaluator:
        first, *_, last = (evaluator.evaluate(policy) for _ in range(12))
    processes = [each.info["process"] for each in last.episodes]
    assert processes.count(processes[0]) == 1
    assert last.returns.tolist() == first.returns.tolist()
    assert first.returns.tolist() == evaluate(policy, FirstIsLong, **settings).returns.tolist()


def test_episodes_stay_with_their_workers_if_the_policy_draws_late_from_a_generator_that_they_share():
    def policy(obs):
        if (obs == 110).any():
            torch.rand(1)
        return obs.round()

    with Evaluator(
        FirstIsLong, num_workers=2, num_episodes=8, env_kwargs={"draws": False}, info_keys="process"
    ) as each:
        *_, last = (each.evaluate(policy) for _ in range(12))
    processes = [episode.info["process"] for episode in last.episodes]
    assert processes.count(processes[0]) == 4


def test_a_task_that_one_worker_plays_whole_may_be_divided_too():
    tasks = {"first is long": {}, "short": {"max_episode_steps": 1}}
    with Evaluator(FirstIsLong, tasks=tasks, num_episodes=4, num_workers=2, info_keys="process") as evaluator:
        outcomes, learn = [], Shares.learn
        with mock.patch.object(Shares, "learn", lambda self, parts: outcomes.extend(parts) or learn(self, parts)):
            evaluator.evaluate(mlp(1, 1))
    assert [list(each.seconds_by_task) for each in outcomes] == [["first is long"], ["short"]]
    assert all(each.is_divisible for each in outcomes)
