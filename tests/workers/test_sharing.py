"""Workers get the episodes so that they finish together, and no score follows from who played what."""

import os
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest

from rl_eval_callback import Episode, Evaluator, evaluate
from rl_eval_callback.rollout.jobs import Shard
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.workers import sharing
from rl_eval_callback.workers.sharing import Shares
from tests.fakes import SEED, mlp


def play(shares, lengths, seconds_a_step, shard=None, **outcome):
    """Tell the shares of one evaluation, and give how many episodes each worker had."""
    parts = [part.of(len(lengths)) for part in shares.of(shard or Shard())]
    shares.learn(
        [
            Outcome(
                {at: Episode(at, at, 0.0, lengths[at], "terminated") for at in part},
                duration_s=sum(lengths[at] * seconds_a_step[at] for at in part),
                **outcome,
            )
            for part in parts
        ]
    )
    return list(map(len, parts))


def test_the_worker_with_the_long_episodes_gets_fewer():
    shares, lengths = Shares(2, 8), [30, 30, 10, 10, 10, 10, 10, 10]
    assert [play(shares, lengths, [1] * 8) for _ in range(4)] == [[4, 4], [2, 6], [2, 6], [2, 6]]


def test_the_worker_with_the_slow_task_gets_fewer():
    shares = Shares(2, 12)
    assert [play(shares, [10] * 12, [3] * 6 + [1] * 6) for _ in range(4)] == [[6, 6], [4, 8], [4, 8], [4, 8]]


def test_a_small_gain_moves_nothing():
    shares = Shares(2, 100)
    assert [play(shares, [11] * 50 + [10] * 50, [1] * 100) for _ in range(2)] == [[50, 50]] * 2


def test_episodes_that_are_played_in_rounds_are_shared_equally_again():
    shares, lengths = Shares(2, 8), [30, 30, 10, 10, 10, 10, 10, 10]
    play(shares, lengths, [1] * 8)
    assert [play(shares, lengths, [1] * 8, is_divisible=False) for _ in range(2)] == [[2, 6], [4, 4]]


@pytest.mark.parametrize("seed", range(20))
def test_the_workers_of_all_ranks_cover_each_episode_and_each_round_once(seed):
    generator = np.random.default_rng(seed)
    ranks, workers, episodes = map(int, generator.integers([1, 2, 4], [4, 5, 30]))
    lengths, covered = (generator.integers(1, 6, episodes) ** 4).tolist(), []
    for rank in range(ranks):
        shares, shard = Shares(workers, episodes), Shard(Fraction(rank, ranks), Fraction(rank + 1, ranks))
        play(shares, lengths, [1] * episodes, shard)
        covered += shares.of(shard)
    for count in (episodes, 3, 7):
        assert [each for part in covered for each in part.of(count)] == list(range(count))


class FirstAreLong(gym.Env):
    """Reports the process that plays it. With `draws`, it draws from NumPy after the steps that are watched for it."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, draws=False):
        self.draws = draws

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 150 if seed - SEED < 2 else 5
        return self.np_random.normal(size=1).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        reward = action.item() + (np.random.rand() if self.draws and self.left == 20 else 0)
        return action + 1, reward, not self.left, False, {"process": os.getpid()}


@pytest.mark.parametrize(("draws", "with_the_first"), [(False, 1), (True, 4)])
def test_real_workers_take_over_episodes_only_where_no_bit_can_change(monkeypatch, draws, with_the_first):
    monkeypatch.setattr(
        sharing, "_seconds_of_each", lambda part: [part.episodes[at].length for at in sorted(part.episodes)]
    )
    policy, settings = mlp(1, 1), {"num_episodes": 8, "env_kwargs": {"draws": draws}, "info_keys": "process"}
    with Evaluator(FirstAreLong, num_workers=2, **settings) as evaluator:
        first, second = evaluator.evaluate(policy), evaluator.evaluate(policy)
    processes = [each.info["process"] for each in second.episodes]
    assert processes.count(processes[0]) == with_the_first
    assert second.returns.tolist() == first.returns.tolist()
    assert draws or first.returns.tolist() == evaluate(policy, FirstAreLong, **settings).returns.tolist()
