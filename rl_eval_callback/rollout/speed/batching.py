"""Call a costly policy on the rows in play only, and on several threads, wherever that changes no bit.

A matrix product's last bits can depend on the batch's size and on the thread count, and a chaotic env turns them into
another return. The score is defined by the whole batch on one thread. Another `Split` is used only after it has given
the same bits on made-up observations, in every layer. So the clock may choose among splits, and never changes a score.
"""

import math
import time
from collections import Counter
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

_REQUESTS_BEFORE_A_TRIAL = 3
_STEPS_BEFORE_AN_ODD_SIZE = 12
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


class Batcher:
    """Acts by the quickest split that gives the whole batch's bits."""

    def __init__(self, trials: Trials, known: Timings, threads: int, drops_rows: bool) -> None:
        """Only for a policy without state. Rows may be dropped only if they share no noise either."""
        plan = trials.plan
        self._plan, self._drops_rows, self._rows = plan, drops_rows, plan.reader.rows
        self._threads, self._whole = sorted({1, threads}), Split(self._rows, 1)
        self._readings: dict[int, Reading] = {self._rows: plan.reading}
        self._wanted, self._stays = Counter[Split](), Counter[int]()
        self._reference: tuple[Step, list[Array]] | None = None
        architecture = architecture_of(trials), drops_rows, threads
        if known.architecture != architecture:
            known.architecture, known.seconds = architecture, {}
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
        grain = 4 * math.ceil(self._rows / 32)
        padded = min(math.ceil(live / grain) * grain, self._rows)
        self._stays[live] += 1
        is_lasting = live < 3 or self._stays[live] > _STEPS_BEFORE_AN_ODD_SIZE
        sizes = {self._rows, padded, min(padded, _FITS_THE_CACHE), live if is_lasting else padded}
        for split in starmap(Split, product(sizes if self._drops_rows else [self._rows], self._threads)):
            self._wanted[split] += 1
            # A size that is only passed through would not repay its trial.
            if split not in self._seconds and (split == self._whole or self._wanted[split] > _REQUESTS_BEFORE_A_TRIAL):
                self._try(split, step)
        return min(self._seconds, key=lambda split: self._seconds[split] * math.ceil(live / split.rows))

    def _in_pieces(self, step: Step, live: list[int], split: Split) -> Actions:
        pieces = []
        for rows in _pieces(live, split.rows):
            output = self._plan.output(row_of(step, rows))
            pieces.append(trees.copied(self._reading(output, split.rows).read(output)))
        positions = np.zeros(self._rows, np.int64)  # An idle row repeats the first.
        positions[live] = range(len(live))
        return Actions(*trees.take(trees.concatenate(pieces)[:2], positions))

    def _reading(self, output: Any, rows: int) -> Reading:
        if rows not in self._readings:
            self._readings[rows] = replace(self._plan.reader, rows=rows).reading(output, self._plan.space)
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
            self._plan.output(piece)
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
            output = self._plan.output(row_of(step, list(range(rows))))
        note(output)
        actions = self._reading(output, rows).read(output)
        note([leaf.reshape(rows, -1) for _, leaf in trees.leaves(actions)])
        return found if sum(sizes) * self._rows >= FEWEST_VALUES and not any(has_nan) else []


def _pieces(rows: list[int], size: int) -> Iterator[list[int]]:
    for first in range(0, len(rows), size):
        piece = rows[first : first + size]
        yield piece + piece[:1] * (size - len(piece))
