"""Does a rebuilt policy answer as the one that was scored did, and does the env start as it did then?"""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rl_eval_callback.checks.recording.centres import CENTRES
from rl_eval_callback.errors import EvalError, blamed_on, counted
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.stand_ins import starting_over_if_overlooked
from rl_eval_callback.policies.isolation import Isolation
from rl_eval_callback.policies.plan import row_of
from rl_eval_callback.policies.trials import Answer, Trials, unmasked_sizes
from rl_eval_callback.policies.trying import Lessons, try_out
from rl_eval_callback.rollout.checkpoint_sample import Answers, Opening, Questions, Sample, step_for
from rl_eval_callback.rollout.retrying import until_settled
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import seed_generators, torch_fingerprint
from rl_eval_callback.support.trees import Array

NAME = "same_as_scored"

_MOST_CALLS = 16
_ROUNDING, _ROUNDING_OF_HALF_PRECISION = 1e-2, 1e-1
"""The tolerances, as a share of the answers' size. TF32 keeps 10 bits and bfloat16 7, and a deep network loses more."""
_OUTLIERS = 1 / 16
"""The share of the answers in which a network may amplify its rounding further, as at a threshold."""
_NEAR_TIES = 1 / 4
"""The share of the choices that may fall otherwise where their scores differ by rounding."""


class _Noiseless(TorchFunctionMode):
    """Puts each draw at its centre, since another device draws other numbers from the same seed."""

    def __init__(self) -> None:
        super().__init__()
        self.is_half_precision, self.device = False, "cpu"

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = None, kwargs or {}
        if centre := CENTRES.get(getattr(function, "__name__", "")):
            with suppress(Exception):
                result = centre.calls[0](*args, **kwargs)
        result = function(*args, **kwargs) if result is None else result
        if isinstance(result, torch.Tensor):
            self.is_half_precision |= trees.is_half_precision(result)
            self.device = self.device if result.is_cpu else result.device.type
        return result


def first_answers(trials: Trials, questions: Questions) -> Answers | None:
    """Answer the sample's questions: in one batch if the policy takes that, and else in batches as it played."""
    reader, count = trials.plan.reader, len(questions.task)
    for size in (1,) if reader.unbatched else dict.fromkeys((count, reader.rows)):
        with suppress(Exception):  # It need not bear a later observation as the first of an episode.
            return _answers(trials, questions, size)
    return None


def difference(sample: Sample, agent: Agent) -> str | None:
    """Ask the agent the sample's questions again. Returns what differs, as the end of a sentence about the policy."""
    lessons, count = Lessons(), len(sample.questions.task)
    first = step_for(sample.questions, [row % count for row in range(sample.stage.reader.rows)])

    def ask() -> Answers:
        with starting_over_if_overlooked(), ExitStack() as stack:
            trials = try_out(agent, sample.stage, first, isolation, lessons, stack).trials
            return _answers(trials, sample.questions, sample.answers.batch_size)

    try:
        with Isolation(agent.module, agent.replacements) as isolation, blamed_on("It"):
            return _compared(sample.answers, until_settled(ask))
    except EvalError as error:
        return f"fails on observations that it answered when it was scored ({error})"


def other_opening(scored: Opening, played: Opening | None) -> str | None:
    """A warning, if the first episode begins otherwise now. The two are compared while their actions are the same."""
    if played is None or played.start != scored.start:
        return None
    for time, (then, now) in enumerate(
        zip(zip(*scored[1:], strict=False), zip(*played[1:], strict=False), strict=False)
    ):
        if not _is_close(then[0], now[0], 1e-3):
            return _other_env("observation", time)
        if not _is_close(then[1], now[1], 1e-6):
            break
        if not _is_close([then[2]], [now[2]], 1e-3):
            return _other_env("reward", time + 1)
    return None


def _other_env(what: str, steps: int) -> str:
    when = f"after {counted(steps, 'equal action')}" if steps else "at its reset"
    return (
        f"The env is not as it was when this checkpoint was scored: the first episode has another {what} {when}. Its "
        f"code, its data or a library's version may have changed, so the scores are not comparable. ({NAME})"
    )


def _is_close(one: list[float], other: list[float], tolerance: float) -> bool:
    slack = tolerance * max(map(abs, one), default=0) + 1e-9
    return len(one) == len(other) and np.allclose(one, other, 0, slack, equal_nan=True)


def _answers(trials: Trials, questions: Questions, size: int) -> Answers:
    count = min(len(questions.task), size * _MOST_CALLS)
    seed_generators(0)
    undrawn, has_drawn, parts = torch_fingerprint(), False, []
    with _Noiseless() as mode:
        for first in range(0, count, size):
            step = step_for(questions, [row % count for row in range(first, first + size)])
            parts.append(_by_row(trials.call_fresh(row_of(step, 0) if trials.plan.reader.unbatched else step), size))
            has_drawn |= torch_fingerprint() != undrawn
    actions = [np.concatenate(leaves)[:count] for leaves in zip(*(each for each, _ in parts), strict=True)]
    shapes = {None if scores is None else scores.shape for _, scores in parts}
    scores = None if None in shapes or len(shapes) > 1 else np.concatenate([each for _, each in parts])[:count]
    noise = f"{mode.device}, {'half' if mode.is_half_precision else 'full'} precision" if has_drawn else None
    return Answers(actions, scores, size, mode.is_half_precision, noise)


def _by_row(answer: Answer, rows: int) -> tuple[list[Array], Array | None]:
    """An answer's actions and scores. Scores are kept only for whole-number actions, which hide a small change."""
    found = [np.array(trees.to_numpy(each)).reshape(rows, -1) for each in answer.actions_and_scores()]
    parts = len(list(trees.leaves(answer.actions.values)))
    actions, scores = found[:parts], found[parts:]
    has_scores = bool(scores) and not all(map(trees.is_float, actions))
    return actions, scores[-1][:, :1024] if has_scores else None


def _compared(then: Answers, now: Answers) -> str | None:
    if then.noise != now.noise and None not in (then.noise, now.noise):
        return None  # Its draws differ by right.
    if [each.shape for each in then.actions] != [each.shape for each in now.actions]:
        return "gives actions of another shape than when it was scored"
    is_half = then.is_half_precision or now.is_half_precision
    tolerance, count = _ROUNDING_OF_HALF_PRECISION if is_half else _ROUNDING, len(then.actions[0])
    far, flipped, near_ties = np.zeros(count, bool), np.zeros(count, bool), 0.0
    for one, other in zip(then.actions, now.actions, strict=True):
        if trees.is_float(one):
            far |= _rows_beyond(one, other, tolerance)
        else:
            flipped |= (one != other).any(axis=1)
    if then.scores is not None and now.scores is not None and then.scores.shape == now.scores.shape:
        far |= _rows_beyond(then.scores, now.scores, tolerance)
        if not np.array_equal(then.scores, now.scores, equal_nan=True):
            near_ties = 1 if is_half else _NEAR_TIES
    if far.mean() <= _OUTLIERS and flipped.mean() <= near_ties:
        return None
    return f"answers {(far | flipped).sum()} of {count} stored observations otherwise than when it was scored"


def _rows_beyond(one: Array, other: Array, tolerance: float) -> Array:
    """Which rows differ by more than the tolerance. A value near zero gets the slack of the typical value."""
    one, other = one.astype(np.float64), other.astype(np.float64)
    sizes = unmasked_sizes(one)
    slack = tolerance * float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0
    return ~np.all(np.isclose(other, one, tolerance, slack + 1e-7, equal_nan=True), axis=1)
