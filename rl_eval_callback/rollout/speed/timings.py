"""Choose how to split a costly policy's batch, by what each way of splitting it has cost so far."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product, starmap
from typing import NamedTuple

_CALLS_OF_A_TRIAL = 2
_FITS_THE_CACHE = 16
_HOPE_FOR_THE_CACHE = 0.05
"""The share of the time that pieces of that size are expected to save. Row counts alone predict no such gain."""


class Split(NamedTuple):
    """How the rows in play are served: by calls of so many rows, on so many threads."""

    rows: int
    threads: int


@dataclass
class Timings:
    """What is known of the splits of one architecture's batch."""

    architecture: object = None
    whole: Split = field(default=Split(0, 1))
    """The whole batch on one thread, which defines the bits."""
    seconds: dict[Split, float] = field(default_factory=dict)
    """For one call of each split that has been tried; infinite if it changes bits."""
    missed: defaultdict[Split, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds that each untried one might have saved so far."""

    def quickest(self, live: int) -> Split:
        """Among those that have been tried, for so many rows in play."""
        return min(self.seconds, key=lambda split: self._cost(split, live))

    def quickest_threads(self, available: int) -> int:
        """The threads on which a whole batch has been quickest; one until that is known."""
        return min(self.quickest(self.whole.rows).threads, available) if self.seconds else 1

    def record(self, split: Split, seconds: float) -> None:
        """Update a split's time with that of a call. The others get a little quicker, so that each is retried."""
        known = self.seconds[split]
        # A slow call on one thread is the machine's doing. On several, it shows that the cores are taken.
        seconds = min(seconds, 2 * known) if split.threads == 1 else seconds
        self.seconds = {each: 0.995 * time for each, time in self.seconds.items()}
        self.seconds[split] = known + 0.3 * (seconds - known)

    def tally_missed(self, live: int, calls: int, threads: set[int], drops_rows: bool) -> None:
        """Add what each untried split might save in so many calls."""
        rows, least = self.whole.rows, self._cost(self.quickest(live), live)
        grain = 4 * math.ceil(rows / 32)
        padded = min(math.ceil(live / grain) * grain, rows)
        sizes = {rows, padded, min(padded, _FITS_THE_CACHE), live} if drops_rows else {rows}
        for split in set(starmap(Split, product(sizes, threads))) - self.seconds.keys():
            hoped = self._hoped_for(split) * math.ceil(live / split.rows)
            at_least = _HOPE_FOR_THE_CACHE * least if split.rows == _FITS_THE_CACHE < live else 0
            self.missed[split] += calls * max(least - hoped, at_least)

    def worth_a_trial(self) -> Split | None:
        """An untried split that might by now have saved what its trial costs."""
        split = max(self.missed, key=lambda each: (self.missed[each], each.threads), default=None)
        return split if split and self.missed[split] > _CALLS_OF_A_TRIAL * self.seconds[self.whole] else None

    def _cost(self, split: Split, live: int) -> float:
        return self.seconds[split] * math.ceil(live / split.rows)

    def _hoped_for(self, split: Split) -> float:
        """The seconds of one call, on a straight line between the sizes that have been timed on as many threads."""
        timed = {each.rows: seconds for each, seconds in self.seconds.items() if each.threads == split.threads}
        points = sorted(each for each in timed.items() if each[1] < math.inf)
        if not points:  # Threads may change the bits of some sizes only.
            return self._hoped_for(Split(split.rows, 1)) / split.threads ** (1 / (1 + len(timed)))
        (low, at_low), (high, at_high) = (
            max((each for each in points if each[0] < split.rows), default=(0, 0.0)),
            min((each for each in points if each[0] >= split.rows), default=points[-1]),
        )
        if high == low:
            return at_low * split.rows / low
        return at_low + (at_high - at_low) * (split.rows - low) / (high - low)
