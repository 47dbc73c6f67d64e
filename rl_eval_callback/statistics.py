"""Summaries of a sample of episodes. All are closed-form, so they repeat exactly."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

CONFIDENCE = 0.95


def interquartile_mean(values: NDArray[np.float64]) -> float:
    quarter = len(values) // 4
    return float(np.sort(values)[quarter : len(values) - quarter].mean())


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
    quantile = float(special.ndtri((1 + CONFIDENCE) / 2))
    centre = (successes + quantile**2 / 2) / (count + quantile**2)
    margin = quantile * (successes * (count - successes) / count + quantile**2 / 4) ** 0.5 / (count + quantile**2)
    return 0.0 if successes == 0 else centre - margin, 1.0 if successes == count else centre + margin
