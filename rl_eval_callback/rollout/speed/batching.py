"""Call a costly policy on the rows in play only, and on several threads, wherever that changes no bit.

A matrix product's last bits can depend on the batch's size and on the thread count, and a chaotic env turns them into
another return. The score is defined by the whole batch on one thread. Another `Split` is used only after it has given
the same bits on made-up observations, in every layer. So the clock may choose among splits, and never changes a score.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.action_spaces import Reading
from rl_eval_callback.policies.plan import row_of
from rl_eval_callback.policies.tracing import hearing_outputs
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.rollout.speed.comparing import (
    FEWEST_VALUES,
    architecture_of,
    has_blank_weights,
    on_threads,
    row_digests,
    shaken,
)
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.trees import Array

_CALLS_OF_A_TRIAL = 2
_LEAST_HOPE = 0.01
"""A split may gain for reasons that we do not model, such as the cache, so each is tried in the end."""
_FITS_THE_CACHE = 16


class Split(NamedTuple):
    """How the rows in play are served: by calls of so many rows, on so many threads."""

    rows: int
    threads: int


@dataclass
class Timings:
    """Of each split that has been tried on one architecture."""

    architecture: object = None
    seconds: dict[Split, float] = field(default_factory=dict)
    """For one call; infinite if the split changes bits."""
    missed: defaultdict[Split, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds that each untried one might have saved so far."""


class Batcher:
    """Acts by the quickest split that gives the whole batch's bits."""

    def __init__(self, trials: Trials, known: Timings, threads: int, drops_rows: bool) -> None:
        """Only for a policy without state. Rows may be dropped only if they share no noise either."""
        plan = trials.plan
        self._plan, self._drops_rows, self._rows = plan, drops_rows, plan.reader.rows
        self._threads, self._whole = sorted({1, threads}), Split(self._rows, 1)
        self._readings: dict[int, Reading] = {self._rows: plan.reading}
        self._reference: tuple[Step, list[Array]] | None = None
        architecture = architecture_of(trials), drops_rows, threads
        if known.architecture != architecture:
            known.architecture, known.seconds, known.missed = architecture, {}, defaultdict(float)
        self._known, self._seconds, self._trials = known, dict(known.seconds), trials

    def act(self, step: Step) -> Actions:
        live = list(step.playing) if self._drops_rows else range(self._rows)
        split = self._choose(step, len(live))
        started = time.perf_counter()
        with on_threads(split.threads):
            actions = self._plan.act(step) if split.rows == self._rows else self._in_pieces(step, list(live), split)
        seconds = (time.perf_counter() - started) / math.ceil(len(live) / split.rows)
        self._seconds[split] += 0.25 * (seconds - self._seconds[split])
        if split in self._known.seconds:
            self._known.seconds[split] = self._seconds[split]
        # The load changes, so the other thread count gets another chance now and then.
        for other in {Split(split.rows, threads) for threads in self._threads} & self._seconds.keys() - {split}:
            self._seconds[other] *= 0.99
        return actions

    def _choose(self, step: Step, live: int) -> Split:
        """A split is tried once it might have saved what its trial costs. One that is only passed through never is."""
        if self._whole not in self._seconds:
            self._try(self._whole, step)

        def cost(split: Split) -> float:
            return self._seconds[split] * math.ceil(live / split.rows)

        whole, quickest, missed = self._seconds[self._whole], min(map(cost, self._seconds)), self._known.missed
        grain = 4 * math.ceil(self._rows / 32)
        padded = min(math.ceil(live / grain) * grain, self._rows)
        sizes = {self._rows, padded, min(padded, _FITS_THE_CACHE), live} if self._drops_rows else {self._rows}
        if untried := set(starmap(Split, product(sizes, self._threads))) - self._seconds.keys():
            for split in untried:
                hoped = self._hoped_for(split) * math.ceil(live / split.rows)
                missed[split] += max(quickest - hoped, _LEAST_HOPE * whole)
            if missed[split := max(untried, key=lambda each: (missed[each], each.threads))] > _CALLS_OF_A_TRIAL * whole:
                self._try(split, step)
                missed.clear()  # They were measured against a slower call.
        return min(self._seconds, key=cost)

    def _hoped_for(self, split: Split) -> float:
        """The seconds of one call, on a straight line between the sizes that have been timed on as many threads."""
        timed = {each.rows: seconds for each, seconds in self._seconds.items() if each.threads == split.threads}
        if not timed:
            return self._hoped_for(Split(split.rows, 1)) / split.threads
        if not (points := sorted(each for each in timed.items() if each[1] < math.inf)):
            return math.inf
        (low, at_low), (high, at_high) = (
            max((each for each in points if each[0] < split.rows), default=(0, 0.0)),
            min((each for each in points if each[0] >= split.rows), default=points[-1]),
        )
        return (
            at_low + (at_high - at_low) * (split.rows - low) / (high - low) if high > low else at_low * split.rows / low
        )

    def _in_pieces(self, step: Step, live: list[int], split: Split) -> Actions:
        pieces = []
        for rows in _pieces(live, split.rows):
            output = self._plan.call(row_of(step, rows))
            pieces.append(trees.copied(self._reading(output, split.rows).read(output)))
        positions = np.zeros(self._rows, np.int64)  # An idle row repeats the first.
        positions[live] = range(len(live))
        return Actions(*trees.take(trees.concatenate(pieces)[:2], positions))

    def _reading(self, output: Any, rows: int) -> Reading:
        if rows not in self._readings:
            self._readings[rows] = replace(self._plan.reader, rows=rows).choose_reading(output, self._plan.space)
        return self._readings[rows]

    def _try(self, split: Split, step: Step) -> None:
        seconds = math.inf
        # It may be tied to the batch's size, or not bear made-up observations.
        with suppress(Exception), kept_generators(self._plan.copy.generators):
            seconds = self._time_if_alike(split, step)
        self._seconds[split] = min(seconds, 1e9) if split == self._whole else seconds
        if not has_blank_weights(self._trials):
            self._known.seconds[split] = self._seconds[split]

    def _time_if_alike(self, split: Split, step: Step) -> float:
        if self._reference is None:
            own = row_of(step, list(range(self._rows)))  # A copy, since the noise follows the loop's seeds and times.
            made_up = replace(own, observation=trees.map_leaves(shaken, step.observation))
            self._reference = made_up, self._digests(made_up)
        made_up, expected = self._reference
        if not expected:
            return math.inf

        def is_alike(rows: list[int]) -> bool:
            found = self._digests(row_of(made_up, rows))
            return len(found) == len(expected) and all(map(np.array_equal, found, (each[rows] for each in expected)))

        # Turned by one, so that rows change their place in the batch.
        order = [*range(1, self._rows), 0] if split.rows < self._rows else list(range(self._rows))
        with on_threads(split.threads):
            if split != self._whole and not all(map(is_alike, _pieces(order, split.rows))):
                return math.inf
            piece, started = row_of(made_up, order[: split.rows]), time.perf_counter()
            self._plan.call(piece)
            return time.perf_counter() - started

    def _digests(self, step: Step) -> list[Array]:
        """For each row, a digest of what each layer gives, and of what the actions are made from.

        None is given if the values are too few, or NaN, since those could agree by chance.
        """
        rows, found = len(step.time), list[Array]()
        sizes, has_nan = list[int](), list[bool]()

        def note(output: Any) -> None:
            for _, leaf in trees.leaves(output):
                if trees.is_float(leaf) and leaf.shape[:1] == (rows,) and leaf.ndim > 1:
                    values = trees.to_numpy(leaf).reshape(rows, -1)[:, :4096]
                    found.append(row_digests(values))
                    sizes.append(values.shape[1])
                    has_nan.append(bool(np.isnan(values).any()))

        self._plan.copy.seed(0)
        with hearing_outputs(lambda module, given, output: note(output)):
            output = self._plan.call(row_of(step, list(range(rows))))
        note(output)
        actions = self._reading(output, rows).read(output)
        note([leaf.reshape(rows, -1) for _, leaf in trees.leaves(actions)])
        return found if sum(sizes) * self._rows >= FEWEST_VALUES and not any(has_nan) else []


def _pieces(rows: list[int], size: int) -> Iterator[list[int]]:
    for first in range(0, len(rows), size):
        piece = rows[first : first + size]
        yield piece + piece[:1] * (size - len(piece))
