"""Intervals against hand-worked answers, and their coverage by simulation."""

import math

import numpy as np
import pytest
from scipy.stats import binom

from rl_eval_callback import evaluate
from rl_eval_callback.support.statistics import interquartile_mean, mean_interval, rate_interval
from tests.fakes import Corridor, Seeded, zeros


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([-900.0, 1, 2, 3, 4, 5, 6, 900])) == 3.5


def test_a_symmetric_sample_gets_students_interval():
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx((2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5))


def test_a_rate_gets_wilsons_interval():
    assert rate_interval(0, 10) == pytest.approx((0, 3.841459 / 13.841459))
    assert rate_interval(5, 10) == pytest.approx((0.236593, 0.763407), abs=1e-6)


@pytest.mark.parametrize(
    ("draw", "mean", "least"),
    [
        (lambda rng, size: rng.normal(size=size), 0, 0.94),
        (lambda rng, size: rng.exponential(size=size), 1, 0.94),
        (lambda rng, size: rng.lognormal(size=size), math.exp(0.5), 0.91),
        (lambda rng, size: np.where(rng.random(size) < 0.1, rng.uniform(0, 500, size), 500), 475, 0.88),
    ],
    ids=["normal", "exponential", "lognormal", "rare-failures"],
)
def test_the_interval_of_32_returns_covers_the_true_mean(draw, mean, least):
    intervals = [mean_interval(sample) for sample in draw(np.random.default_rng(0), (4000, 32))]
    assert least <= np.mean([low <= mean <= high for low, high in intervals]) <= 0.98


def test_the_success_interval_covers_the_true_rate():
    low, high = np.array([rate_interval(successes, 32) for successes in range(33)]).T
    coverage = [
        binom.pmf(np.arange(33), 32, rate)[(low <= rate) & (rate <= high)].sum() for rate in np.linspace(0.05, 0.95, 91)
    ]
    assert min(coverage) > 0.9
    assert np.mean(coverage) == pytest.approx(0.95, abs=0.01)


def test_one_episode_has_no_interval_and_identical_returns_have_an_empty_one():
    def env():
        return Seeded(Corridor(info=lambda t, _: {"success": True}))

    one, many = (evaluate(zeros, env, num_episodes=count).metrics for count in (1, 5))
    assert ("avg_reward_ci_low" in one, one["iqm_reward"], one["success_rate_ci_high"]) == (False, 3, 1)
    assert (many["avg_reward_ci_low"], many["avg_reward_ci_high"]) == (3, 3)
    assert all(map(math.isfinite, (*one.values(), *many.values())))
