"""Summaries of a sample of episodes. All are closed-form, so they repeat exactly."""

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

CONFIDENCE = 0.95


def interquartile_mean(values: NDArray[np.float64]) -> float:
    return float(stats.trim_mean(values, 0.25))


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


def rate_interval(successes: int, count: int) -> tuple[float, float]:
    """Wilson's interval."""
    interval = stats.binomtest(successes, count).proportion_ci(CONFIDENCE, method="wilson")
    return float(interval.low), float(interval.high)
