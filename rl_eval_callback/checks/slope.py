"""The one test for noise that we cannot replay: does the difference from training follow something that we know?"""

import math
from typing import NamedTuple

import numpy as np

from rl_eval_callback.support.trees import Array

ENOUGH_STEPS, STANDARD_ERRORS = 16, 6


class Slope(NamedTuple):
    value: float
    error: float
    """Its standard error. Zero if there is no noise."""


def slope_of(x: Array, y: Array, may_drift: bool = True) -> Slope:
    """Fit `y = slope * x` to arrays of `[steps, values]`.

    Noise that drifts, or that the values of a step share, counts as fewer samples.
    """
    if not (spread := float((x * x).sum())):
        return Slope(0.0, math.inf)
    slope = float((x * y).sum()) / spread
    rest = y - slope * x
    squares = float((rest * rest).sum())
    if squares < 1e-8 * float((y * y).sum()) or not squares:
        return Slope(slope, 0.0)
    drift = min(max(may_drift * float((rest[1:] * rest[:-1]).sum()) / squares + 3 / len(rest), 0), 0.999)
    without_each_step = (x * rest).sum(1) / np.maximum(spread - (x * x).sum(1), 1e-9 * spread)  # How the slope moves.
    variance = max(squares / rest.size / spread, float((without_each_step**2).sum()))
    return Slope(slope, math.sqrt(variance * (1 + drift) / (1 - drift)))
