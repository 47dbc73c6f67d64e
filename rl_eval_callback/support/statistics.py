"""Statistics of a sample of episodes or of runs. Each gives the same result every time."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import special

CONFIDENCE = 0.95
_MOST_SPLITS = 9999


def interquartile_mean(values: NDArray[np.float64]) -> float:
    quarter = len(values) // 4
    return float(np.sort(values)[quarter : len(values) - quarter].mean())


def weighted_interquartile_mean(values: NDArray[np.float64], weights: NDArray[np.float64]) -> float:
    """The mean of the middle half by weight. The weights must add up to 1."""
    order = np.argsort(values)
    inside = np.diff(np.cumsum(weights[order]).clip(0.25, 0.75), prepend=0.25)
    return float(np.average(values[order], weights=inside))


def cluster_scores(tasks: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """One value for each seed, whose mean and standard error are those of the mean over tasks.

    Episodes that share a seed often share their luck, so they count as one. Each task's values are in seed order.
    """
    scores = np.zeros(max(map(len, tasks)))
    for values in tasks:
        scores[: len(values)] += (values - values.mean()) * len(scores) / len(values)
    return (scores + sum(values.mean() for values in tasks)) / len(tasks)


def clustered_rate_interval(tasks: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """Wilson's interval, for as many independent episodes as would give the clusters' variance (Korn and Graubard)."""
    scores, rate = cluster_scores(tasks), float(np.mean([values.mean() for values in tasks]))
    count: float = len(scores)
    if count > 1 and 0 < rate < 1:
        variance = max(float(scores.var(ddof=1)) / count, rate * (1 - rate) / sum(map(len, tasks)))
        doubt = special.ndtri((1 + CONFIDENCE) / 2) / special.stdtrit(count - 1, (1 + CONFIDENCE) / 2)
        count = max(count, rate * (1 - rate) / variance * float(doubt) ** 2)
    return rate_interval(rate * count, count)


def mean_interval(values: NDArray[np.float64]) -> tuple[float, float] | None:
    """Student's interval, stretched towards the longer tail. One value has no interval.

    Returns are often skewed by rare failures, and Student's interval then misses on that side. The stretch is the
    first Edgeworth term of the studentized mean.
    """
    count = len(values)
    if count < 2:
        return None
    mean = float(values.mean())
    if values.min() == values.max():
        return mean, mean
    spread = float(values.std(ddof=1))
    quantile = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    skew = float((((values - mean) / spread) ** 3).mean())
    margin = quantile * spread / count**0.5
    stretch = spread * skew * (2 * quantile**2 + 1) / (6 * count)
    return mean - margin + min(stretch, 0.0), mean + margin + max(stretch, 0.0)


def rate_interval(successes: float, count: float) -> tuple[float, float]:
    """Wilson's interval for a success rate."""
    quantile = float(special.ndtri((1 + CONFIDENCE) / 2))
    centre = (successes + quantile**2 / 2) / (count + quantile**2)
    margin = quantile * (successes * (count - successes) / count + quantile**2 / 4) ** 0.5 / (count + quantile**2)
    return 0.0 if successes == 0 else centre - margin, 1.0 if successes == count else centre + margin


def rank_test(first: NDArray[np.float64], second: NDArray[np.float64]) -> tuple[float, float]:
    """Mann and Whitney's test: the share of pairs that `first` wins, a tie counting half, and the two-sided p.

    By permutation, since the usual approximation overstates the evidence of a few tied values. SciPy has this test,
    but importing it takes longer than a whole report.
    """
    pooled = np.concatenate([first, second])
    wins = (pooled[:, None] > pooled).sum(1) + (pooled[:, None] == pooled).sum(1) / 2
    splits = _splits(len(pooled), len(first))
    found, by_chance = wins[: len(first)].sum(), splits @ wins
    p_value = 2 * min((by_chance <= found).mean(), (by_chance >= found).mean())
    # Among themselves, the values of `first` win half of their pairs.
    return (float(found) - len(first) ** 2 / 2) / (len(first) * len(second)), min(float(p_value), 1.0)


@lru_cache(maxsize=2)
def _splits(total: int, chosen: int) -> NDArray[np.float64]:
    """A row of ones and zeros for each way to choose. Of too many, the first and a fixed sample of the others."""
    if math.comb(total, chosen) > _MOST_SPLITS:
        sample = np.tile(np.arange(total) < chosen, (_MOST_SPLITS + 1, 1))
        sample[1:] = np.random.default_rng(0).permuted(sample[1:], axis=1)
        return sample.astype(np.float64)
    ways = np.array(list(itertools.combinations(range(total), chosen)))
    rows = np.zeros((len(ways), total), np.float64)
    np.put_along_axis(rows, ways, 1, axis=1)
    return rows
