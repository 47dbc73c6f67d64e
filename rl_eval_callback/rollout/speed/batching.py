"""Call a costly policy on the rows in play only, and on several threads, wherever that changes no bit.

A matrix product's last bits can depend on the batch's size and on the thread count, and a chaotic env turns them into
another return. The score is defined by the whole batch on one thread. Another `Split` is used only after it has given
the same bits on made-up observations, in every layer. So the clock may choose among splits, and never changes a score.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.action_spaces import Reading
from rl_eval_callback.policies.tracing import hearing_outputs
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.rollout.speed.comparing import (
    FEWEST_VALUES,
    on_threads,
    row_digests,
    same_bits,
    shaken,
)
from rl_eval_callback.rollout.speed.tails import Tails
from rl_eval_callback.rollout.speed.timings import Split, Timings
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators
from rl_eval_callback.support.trees import Array, Tree

_STEPS_BETWEEN_CHOICES, _STEPS_BETWEEN_TRIALS = 4, 8
_ROWS_TO_FIND_TAILS = 7
"""A prime, so that a tensor which does not grow with the rows is seldom taken for one that does."""


class Pieces(NamedTuple):
    """The calls that serve some rows."""

    live: list[int]
    split: Split
    rows: list[Array]
    """Of each call. The last is padded."""
    positions: Array
    """For each row of the batch, its place among the answers. An idle row repeats the first."""


class Batcher:
    """Acts by the quickest split that gives the whole batch's bits."""

    def __init__(self, trials: Trials, timings: Timings, drops_rows: bool) -> None:
        """The policy must have no state. `drops_rows` also needs rows that share no noise."""
        plan = trials.plan
        self._plan, self._drops_rows, self._rows = plan, drops_rows, plan.reader.rows
        self._timings = timings
        timings.give_threads_another_chance()
        self._readings: dict[int, Reading] = {self._rows: plan.reading}
        self._expected: list[Array] | None = None
        """The whole batch's digests for the made-up observations; empty if they cannot tell."""
        self._tails: Tails | None = None
        self._pieces = Pieces([], timings.whole, [], None)
        self._seconds: list[float] = []
        """The time of one call in each step since the last choice."""
        self._steps_to_trials = 0

    def act(self, step: Step) -> Actions:
        live = list(step.playing) if self._drops_rows else list(range(self._rows))
        if len(self._seconds) == _STEPS_BETWEEN_CHOICES or live != self._pieces.live:
            self._choose(step, live)
        split, started = self._pieces.split, time.perf_counter()
        with on_threads(split.threads):
            actions = self._plan.act(step) if split.rows == self._rows else self._act_in_pieces(step, self._pieces)
        self._seconds.append((time.perf_counter() - started) / len(self._pieces.rows))
        return actions

    def _choose(self, step: Step, live: list[int]) -> None:
        timings, before = self._timings, self._pieces
        if self._seconds:
            timings.record(before.split, self._seconds, len(before.live))
        self._steps_to_trials -= len(self._seconds)
        if self._steps_to_trials <= 0:
            self._steps_to_trials = max(_STEPS_BETWEEN_TRIALS, timings.total_steps // 6)  # Ever less is new.
            while (hopeful := timings.worth_a_trial(len(live), self._expected is not None)) is not None:
                timings.add(hopeful, self._try(hopeful, step))
        self._seconds, split = [], timings.quickest(len(live))
        if (live, split) != before[:2]:
            positions = np.zeros(self._rows, np.int64)
            positions[live] = range(len(live))
            self._pieces = Pieces(live, split, list(_pieces(live, split.rows)), positions)

    def _act_in_pieces(self, step: Step, pieces: Pieces) -> Actions:
        answers: list[Actions] = []
        for rows in pieces.rows:
            if answers:  # The policy may write its next answer into the same tensor.
                answers[-1] = trees.copied(answers[-1])
            output = self._plan.call(_input_of(step, rows))
            answers.append(self._reading(output, len(rows)).read(output))

        def joined(parts: list[Tree]) -> Tree:
            return trees.take(trees.moved(trees.concatenate(parts), None), pieces.positions)

        values = joined([each.values for each in answers])
        are_the_floats = answers[-1].floats is answers[-1].values
        return Actions(values, values if are_the_floats else joined([each.floats for each in answers]))

    def _reading(self, output: Any, rows: int) -> Reading:
        if rows not in self._readings:
            self._readings[rows] = replace(self._plan.reader, rows=rows).choose_reading(output, self._plan.space)
        return self._readings[rows]

    def _try(self, split: Split, step: Step) -> bool:
        """Call the policy on made-up observations, and say whether the split gives the whole batch's bits."""
        # It may be tied to the batch's size, or fail on made-up observations.
        with suppress(Exception), kept_generators(self._plan.copy.generators):
            if not self._find_tails(step).allow(self._rows, *split):
                return False
            if self._expected is None:
                own = _input_of(step, np.arange(self._rows))  # A copy, since the loop writes over its arrays.
                self._made_up = replace(own, observation=trees.map_leaves(shaken, own.observation))
                self._expected = []  # It stays so if the call fails.
                self._expected = self._call_for_digests(self._made_up)
            # Turned by one, so that rows change their place in the batch.
            order = [*range(1, self._rows), 0] if split.rows < self._rows else list(range(self._rows))
            with on_threads(split.threads):
                return all(self._compare_piece(self._expected, rows) for rows in _pieces(order, split.rows))
        return False

    def _find_tails(self, step: Step) -> Tails:
        if self._tails is None:
            rows = min(self._rows, _ROWS_TO_FIND_TAILS) if self._drops_rows else self._rows
            few = _input_of(step, np.arange(rows))
            try:
                self._tails = self._call_for_tails(few)
            except Exception:  # It may be tied to the batch's size, and still gain from threads.
                self._tails = self._call_for_tails(_input_of(step, np.arange(self._rows)))
        return self._tails

    def _call_for_tails(self, step: Step) -> Tails:
        with (tails := Tails(rows := len(step.time))):
            output = self._plan.call(step)
            self._reading(output, rows).read(output)
        return tails

    def _compare_piece(self, expected: list[Array], rows: Array) -> bool:
        of_these_rows = [each[rows] for each in expected]
        return bool(expected) and same_bits(of_these_rows, self._call_for_digests(_input_of(self._made_up, rows)))

    def _call_for_digests(self, step: Step) -> list[Array]:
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
            output = self._plan.call(_input_of(step, np.arange(rows)))
        note(output)
        actions = self._reading(output, rows).read(output)
        note([leaf.reshape(rows, -1) for _, leaf in trees.leaves(actions)])
        return found if sum(sizes) * self._rows >= FEWEST_VALUES and not any(has_nan) else []


def _input_of(step: Step, rows: Array) -> Step:
    """What a policy without state reads of these rows. It is quicker than `row_of`."""
    earlier = step.earlier and [trees.take(frame, rows) for frame in step.earlier]
    observation, mask = trees.take(step.observation, rows), None if step.mask is None else trees.take(step.mask, rows)
    return Step(observation, None, None, step.time.take(rows), None, None, mask, earlier, seed=step.seed.take(rows))


def _pieces(rows: list[int], size: int) -> Iterator[Array]:
    for first in range(0, len(rows), size):
        piece = rows[first : first + size]
        yield np.array(piece + piece[:1] * (size - len(piece)))
