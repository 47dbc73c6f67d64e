"""Call a costly policy on the rows in play only, and on several threads, wherever that changes no bit.

A matrix product's last bits can depend on the batch's size and on the thread count, and a chaotic env turns them into
another return. The score is defined by the whole batch on one thread. Another `Plan` is used only after it has given
the same bits on made-up observations, in every layer. So the clock may choose among plans, and never changes a score.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.generators import kept_generators
from rl_eval_callback.policies.action_spaces import Reading
from rl_eval_callback.policies.pipeline import Pipeline, row_of
from rl_eval_callback.policies.trials import Answer
from rl_eval_callback.trees import Array

WORTH_PLANNING_S = 2e-4
CALLS_TO_TIME = 3
FEWEST_VALUES = 32
"""Fewer could agree by chance."""
_FITS_THE_CACHE = 16


class Plan(NamedTuple):
    rows: int
    """Of each call."""
    threads: int


@dataclass
class KnownPlans:
    """Kernels are chosen by shapes, so what was found holds for later weights too."""

    architecture: object = None
    seconds: dict[Plan, float] = field(default_factory=dict)
    """For one call; infinite if the plan changes bits."""


class Batcher:
    def __init__(self, pipeline: Pipeline, first: Answer, known: KnownPlans, threads: int, drops_rows: bool) -> None:
        """Only for a policy without state. Rows may be dropped only if it does not sample either."""
        self._pipeline, self._drops_rows, self._rows = pipeline, drops_rows, pipeline.reader.rows
        self._threads, self._whole = sorted({1, threads}), Plan(self._rows, 1)
        self._readings: dict[int, Reading] = {self._rows: pipeline.reading}
        self._wanted: Counter[Plan] = Counter()
        self._reference: tuple[Step, list[Array]] | None = None
        weights = [each for module, _ in first.trace.calls for each in module.parameters(recurse=False)]
        layers = [type(module) for module, _ in first.trace.calls]
        architecture = (
            layers,
            self._rows,
            pipeline.convention.description,
            drops_rows,
            threads,
            [(each.shape, each.dtype) for each in weights],
        )
        if known.architecture != architecture:
            known.architecture, known.seconds = architecture, {}
        self._known, self._seconds, self._weights = known, dict(known.seconds), weights

    def act(self, step: Step) -> Actions:
        live = list(step.playing) if self._drops_rows else range(self._rows)
        plan = self._choose(step, len(live))
        started = time.perf_counter()
        with on_threads(plan.threads):
            actions = self._pipeline.act(step) if plan.rows == self._rows else self._in_pieces(step, list(live), plan)
        seconds = (time.perf_counter() - started) / math.ceil(len(live) / plan.rows)
        self._seconds[plan] += 0.25 * (seconds - self._seconds[plan])
        if plan in self._known.seconds:
            self._known.seconds[plan] = self._seconds[plan]
        # The load changes, so the other thread count gets another chance now and then.
        for other in {Plan(plan.rows, threads) for threads in self._threads} & self._seconds.keys() - {plan}:
            self._seconds[other] *= 0.99
        return actions

    def _choose(self, step: Step, live: int) -> Plan:
        grain = 4 * math.ceil(self._rows / 32)
        padded = min(math.ceil(live / grain) * grain, self._rows)
        sizes = {self._rows, padded, min(padded, _FITS_THE_CACHE), live if live < 3 else padded}
        for plan in starmap(Plan, product(sizes if self._drops_rows else [self._rows], self._threads)):
            self._wanted[plan] += 1
            # A size that is only passed through would not repay its trial.
            if plan not in self._seconds and (plan == self._whole or self._wanted[plan] > CALLS_TO_TIME):
                self._try(plan, step)
        return min(self._seconds, key=lambda plan: self._seconds[plan] * math.ceil(live / plan.rows))

    def _in_pieces(self, step: Step, live: list[int], plan: Plan) -> Actions:
        pieces = []
        for rows in _pieces(live, plan.rows):
            output = self._pipeline.output(row_of(step, rows))
            pieces.append(trees.copied(self._reading(output, plan.rows).read(output)))
        positions = np.zeros(self._rows, np.int64)  # An idle row repeats the first.
        positions[live] = range(len(live))
        return Actions(*trees.take(trees.concatenate(pieces)[:2], positions))

    def _reading(self, output: Any, rows: int) -> Reading:
        if rows not in self._readings:
            self._readings[rows] = replace(self._pipeline.reader, rows=rows).reading(output, self._pipeline.space)
        return self._readings[rows]

    def _try(self, plan: Plan, step: Step) -> None:
        seconds = math.inf
        # It may be tied to the batch's size, or not bear made-up observations.
        with suppress(Exception), kept_generators(self._pipeline.generators):
            seconds = self._time_if_alike(plan, step)
        self._seconds[plan] = min(seconds, 1e9) if plan == self._whole else seconds
        # Weights of zero hide a difference, and training will move them.
        if all(each.ndim < 2 or each.flatten()[:64].any() for each in self._weights):
            self._known.seconds[plan] = self._seconds[plan]

    def _time_if_alike(self, plan: Plan, step: Step) -> float:
        if self._reference is None:
            made_up = replace(step, observation=trees.map_leaves(shaken, step.observation))
            self._reference = made_up, self._floats(made_up)
        made_up, expected = self._reference
        if sum(each.size for each in expected) < FEWEST_VALUES or any(np.isnan(each).any() for each in expected):
            return math.inf
        # Turned by one, so that rows change their place in the batch.
        order = [*range(1, self._rows), 0] if plan.rows < self._rows else list(range(self._rows))
        with on_threads(plan.threads):
            for rows in _pieces(order, plan.rows) if plan != self._whole else ():
                found = self._floats(row_of(made_up, rows))
                if len(found) != len(expected) or not all(
                    map(np.array_equal, found, (each[rows] for each in expected))
                ):
                    return math.inf
            piece, started = row_of(made_up, order[: plan.rows]), time.perf_counter()
            self._pipeline.output(piece)
            return time.perf_counter() - started

    def _floats(self, step: Step) -> list[Array]:
        """What each layer gives, by row, and what the actions are made from."""
        rows, found = len(step.time), list[Array]()

        def note(output: Any) -> None:
            for _, leaf in trees.leaves(output):
                if trees.is_float(leaf) and leaf.shape[:1] == (rows,) and leaf.ndim > 1:
                    found.append(trees.to_numpy(leaf).reshape(rows, -1)[:, :4096].copy())

        self._pipeline.seed(0)
        with nn.modules.module.register_module_forward_hook(lambda module, given, output: note(output)):
            output = self._pipeline.output(row_of(step, list(range(rows))))
        note(output)
        actions = self._reading(output, rows).read(output)
        note([leaf.reshape(rows, -1) for _, leaf in trees.leaves(actions)])
        return found


def _pieces(rows: list[int], size: int) -> Iterator[list[int]]:
    for first in range(0, len(rows), size):
        piece = rows[first : first + size]
        yield piece + piece[:1] * (size - len(piece))


@contextmanager
def on_threads(threads: int) -> Iterator[None]:
    """The envs stay on one, since they may compute with torch too."""
    if threads > 1:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(1)


def shaken(leaf: Array) -> Array:
    """First observations are often round numbers, whose sums are exact in any order."""
    values, generator = trees.to_numpy(leaf), np.random.default_rng(0)
    if values.dtype == np.uint8:
        values = generator.integers(0, 256, values.shape, np.uint8)
    elif values.dtype.kind == "f":
        values = (values + generator.normal(size=values.shape) * (abs(values) + 1) / 10).astype(values.dtype)
    return torch.as_tensor(values).to(leaf) if isinstance(leaf, torch.Tensor) else values
