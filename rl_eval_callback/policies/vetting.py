"""Trial calls that show whether a policy samples, remembers, or moves its statistics."""

from contextlib import suppress
from typing import Any

import torch

from rl_eval_callback import trees
from rl_eval_callback.envs.protocol import Actions
from rl_eval_callback.errors import EvalError
from rl_eval_callback.isolation.generators import generator_fingerprint
from rl_eval_callback.policies.pinning import disturbed
from rl_eval_callback.policies.pipeline import Pipeline

_RECURRENT_FORM = "a function `policy(obs, state) -> (action, state)`"


def vet(pipeline: Pipeline, rows: int, deterministic: bool, observations: Any, mask: Any) -> tuple[Actions, bool]:
    """Pins what moves. Gives the first actions, and whether every later step must be checked for sampling."""
    pins, generators = pipeline.pins, pipeline.subject.reach.generators
    pipeline.seed()
    undrawn = generator_fingerprint(generators)
    first = pipeline.trial(observations, mask)
    draws = generator_fingerprint(generators) != undrawn
    written = [slot.value for slot in pins.after_first_call()]
    second = pipeline.trial(observations, mask)
    if pins.after_second_call(rows):
        second = pipeline.trial(observations, mask)
    _refuse_early_update(pipeline, rows, observations, mask)
    if not agree(first, second):
        raise EvalError(
            f"{pipeline.call.description} gives different actions for the same observations. If it samples, name its "
            f"deterministic method in `policy`. If it has a memory, pass {_RECURRENT_FORM}."
        )
    # A counter may hold an action for several steps, and one of two neighbouring lengths ends inside such a stretch.
    lengths = (8, 9) if any(isinstance(value, int) for value in written) else (1,)
    if written and _remembers(pipeline, lengths, observations, mask):
        raise EvalError(
            f"What {pipeline.call.description} answers depends on its earlier calls, and we cannot blank that memory "
            f"for each episode. Pass {_RECURRENT_FORM}; `state` is None at the start."
        )
    if draws and deterministic:
        if not agree(first, pipeline.trial(observations, mask, seed=1)):
            raise samples(pipeline)
        # A confident or epsilon-greedy policy agrees with itself nearly every time.
        return first, not pipeline.reading.draws_are_unused
    return first, False


def agree(one: Actions, other: Actions) -> bool:
    # Not to the bit: some CUDA kernels add in no fixed order.
    pairs = zip(trees.leaves(one), trees.leaves(other), strict=True)
    return all(torch.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True) for (_, a), (_, b) in pairs)


def samples(pipeline: Pipeline) -> EvalError:
    return EvalError(
        f"{pipeline.call.description} samples its actions. Name its deterministic method in `policy`, return the "
        "distribution or the logits instead of a sample, or pass `deterministic=False` to score the sampling."
    )


def _remembers(pipeline: Pipeline, lengths: tuple[int, ...], observations: Any, mask: Any) -> bool:
    """Whether the answer depends on which observations came before, in histories of these lengths."""
    other = trees.map_leaves(lambda leaf: disturbed(leaf, 0, -1), observations)
    for calls in lengths:
        answers = []
        with suppress(Exception):  # The policy need not bear an observation that we made up.
            for earlier in (observations, other):
                pipeline.pins.restore_everything()
                for _ in range(calls):
                    pipeline.trial(earlier, mask)
                answers.append(pipeline.trial(observations, mask))
        if len(answers) == 2 and not agree(*answers):
            return True
    pipeline.pins.restore_everything()
    return False


def _refuse_early_update(pipeline: Pipeline, count: int, observations: Any, mask: Any) -> None:
    rows = [0] * max(2, count)  # Two at least, so that one can disturb the other.
    if trees.is_tensordict(observations):
        observations = observations[rows]
    observations, mask = trees.map_leaves(lambda leaf: leaf[rows], (observations, mask))

    def first_rows(batch: Any) -> list[Any]:
        return [leaf[0] for leaf in pipeline.trace(batch, mask) if leaf.shape[:1] == (len(rows),)]

    pipeline.pins.refuse_early_update(first_rows, observations)
