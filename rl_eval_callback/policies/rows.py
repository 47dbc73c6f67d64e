"""Does a row's answer follow from that row's input alone? For most policies, one call on a few rows shows it."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.policies.journal.records import WHOLE
from rl_eval_callback.policies.noise.learning import guess_noise
from rl_eval_callback.policies.noise.serving import EpisodeNoise, replaced
from rl_eval_callback.policies.plan import row_of
from rl_eval_callback.policies.scratch import Scratch
from rl_eval_callback.policies.trials import Answer, Trials, agree, disturbed
from rl_eval_callback.support import trees

_FEW_ROWS = (0, 1, 2, 3, -2, -1)


class Apart(NamedTuple):
    """What a policy needs so that no row depends on other rows or on earlier calls."""

    scratch: Scratch | None
    noise: EpisodeNoise | None


def probe_rows_apart(trials: Trials, on_read: Callable[[], None] | None) -> Apart | None:
    """Ask for two rows' answers again, among a few other rows. None leaves it open, for probes on the whole batch.

    Without `on_read`, the policy may have no scratch data.
    """
    plan, journal, written = trials.plan, trials.journal, trials.first.changes
    if plan.reader.unbatched or plan.remembers or not any(map(trees.is_float, trials.first.actions_and_scores())):
        return None
    scratch = None
    if written:
        if on_read is None or any(place.key is WHOLE or not trials.copy.owns(place) for place in written):
            return None
        scratch = Scratch(tuple(written), on_read)
    known = dict(journal.written)
    with suppress(Exception):  # It may be tied to the batch's size, or reject observations that we made up.
        if apart := _ask_again(trials, scratch):
            return apart
    journal.rewind()
    journal.written = known
    return None


def _ask_again(trials: Trials, scratch: Scratch | None) -> Apart | None:
    written = trials.first.changes
    with ExitStack() as stack:
        if trials.plan.draws and not trials.plan.reader.deterministic:
            stack.enter_context(replaced)
            noise, step, before = guess_noise(trials)
            stack.enter_context(noise)
        else:
            noise, step, before = None, trials.step, trials.call_fresh() if scratch else trials.first
        rows = [row % len(step.time) for row in _FEW_ROWS]
        (probe,) = probes_for(len(rows))
        # A policy that reads an end for all may be right, but is not known to be.
        probe = probe._replace(raised=[0, *probe.raised], lowered=[*probe.lowered, len(rows) - 1])
        trials, probed = trials.revised(noise=noise), probe.applied(trials, row_of(step, rows))
        after = trials.revised(scratch=scratch).call(probed)
        # A hidden value is not told of `type(value)`. So the rows also meet other rows' real values.
        unhidden = trials.call(row_of(probed, [*range(len(rows))][::-1])) if scratch else None
    has_more_state = not set(after.changes) <= set(written)
    if has_more_state or (noise and after.has_drawn):
        return None
    if unhidden and not all(alike(after, at, unhidden, len(rows) - 1 - at) for at in range(len(rows))):
        return None
    return Apart(scratch, noise) if all(alike(before, rows[at], after, at) for at in probe.watched) else None


class Probe(NamedTuple):
    """A batch in which only the `watched` rows are as they were."""

    watched: list[int]
    sources: list[int]
    """The row whose step each row gets. Text, whole numbers, the task and the info cannot be made up, only moved."""
    raised: list[int]
    lowered: list[int]

    def applied(self, trials: Trials, step: Step) -> Step:
        raised = trials.observing(disturbed(3, self.raised), row_of(step, self.sources))
        return trials.observing(disturbed(-math.e, self.lowered), raised)


def probes_for(count: int) -> list[Probe]:
    """The batches to try. They change the rows on both sides of the watched ones, and in both directions.

    A layer that takes the batch for time spares the first rows, and a `min` over the batch ignores a rise.
    """
    rows, last = list(range(count)), count - 1
    if count < 4:  # Too few to do it all in one call.
        before_last = partial(Probe, [last], [last] * count)
        return [Probe([0], [0] * count, rows[1:], []), before_last([], rows[:-1]), before_last(rows[:-1], [])]
    watched, between = [1, last - 1], rows[2:-2]
    if count < 6:
        return [Probe(watched, [last, *rows[1:-1], 1], [0, *between], [last])]
    # The ends swap, since a policy may read one of them for all. That is right if all rows hold the same, as a task.
    return [Probe(watched, [last, *[1] * (count - 3), last - 1, 0], between[::2], between[1::2])]


def alike(one: Answer, row: int, other: Answer, other_row: int) -> bool:
    """Whether a row of each answer agrees up to rounding, which a shift by the batch's largest value changes."""
    pairs = (one, row), (other, other_row)
    ours, theirs = (trees.flat_values(answer.actions_and_scores(at, centred=True)) for answer, at in pairs)
    if ours.shape != theirs.shape:  # It took another branch.
        return agree(trees.take(one.actions.values, row), trees.take(other.actions.values, other_row), 1e-4)
    if (ours == theirs).all():
        return True
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0.1)
    if np.allclose(ours, theirs, 1e-4, 1e-4 * scale, equal_nan=True):
        return True
    return agree(one.actions_and_scores(row), other.actions_and_scores(other_row))  # Large scores round by more.
