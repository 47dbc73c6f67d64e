"""Several threads for a costly policy that has a memory, if they change no bit.

Its shapes may change from step to step, as a growing context's do. So some steps are played on made-up observations, on
one thread and on several, and threads are then used only for as long as its layers meet the shapes that were compared.
"""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.errors import StartOver
from rl_eval_callback.policies.tracing import hearing_outputs
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.rollout.speed.comparing import (
    FEWEST_VALUES,
    architecture_of,
    has_blank_weights,
    on_threads,
    row_digests,
    same_bits,
    shaken,
)
from rl_eval_callback.rollout.speed.tails import Tails
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array

_STEPS_TO_COMPARE = 32

Shapes = set[tuple[type, tuple[int, ...]]]


@dataclass
class ComparedShapes:
    architecture: object = None
    alike: Shapes = field(default_factory=set)
    """The shapes at which threads gave the same bits. It is empty if they changed any, or did not pay."""


class Threaded:
    def __init__(self, trials: Trials, known: ComparedShapes, threads: int) -> None:
        self._trials, self._known, self._threads = trials, known, threads
        architecture = architecture_of(trials), threads
        if known.architecture != architecture and not has_blank_weights(trials):
            known.architecture, known.alike = architecture, self._compare()
        self.is_usable = known.architecture == architecture and bool(known.alike)

    def act(self, step: Step) -> Actions:
        shapes: Shapes = set()
        with on_threads(self._threads), _noting(shapes, None):
            actions = self._trials.plan.act(step)
        if not shapes <= self._known.alike:
            self._known.alike = set()
            raise StartOver("The policy has met a shape at which threads were not compared.")
        return actions

    def _compare(self) -> Shapes:
        try:
            (shapes, expected, slow), (_, found, fast) = self._play_made_up(1), self._play_made_up(self._threads)
            with (tails := Tails(rows=1)):
                self._play_made_up(1)
        except Exception:  # It need not bear made-up observations.
            return set()
        alike = same_bits(expected, found) and tails.allow(1, 1, self._threads)
        return shapes if alike and sum(each.size for each in found) >= FEWEST_VALUES and fast < slow else set()

    def _play_made_up(self, threads: int) -> tuple[Shapes, list[Array], float]:
        trials, shapes, floats = self._trials, Shapes(), list[Array]()
        step = trials.observing(shaken)
        trials.journal.rewind()
        trials.copy.seed(0)
        started = time.perf_counter()
        try:
            trials.plan.reset()
            with on_threads(threads), _noting(shapes, floats):
                for number in range(_STEPS_TO_COMPARE):
                    own = replace(step, observation=trees.copied(step.observation), time=step.time + number)
                    floats.append(trees.flat_values(trials.plan.reading.read(trials.plan.call(own))))
        finally:
            trials.journal.note_changes()
        return shapes, floats, time.perf_counter() - started


def _noting(shapes: Shapes, floats: list[Array] | None) -> Any:
    def note(module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        for _, leaf in trees.leaves((given[:1], output)):
            shapes.add((type(module), tuple(leaf.shape)))
            if floats is not None:
                values = trees.to_numpy(leaf).ravel()
                floats.append(
                    row_digests(values[None, :: len(values) // 1024 + 1]).repeat(min(len(values), FEWEST_VALUES))
                )

    return hearing_outputs(note)
