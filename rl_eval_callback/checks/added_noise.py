"""Is what training gives the first layer only ours plus noise that was drawn outside torch?"""

import numpy as np

from rl_eval_callback.checks.slope import ENOUGH_STEPS, STANDARD_ERRORS, slope_of
from rl_eval_callback.support.trees import Array

_MOST_VALUES, _STEPS_WITHOUT_NOISE, _MOST_STEPS = 2048, 4, 30


class AddedNoise:
    """Tests whether the difference from training is noise.

    Fresh noise cannot be predicted. A forgotten preprocessing step can, from our values or from the earlier
    differences.
    """

    def __init__(self) -> None:
        self.is_open = True
        """Whether more steps could tell."""
        self._ours: list[Array] = []
        self._differences: list[Array] = []
        self._guesses: list[list[Array]] = []

    def add(self, theirs: Array, ours: Array) -> bool:
        """Take in one more step, and return whether the difference is now known to be more than noise."""
        kept = np.linspace(0, ours.size - 1, min(ours.size, _MOST_VALUES)).astype(int)
        is_finite = np.isfinite(theirs[kept]) & np.isfinite(ours[kept])
        theirs, ours = (np.where(is_finite, each[kept], 0) for each in (theirs, ours))
        self._guesses.append(self._guesses_for(ours))
        self._ours.append(ours)
        self._differences.append(theirs - ours)
        steps, seen = len(self._ours), np.array(self._differences)
        if steps < ENOUGH_STEPS:  # Only a scale without any noise is sure so soon.
            return steps >= _STEPS_WITHOUT_NOISE and bool(seen.any()) and not slope_of(np.array(self._ours), seen).error
        self.is_open, seen = False, _capped(seen)
        for guess in map(_capped, np.array(self._guesses).swapaxes(0, 1)):
            slope, error = slope_of(guess, seen, may_drift=False)
            # Noise that a clip or a curve follows is a little off centre, so a small slope does not count.
            if np.linalg.norm(slope * guess) > np.linalg.norm(seen - slope * guess) / 2:
                if abs(slope) > STANDARD_ERRORS * error:
                    return True
                self.is_open = steps < _MOST_STEPS
        return False

    def _guesses_for(self, ours: Array) -> list[Array]:
        """Predict the difference in four ways: one scale, a line for each value, a slow change, and a smooth curve."""
        if not self._ours:
            return [ours, *[0 * ours] * 3]
        x, y = np.array(self._ours), np.array(self._differences)
        x, at = x - x.mean(0), ours - x.mean(0)
        spread = (x * x).sum(0) + at * at / len(x)  # It flattens a line that would reach far beyond its points.
        on_the_line = y.mean(0) + at * (x * y).sum(0) / np.where(spread > 0, spread, 1)
        return [ours, on_the_line, y[-1], y[np.linalg.norm(x - at, axis=1).argmin()]]


def _capped(steps: Array) -> Array:
    """Shrink each step to at most the median one, so that a jump, as at a reset, does not outweigh the others."""
    sizes = np.linalg.norm(steps, axis=1, keepdims=True)
    median = np.median(sizes)
    return steps * median / np.maximum(sizes, median) if median else steps
