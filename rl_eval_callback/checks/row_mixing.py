"""Does one row's action depend on the other rows? A policy written for one observation often mixes them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.plan import UNREAD, Plan, row_of
from rl_eval_callback.policies.trials import Answer, Trials, agree, disturbed
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Tree

_STEPS_WITH_MEMORY = 3


def row_mixing(evidence: Evidence) -> Finding | None:
    plan = evidence.trials.plan
    is_erratic = evidence.memory == ""  # Its answers differ anyway, so nothing can be compared.
    return None if plan.reader.unbatched or is_erratic or not _mixes_rows(evidence.trials) else _finding(plan)


def later_row_mixing(trials: Trials, batches: Sequence[Tree]) -> Finding | None:
    """Ask for a first observation's action again, in a batch of another size that holds these later observations.

    That shows a policy that counts the rows, and one that mixes them only when it meets some real value.
    """
    plan = trials.plan
    if plan.reader.rows == 1 or plan.draws or plan.remembers:
        return None
    with suppress(Exception):  # It may be tied to the batch's size.
        firsts = 3 if 2 + 2 * len(batches) == plan.reader.rows else 2
        observation = trees.concatenate([trials.of_rows(firsts).observation, *batches])
        step = replace(trials.of_rows(firsts + 2 * len(batches)), observation=observation)
        if _alike(trials.first, among_later := _answer(trials, step), 0):
            return None
        among_its_like = _answer(trials, trials.of_rows(len(step.time)))
        whole = _answer(trials, trials.step)  # Anew, since a thread may have changed the weights meanwhile.
        if not _alike(among_its_like, among_later, 0) or not _alike_across_sizes(whole, among_its_like):
            return _finding(plan)
    return None


def _finding(plan: Plan) -> Finding:
    return Finding(
        "row_mixing",
        f"What {plan.convention.description} answers for one observation depends on the others in its batch, as with "
        "`softmax(dim=0)` or `x - x.mean()`. If it is written for one observation, pass `batched=False`.",
    )


def _mixes_rows(trials: Trials) -> bool:
    plan = trials.plan
    rows, draws = plan.reader.rows, plan.draws
    step = trials.step if rows > 1 else trials.of_rows(4)
    mixes = False
    with suppress(Exception):  # It need not bear made-up observations, or more rows.
        mixes = _mixes(trials, step, draws) and not (rows == 1 and _is_right_alone(trials))
        # An axis of another kind, such as an ensemble's, may be as long as the batch by chance.
        mixes = mixes and _mixes(trials, row_of(step, [*range(len(step.time)), -1]), draws)
        if plan.remembers and rows > 1 and not draws and not mixes:  # Its memory may count rows, where it means steps.
            larger = row_of(step, [*range(len(step.time))] * 2)
            mixes = not _alike(_answer(trials, step), _answer(trials, larger), 0)
    return mixes


def _mixes(trials: Trials, step: Step, draws: bool) -> bool:
    is_first = step is trials.step and not trials.plan.remembers
    before = trials.first if is_first else _answer(trials, step)
    for watched, sources, raised, lowered in _probes(len(step.time)):
        moved = row_of(step, sources)
        other = trials.observing(disturbed(-math.e, lowered), trials.observing(disturbed(3, raised), moved))
        after = _answer(trials, other)
        if draws and before.generators != after.generators:
            # A first call may draw more. Or the other rows changed how much is drawn, and so the watched ones' noise.
            return is_first and _mixes(trials, replace(step), draws)
        if not all(_alike(before, after, row) for row in watched):
            return True
    return False


class Probe(NamedTuple):
    """A batch in which only the `watched` rows are as they were."""

    watched: list[int]
    sources: list[int]
    """The row whose step each row gets. Text, whole numbers, the task and the info cannot be made up, only moved."""
    raised: list[int]
    lowered: list[int]


def _probes(count: int) -> list[Probe]:
    """The batches to try. They change the rows on both sides of the watched ones, and in both directions.

    A layer that takes the batch for time spares the first rows, and a `min` over the batch ignores a rise.
    """
    rows, last = list(range(count)), count - 1
    if count < 4:  # Too few to do it all in one call.
        return [Probe([0], [0] * count, rows[1:], []), Probe([last], [last] * count, [], rows[:-1])]
    watched, between = [1, last - 1], rows[2:-2]
    if count < 6:
        return [Probe(watched, [last, *rows[1:-1], 1], [0, *between], [last])]
    # The ends swap, since a policy may read one of them for all.
    return [Probe(watched, [last, *[1] * (count - 3), last - 1, 0], between[::2], between[1::2])]


def _answer(trials: Trials, step: Step) -> Answer:
    """The policy's answer, after several steps if it has a memory, since rows that it mixes there show only later."""
    answer = trials.call_fresh(step)
    for time in range(1, _STEPS_WITH_MEMORY if trials.plan.remembers else 1):
        answer = trials.call(replace(step, time=step.time + time), reset=False)
    return answer


def _alike(one: Answer, other: Answer, row: int) -> bool:
    """Whether two answers agree in this row up to rounding, which a shift by the batch's largest value changes."""
    ours, theirs = (trees.flat_values(each.actions_and_scores(row, centred=True)) for each in (one, other))
    if ours.shape != theirs.shape:  # It took another branch.
        return agree(trees.take(one.actions.values, row), trees.take(other.actions.values, row), 1e-4)
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0.1)
    if (ours == theirs).all() or np.allclose(ours, theirs, 1e-4, 1e-4 * scale, equal_nan=True):
        return True
    return agree(one.actions_and_scores(row), other.actions_and_scores(row))  # Large scores round by more.


def _alike_across_sizes(one: Answer, other: Answer) -> bool:
    """Whether the first rows agree as far as other kernels allow, which may round to half precision.

    That can flip a close choice, so scores decide where there are any.
    """
    actions = len(list(trees.leaves(one.actions.values)))
    ours, theirs = (each.actions_and_scores(0, centred=True) for each in (one, other))
    compared = slice(actions, None) if len(ours) == len(theirs) > actions else slice(actions)
    return agree(ours[compared], theirs[compared], 3e-2)


def _is_right_alone(trials: Trials) -> bool:
    """Whether a batch of one row gets the unbatched answer. The batch axis alone can mislead, as it does a softmax."""
    alone = trials.revised(reader=replace(trials.plan.reader, unbatched=True), reading=UNREAD)
    try:
        return agree(alone.first.actions_and_scores(centred=True), trials.first.actions_and_scores(centred=True), 1e-4)
    except Exception:
        return True
