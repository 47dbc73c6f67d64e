"""Trial calls: run the policy on the first observations, and on made-up ones, to see what it does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.action_spaces import Reading
from rl_eval_callback.policies.copying.private_copy import PrivateCopy
from rl_eval_callback.policies.journal import Journal
from rl_eval_callback.policies.journal.records import Place
from rl_eval_callback.policies.plan import UNREAD, Plan, row_of
from rl_eval_callback.policies.tracing import Choice, Trace
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import generator_fingerprint, kept_generators
from rl_eval_callback.support.trees import Array, Tree
from rl_eval_callback.support.walking.structure import Structure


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
    """The places in the copy that differ from training's state afterwards."""
    rows: int | None
    has_drawn: bool
    """Whether the call took random numbers."""
    generators: object
    """A fingerprint of the generators afterwards, which shows how many it took."""

    def actions_and_scores(self, row: int | slice = slice(None), centred: bool = False) -> list[Array]:
        """The actions, and the floats that they were chosen by, which show a change that an argmax would hide.

        `centred` takes the best score off each ranking, since a shift of all does not change it.
        """
        found = [leaf[row] for _, leaf in trees.leaves(self.actions.values)]
        for floats, ranked in self.trace.choices:
            if floats.ndim and floats.numel() and self.rows in (None, len(floats)):
                is_shifted = centred and ranked and floats.ndim > bool(self.rows)
                found.append((floats - floats.amax(-1, keepdim=True) if is_shifted else floats)[row])
        return found

    @property
    def is_coarse(self) -> bool:
        """Whether it was computed in half precision."""
        floats = (*(each.floats for each in self.trace.choices), *(leaf for _, leaf in trees.leaves(self.output)))
        return any(trees.is_float(each) and each.dtype.itemsize < 4 for each in floats)

    def is_like(self, other: "Answer", tolerance: float = 1e-5) -> bool:
        """Up to rounding. A shift of all scores counts for nothing."""
        parts = len(list(trees.leaves(self.actions.values)))

        def are_alike(centred: bool) -> bool:
            ours, theirs = self.actions_and_scores(centred=centred), other.actions_and_scores(centred=centred)
            # A first call may have made more choices early on, as it tried which form its input must take.
            shared = min(len(ours), len(theirs)) - parts
            ours, theirs = (each[:parts] + each[len(each) - shared :] for each in (ours, theirs))
            return agree(ours, theirs, tolerance)

        return are_alike(False) or are_alike(True)


class Trials:
    """Calls one plan under watch, and puts its copy back between calls."""

    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan, self.copy, self._batch = plan, plan.copy, step
        self.step = row_of(step, next(iter(step.playing))) if plan.reader.unbatched else step

    @property
    def journal(self) -> Journal:
        return self.copy.journal

    @cached_property
    def first(self) -> Answer:
        """To the first observations, from a blank start."""
        return self.call_fresh()

    def revised(self, first: Answer | None = None, **changes: Any) -> "Trials":
        """The trials of a plan with these changes. `first` is its first answer, if that is known."""
        trials = Trials(replace(self.plan, **changes), self._batch)
        if first is not None:
            trials.first = first
        return trials

    def call_fresh(self, step: Step | None = None, seed: int = 0) -> Answer:
        """As at the start of a round."""
        self.journal.rewind()
        return self.call(step, seed)

    def call(self, step: Step | None = None, seed: int = 0, reset: bool = True) -> Answer:
        """From the state that the calls before have left."""
        step, plan = step or self.step, self.plan
        rows = None if plan.reader.unbatched else len(step.time)
        self.copy.seed(seed)
        undrawn = generator_fingerprint(self.copy.generators)
        own = replace(step, observation=trees.copied(step.observation))
        try:
            with self.copy.trace() as trace:
                if reset:
                    plan.reset()
                output = plan.call(own)
                own_choices = list(trace.choices)
                reading = self._reading(output, rows, trace)
                actions = reading.read(output)
        finally:
            changes = self.journal.note_changes()
        after = generator_fingerprint(self.copy.generators)
        return Answer(
            output, reading, trees.copied(actions), trace, own_choices, changes, rows, after != undrawn, after
        )

    def call_aside(self, step: Step, prepare: Callable[[], object] = tuple) -> Actions:
        """A call in mid-episode, which leaves the policy's state and the generators as they are."""
        plan, state = self.plan, self.plan.convention.state
        values = {place: place.read() for place in self.journal.written}
        inside = Journal(
            Structure({"": (state, *values.values())}, through_code=False).holders if plan.remembers else ()
        )
        with kept_generators(self.copy.generators):
            prepare()
            actions: Actions = trees.copied(plan.act(replace(step, observation=trees.copied(step.observation))))
        inside.rewind(inside.changes())
        for place, value in values.items():
            place.write(value)
        plan.convention.state = state
        return actions

    def state(self) -> list[Place]:
        """What the calls so far have changed, other than statistics and scratch data that is hidden from them."""
        known = (*self.plan.pinned, *(self.plan.scratch.places if self.plan.scratch else ()))
        return [place for place in self.journal.written if place not in known]

    def observing(self, change: Callable[[Array], Array], step: Step | None = None) -> Step:
        """The step with each array of its observations changed."""
        step = step or self.step
        return replace(step, observation=trees.map_leaves(change, step.observation))

    def of_rows(self, count: int) -> Step:
        """A batch of copies of the first row."""
        return row_of(self.step, [0] * count)

    def _reading(self, output: Any, rows: int | None, trace: Trace) -> Reading:
        plan = self.plan
        if plan.reading is not UNREAD and rows in (None, plan.reader.rows):
            return plan.reading
        choices, undrawn = list(trace.choices), torch.get_rng_state()
        reading = replace(plan.reader, rows=rows or 1).choose_reading(output, plan.space)
        trace.choices = choices
        torch.set_rng_state(undrawn)
        return reading


def agree(one: Tree, other: Tree, tolerance: float = 1e-5) -> bool:
    """Not to the bit: some CUDA kernels add in no fixed order.

    A sum's rounding follows the size of its terms, so a value near zero gets the slack of the values around it.
    """
    ours, theirs = trees.flat_values(one), trees.flat_values(other)
    if ours.shape != theirs.shape:
        return False
    if (ours == theirs).all():
        return True
    sizes = unmasked_sizes(ours)
    slack = tolerance * max(float(sizes.mean()) / 4 if sizes.size else 0, 0.1)
    return np.allclose(ours, theirs, tolerance, slack, equal_nan=True)


_MASKED = 1e4
"""A score from this size on is taken for a mask's, and says nothing of the others' rounding."""


def unmasked_sizes(values: Array) -> Array:
    """The absolute values, without the scores of masked actions."""
    return np.abs(values[np.abs(values) < _MASKED])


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


def probe_dependence(copy: PrivateCopy, respond: Callable[[], Tree], array: Array, values: Array = np.nan) -> bool:
    """Whether the response changes while an array of the copy holds these values. NaN shows through zero weights."""
    target = array.data if isinstance(array, torch.Tensor) else array
    before, kept = respond(), trees.copy_leaf(target)
    try:
        target[...] = values
    except ValueError as error:  # It is read-only.
        copy.take_the_blame(error)
        return False
    try:
        with np.errstate(invalid="ignore"):
            return not agree(before, respond())
    except Exception:
        return True
    finally:
        target[...] = kept
