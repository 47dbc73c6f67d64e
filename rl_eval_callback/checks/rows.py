"""Does one row's action depend on the other rows? A policy written for one observation often mixes them."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.errors import Checks
from rl_eval_callback.foreign import patched
from rl_eval_callback.isolation.generators import generator_fingerprint
from rl_eval_callback.policies.pipeline import row_of
from rl_eval_callback.policies.trials import Answer, Trials, agree, disturbed


def check_row_mixing(trials: Trials, checks: Checks, draws: bool) -> None:
    pipeline = trials.pipeline
    if pipeline.reader.unbatched or not checks.wants("row_mixing"):
        return
    mixes = False
    with suppress(Exception):  # It need not bear made-up observations, or a second row.
        mixes = _first_row_moves(trials, draws) and not (pipeline.reader.rows == 1 and _is_right_alone(trials))
    if mixes:
        checks.fail(
            "row_mixing",
            f"What {pipeline.convention.description} answers for one observation depends on the others in its batch, "
            "as with `softmax(dim=0)` or `x - x.mean()`. If it is written for one observation, pass `batched=False`.",
        )


def _first_row_moves(trials: Trials, draws: bool) -> bool:
    rows = trials.pipeline.reader.rows
    step = trials.step if rows > 1 else trials.of_rows(2)
    before = trials.first if rows > 1 and not draws else trials.fresh(step)
    drawn = draws and generator_fingerprint(trials.pipeline.generators)
    other = trials.observing(disturbed(3, 1), step)
    if trees.digest(other.observation) == trees.digest(step.observation):  # Whole numbers cannot be made up.
        other = trials.of_rows(max(rows, 2))
    after = trials.fresh(other)
    if drawn and drawn != generator_fingerprint(trials.pipeline.generators):
        return False  # The other rows changed how much is drawn, and so the first row's noise.
    return not _alike(before, after)


def _alike(one: Answer, other: Answer) -> bool:
    """Up to rounding, which a shift by the batch's largest value changes."""
    ours, theirs = (trees.flat_values(each.evidence(0)) for each in (one, other))
    if ours.shape != theirs.shape:  # It took another branch.
        return agree(trees.take(one.actions.values, 0), trees.take(other.actions.values, 0), 1e-4)
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0.1)
    return bool((ours == theirs).all() or np.allclose(ours, theirs, 1e-4, 1e-4 * scale, equal_nan=True))


def _is_right_alone(trials: Trials) -> bool:
    """With one row, nothing is mixed in. But the batch axis itself may mislead it, as it does a softmax."""
    pipeline = trials.pipeline
    reading = vars(pipeline).pop("reading")
    try:
        with patched(pipeline, "reader", replace(pipeline.reader, unbatched=True)):
            return agree(trials.fresh(row_of(trials.step, 0)).evidence(), trials.first.evidence(), 1e-4)
    except Exception:
        return True
    finally:
        pipeline.reading = reading
