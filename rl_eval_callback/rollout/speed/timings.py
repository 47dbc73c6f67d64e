"""Choose how to split a costly policy's batch, by what each way of splitting it has cost so far."""

import math
from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rl_eval_callback.support.trees import Array

_CALLS_TO_TIME = 3
"""How many real calls replace the guess of a split's time."""
_RECOVERY = 0.02
"""By how much a slowdown fades at each record. About that share of the time goes into retrying threads under load."""
_FITS_THE_CACHE, _HOPE_FOR_THE_CACHE = 16, 0.9
"""A size of piece that is often quicker than its row count predicts, and the factor that we hope for."""
_LEAST_FROM_THREADS = 0.9
"""What a call on several threads is hoped to cost at most, in calls on one, when it gets another chance."""
_SIGN_OF_LOAD = 2
"""Threads that take so many times as long as one thread are waiting for a core."""
_COST_OF_COMPARING = 1.5
"""The cost of a call whose layers are compared, in plain calls."""


class Split(NamedTuple):
    """How the rows in play are served: by calls of so many rows, on so many threads."""

    rows: int
    threads: int


class Timings:
    """What is known of the splits of one architecture's batch."""

    def __init__(self, architecture: object, rows: int, seconds: float, threads: int, drops_rows: bool) -> None:
        """`seconds` is the time of a call on all rows and one thread."""
        self.architecture, self._threads, self._drops_rows = architecture, sorted({1, threads}), drops_rows
        self.whole = Split(rows, 1)
        """The whole batch on one thread, which defines the bits."""
        self.seconds = {self.whole: seconds}
        """The quickest call of each split that has been tried; infinite if it changes bits."""
        self._first_calls: dict[Split, list[float]] = {}
        """The times so far of the splits whose `seconds` are still a guess."""
        self._slowdown: defaultdict[int, float] = defaultdict(lambda: 1.0)
        """By the thread count, how many times as long the latest calls took. Threads suffer most on a busy machine."""
        self._latest = 1.0
        """That factor for the last record alone."""
        self._steps: Counter[int] = Counter()
        """How many steps have been played with each number of rows in play."""
        self.has_moved_rows = False
        """Whether a split into smaller calls has kept the bits, and so shown that a row's place does not matter."""

    @property
    def total_steps(self) -> int:
        return self._steps.total()

    def quickest(self, live: int) -> Split:
        """The quickest of the splits that have been tried, for so many rows in play."""
        seconds, slowdown = self.seconds, self._slowdown
        return min(seconds, key=lambda each: seconds[each] * slowdown[each.threads] * math.ceil(live / each.rows))

    def add(self, split: Split, keeps_bits: bool) -> None:
        """Take note of a trial. Playing will show what the split really costs."""
        self.seconds[split] = self._hoped_for(split) if keeps_bits else math.inf
        self._first_calls[split] = []
        self.has_moved_rows |= keeps_bits and split.rows < self.whole.rows

    def record(self, split: Split, calls: list[float], live: int) -> None:
        """Take note of the time of one call in each of some steps. Other thread counts slowly recover."""
        self._steps[live] += len(calls)
        for threads, factor in self._slowdown.items():
            self._slowdown[threads] = max(factor - _RECOVERY, 1)
        first = self._first_calls.get(split)
        if first is not None and (split.threads == 1 or min(calls) < _SIGN_OF_LOAD * self._at_most(split.rows)):
            first += (each / self._slowdown[split.threads] for each in calls)
            if len(first) >= _CALLS_TO_TIME:
                self.seconds[split] = min(self._first_calls.pop(split))
            return  # That a guess was wrong says nothing of the load.
        self.seconds[split] = min(self.seconds[split], *calls)
        before, self._latest = self._latest, fmean(calls) / (self.seconds[split] or 1)
        # The lesser of two, since one stall says little of the load.
        self._slowdown[split.threads] += 0.3 * (min(before, self._latest) - self._slowdown[split.threads])

    def give_threads_another_chance(self) -> None:
        """Where they gained nothing, the machine may have been busy."""
        for split, seconds in self.seconds.items():
            if split.threads > 1 and (hope := _LEAST_FROM_THREADS * self._at_most(split.rows)) < seconds < math.inf:
                self.seconds[split], self._first_calls[split] = hope, []

    def worth_a_trial(self, live: int, has_reference: bool) -> Split | None:
        """The untried split that would have saved most so far, if that is more than its trial costs.

        Only steps with at most `live` rows count, since no others are sure to come again. Unless there is a
        reference to compare with, the trial also costs a call on the whole batch.
        """
        counts = [count for count in self._steps if count <= live]
        untried = [Split(rows, threads) for rows in self._sizes_for(counts) for threads in self._threads]
        if not (untried := [split for split in untried if split not in self.seconds]):
            return None
        hoped = np.array([self._hoped_for(split) for split in untried])
        least = self._costs(list(self.seconds), np.array(list(self.seconds.values())), counts).min(0)
        saved = np.maximum(least - self._costs(untried, hoped, counts), 0) @ [self._steps[count] for count in counts]
        trial = _COST_OF_COMPARING * self._costs(untried, hoped, [self.whole.rows])[:, 0]
        gains = saved - trial - (0 if has_reference else _COST_OF_COMPARING * self.seconds[self.whole])
        return untried[gains.argmax()] if gains.max() > 0 else None

    def _at_most(self, rows: int) -> float:
        """The most that a call on one thread takes: the time of the quickest that has at least so many rows."""
        timed = (each for each in self.seconds if each.threads == 1 and each not in self._first_calls)
        return min(self.seconds[each] for each in timed if each.rows >= rows)

    def _sizes_for(self, counts: list[int]) -> list[int]:
        """Kernels work on blocks of rows, so a rounded size more often gives the same bits."""
        rows = self.whole.rows
        if not self._drops_rows or not counts:
            return [rows] if counts else []
        grain = 4 * math.ceil(rows / 32)
        padded = (min(math.ceil(count / grain) * grain, rows) for count in counts)
        return sorted({*counts, *padded, min(_FITS_THE_CACHE, rows)})

    def _costs(self, splits: list[Split], seconds: Array, counts: list[int]) -> Array:
        """The seconds of a step, of shape `[splits, counts]`."""
        calls = np.ceil(np.array(counts) / np.array([[split.rows] for split in splits]))
        return calls * (seconds * [self._slowdown[split.threads] for split in splits])[:, None]

    def _hoped_for(self, split: Split) -> float:
        """The seconds of one call, on a straight line between the sizes that have been timed on as many threads."""
        timed = sorted((each.rows, time) for each, time in self.seconds.items() if each.threads == split.threads)
        points = [each for each in timed if each[1] < math.inf]
        if split.threads > 1 and (not points or points[-1][0] < split.rows):
            # Larger sizes gain more from threads. Those may change the bits of such sizes, which lowers the hope.
            failures = sum(rows > max(points, default=(0,))[0] for rows, _ in timed)
            return self._hoped_for(Split(split.rows, 1)) / math.pow(split.threads, 1 / (1 + failures))
        rows, seconds = zip((0, 0.0), *points, strict=True)
        hoped = float(np.interp(split.rows, rows, seconds))
        return hoped * _HOPE_FOR_THE_CACHE if split.rows == _FITS_THE_CACHE else hoped
