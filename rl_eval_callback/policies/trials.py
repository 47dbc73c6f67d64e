"""Trial calls: run the policy on the first observations, and on made-up ones, to see what it does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.action_spaces import Reading
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.pipeline import Pipeline, row_of
from rl_eval_callback.policies.tracing import Choice, Trace
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import generator_fingerprint
from rl_eval_callback.support.trees import Array, Tree


@dataclass
class Answer:
    """All that was seen of one trial call."""

    output: Any
    reading: Reading
    actions: Actions
    trace: Trace
    own_choices: list[Choice]
    """Those that the policy made itself, before we read its output."""
    changes: list[Place]
    """The places in the policy that differ from training's state afterwards."""
    rows: int | None

    def actions_and_scores(self, row: int | slice = slice(None)) -> list[Array]:
        """The actions, and the floats that they were chosen by, which show a change that an argmax would hide."""
        found = [leaf[row] for _, leaf in trees.leaves(self.actions.values)]
        for floats, ranked in self.trace.choices:
            if floats.ndim and floats.numel() and self.rows in (None, len(floats)):
                centred = floats - floats.amax(-1, keepdim=True) if ranked and floats.ndim > bool(self.rows) else floats
                found.append(centred[row])
        return found


class Trials:
    """Calls a pipeline under watch, and can put the policy back between calls."""

    first: Answer
    """To the first observations, from a blank start."""

    def __init__(self, pipeline: Pipeline, step: Step, remembering: set[tuple[str, str]]) -> None:
        self.remembering = remembering
        self.pipeline, self.journal = pipeline, pipeline.journal
        self.step = row_of(step, next(iter(step.playing))) if pipeline.reader.unbatched else step
        self.unblanked: dict[str, str] = {}
        """Why each `reset` that was tried is of no use."""

    def fresh(self, step: Step | None = None, seed: int = 0) -> Answer:
        """As at the start of a round."""
        self.journal.rewind()
        return self.call(step, seed)

    def call(self, step: Step | None = None, seed: int = 0, reset: bool = True) -> Answer:
        """From the state that the calls before have left."""
        step, pipeline = step or self.step, self.pipeline
        rows = None if pipeline.reader.unbatched else len(step.time)

        def traced() -> Answer:
            pipeline.seed(seed)
            own = replace(step, observation=trees.copied(step.observation))
            with Trace(self.journal, pipeline.adopt) as trace:
                if reset:
                    pipeline.reset()
                output = pipeline.output(own)
                own_choices = list(trace.choices)
                reading = self._reading(output, rows, trace)
                actions = reading.read(output)
            return Answer(output, reading, trees.copied(actions), trace, own_choices, [], rows)

        try:
            answer = self.journal.guarding_large_arrays(traced)
        finally:
            changes = self.journal.claim()
        answer.changes = changes
        return answer

    def has_drawn(self) -> bool:
        """Whether the last call, which started from seed 0, took random numbers."""
        after = generator_fingerprint(self.pipeline.generators)
        self.pipeline.seed(0)
        return after != generator_fingerprint(self.pipeline.generators)

    def known_to_remember(self) -> list[object]:
        """The objects whose `reset()` an earlier evaluation, or an earlier try of this one, has needed."""
        objects = self.pipeline.agent.structure.objects if self.remembering else ()
        return [each for path, each in objects if (path, type(each).__qualname__) in self.remembering]

    def remember(self, owners: list[object]) -> bool:
        """Note them for `known_to_remember`. False if all were known."""
        count = len(self.remembering)
        for path, each in self.pipeline.agent.structure.objects:
            if any(each is owner for owner in owners):
                self.remembering.add((path, type(each).__qualname__))
        return len(self.remembering) > count

    def observing(self, change: Callable[[Array], Array], step: Step | None = None) -> Step:
        """The step with each array of its observations changed."""
        step = step or self.step
        return replace(step, observation=trees.map_leaves(change, step.observation))

    def of_rows(self, count: int) -> Step:
        """A batch of copies of the first row."""
        return row_of(self.step, [0] * count)

    def _reading(self, output: Any, rows: int | None, trace: Trace) -> Reading:
        pipeline = self.pipeline
        if hasattr(pipeline, "reading") and rows in (None, pipeline.reader.rows):
            return pipeline.reading
        choices, undrawn = list(trace.choices), torch.get_rng_state()
        reading = replace(pipeline.reader, rows=rows or 1).reading(output, pipeline.space)
        trace.choices = choices
        torch.set_rng_state(undrawn)
        return reading


def agree(one: Tree, other: Tree, tolerance: float = 1e-5) -> bool:
    """Not to the bit: some CUDA kernels add in no fixed order."""
    ours, theirs = trees.flat_values(one), trees.flat_values(other)
    if ours.shape != theirs.shape:
        return False
    return bool((ours == theirs).all()) or np.allclose(ours, theirs, tolerance, tolerance / 100, equal_nan=True)


def disturbed(factor: float, rows: list[int] | EllipsisType = ...) -> Callable[[Array], Array]:
    """Makes other observations, in these rows. A factor of 1000 shows in the statistics of a billion samples."""

    def disturb(leaf: Array) -> Array:
        leaf = trees.copy_leaf(leaf)
        if trees.is_float(leaf):
            leaf[rows] = (abs(leaf[rows]) + 1) * factor
        elif leaf.dtype is torch.uint8 or leaf.dtype == np.uint8:
            leaf[rows] = 255 - leaf[rows]
        return leaf

    return disturb


def follows(respond: Callable[[], Tree], array: Array, values: Array = np.nan) -> bool:
    """Whether the response changes while the array holds these values. A NaN shows even through weights of zero."""
    target = array.data if isinstance(array, torch.Tensor) else array
    before, kept = respond(), trees.copy_leaf(target)
    with torch.inference_mode(isinstance(array, torch.Tensor) and array.is_inference()):
        target[...] = values
    try:
        with np.errstate(invalid="ignore"):
            return not agree(before, respond())
    except Exception:
        return True
    finally:
        with torch.inference_mode(isinstance(array, torch.Tensor) and array.is_inference()):
            target[...] = kept
