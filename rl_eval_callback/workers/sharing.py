"""Share an evaluation's episodes among workers so that they finish together."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from rl_eval_callback.rollout.jobs import Shard
from rl_eval_callback.rollout.outcome import Outcome
from rl_eval_callback.support.trees import Array

_LEAST_GAIN = 1.07
"""A worker has to build envs for the episodes that it takes over, so a smaller gain is not worth a change."""


class Shares:
    """Gives each worker a stretch of the episodes. They are equal at first, and then follow what each has cost.

    Every evaluation plays the same seeds, so a hard start or a slow task tends to be costly again.
    """

    def __init__(self, workers: int, episodes: int) -> None:
        self._workers, self._episodes = workers, episodes
        self._cuts: list[Fraction] = []
        """Where one worker's stretch ends and the next one's begins. Empty for equal stretches."""
        self._seconds: Array = np.zeros(0)
        """A running mean for each episode of this rank."""
        self._has_just_moved = False

    def of(self, shard: Shard) -> list[Shard]:
        """The workers' parts of this rank's shard."""
        if not self._cuts:
            return [shard.part(position, self._workers) for position in range(self._workers)]
        cuts = (min(cut, shard.high) for cut in self._cuts)
        return [Shard(*ends) for ends in pairwise([shard.low, *cuts, shard.high])]

    def learn(self, parts: Sequence[Outcome]) -> None:
        """Take note of what each worker has played, and move the cuts if that promises to pay."""
        positions = sorted(position for part in parts for position in part.episodes)
        if not positions or not all(part.is_divisible and not part.noise_needed for part in parts):
            self._cuts = []
            return
        if self._has_just_moved:  # Those times include the building of envs.
            self._has_just_moved = False
            return
        seconds = np.concatenate([_seconds_of_each(part) for part in parts])
        self._seconds = (self._seconds + seconds) / 2 if len(self._seconds) == len(seconds) else seconds
        before = np.concatenate([[0], np.cumsum(self._seconds)])
        old = np.cumsum([0, *(len(part.episodes) for part in parts)])
        new = [int(np.abs(before - share).argmin()) for share in np.linspace(0, before[-1], self._workers + 1)]
        new[0], new[-1] = 0, len(positions)
        if np.diff(before[old]).max() > _LEAST_GAIN * np.diff(before[new]).max():
            self._cuts = [Fraction(positions[0] + cut, self._episodes) for cut in new[1:-1]]
            self._has_just_moved = True


def _seconds_of_each(part: Outcome) -> Array:
    """A worker's time, divided among its episodes by their lengths."""
    lengths = np.array([episode.length for _, episode in sorted(part.episodes.items())], float)
    return lengths * part.duration_s / max(lengths.sum(), 1)
