"""Share an evaluation's episodes among workers so that they finish together."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from rl_eval_callback.rollout.jobs import Shard
from rl_eval_callback.rollout.outcome import Outcome, merge
from rl_eval_callback.support.trees import Array

_LEAST_GAIN = 1.1
"""A worker has to build envs for the episodes that it takes over, so a smaller gain is not worth a change."""
_WEIGHT_OF_THE_LATEST = 0.4


class Shares:
    """Gives each worker a stretch of the episodes. They are equal at first, and then follow what each has cost.

    Every evaluation plays the same seeds, so a hard start or a slow task tends to be costly again.
    """

    def __init__(self, workers: int, episodes: int) -> None:
        self._workers, self._episodes = workers, episodes
        self._cuts: list[Fraction] = []
        """Where one worker's stretch ends and the next one's begins. Empty for equal stretches."""
        self._costs: Array = 1.0
        """For each episode of this rank, a running mean of its cost as a multiple of the average episode's."""
        self._builds_envs = True
        """Whether the next evaluation's times will include that."""

    def of(self, shard: Shard) -> list[Shard]:
        """The workers' parts of this rank's shard."""
        if not self._cuts:
            return [shard.part(position, self._workers) for position in range(self._workers)]
        cuts = (min(cut, shard.high) for cut in self._cuts)
        return [Shard(*ends) for ends in pairwise([shard.low, *cuts, shard.high])]

    def learn(self, parts: Sequence[Outcome]) -> None:
        """Take note of what each worker has played, and move the cuts if that promises to pay."""
        whole = merge(parts)
        if not whole.episodes or not whole.is_divisible or whole.noise_needed:
            self._cuts = []
            return
        if self._builds_envs:
            self._builds_envs = False
            return
        seconds = _seconds_of_episodes(whole)
        self._costs += _WEIGHT_OF_THE_LATEST * (seconds / seconds.mean() - self._costs)
        before = np.concatenate([[0], np.cumsum(self._costs)])
        old = np.cumsum([0, *(len(part.episodes) for part in parts)])
        new = [int(np.abs(before - share).argmin()) for share in np.linspace(0, before[-1], self._workers + 1)]
        if np.diff(before[old]).max() > _LEAST_GAIN * np.diff(before[new]).max():
            self._cuts = [Fraction(min(whole.episodes) + cut, self._episodes) for cut in new[1:-1]]
            self._builds_envs = True


def _seconds_of_episodes(whole: Outcome) -> Array:
    """Each episode's length times its task's seconds for a step.

    Those are taken over all workers, so that a core which happens to be slow moves no episode within a task.
    """
    episodes, steps = [episode for _, episode in sorted(whole.episodes.items())], Counter[str | None]()
    for episode in episodes:
        steps[episode.task] += episode.length
    return np.array([each.length * whole.seconds_by_task[each.task] / steps[each.task] for each in episodes])
