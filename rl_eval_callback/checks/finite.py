"""Does a NaN hide behind the policy's own argmax?"""

import math
from collections.abc import Callable

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import Actions, may_be_non_finite
from rl_eval_callback.errors import Finding
from rl_eval_callback.policies.tracing import Choice
from rl_eval_callback.policies.trials import Trials, probe_dependence
from rl_eval_callback.policies.trying import Evidence
from rl_eval_callback.policies.windows import Act
from rl_eval_callback.support import trees
from rl_eval_callback.support.placement import as_arrays
from rl_eval_callback.support.trees import Array

_HEAD = 2**14


def can_hide_nan(trials: Trials) -> bool:
    """Whether a NaN could stay out of the policy's output. One in the output is noticed at every step anyway."""
    answer = trials.first
    if answer.reading.draws_are_unused:
        return False
    return bool(answer.own_choices) or answer.actions.floats is None or _computes_in_numpy(trials)


def non_finite_weights(evidence: Evidence) -> Finding | None:
    trials = evidence.trials
    if not can_hide_nan(trials):
        return None
    for module in trials.first.trace.modules:
        for name, weights in module.named_parameters(recurse=isinstance(module, torch.jit.ScriptModule)):
            if weights.is_floating_point() and weights.numel() and not weights.max() < math.inf:
                return _finding(f"The policy's weights are not finite (`{name}` of a {type(module).__name__}).")
    if hides_nan(trials.first.own_choices) and not has_non_finite_observation(trials.step):
        return _finding("The policy chooses among non-finite scores. Look for NaN in its weights and its statistics.")
    for holder in trials.copy.structure.holders:
        if isinstance(holder.contents, np.ndarray) and _acts_on_nan(trials, holder.contents):
            return _finding(f"The policy's weights are not finite (`{holder.path}`).")
    return None


def with_observations_checked(
    act: Act, trials: Trials, report: Callable[[Finding | None], None], locate: Callable[[Step], str]
) -> Act:
    """Wrap `act`, so that it reports a non-finite observation that the policy acts on."""

    def checked(step: Step) -> Actions:
        if has_non_finite_observation(step) and _acts_on_its_observation(trials, step):
            report(_finding(f"The env gave a non-finite observation in {locate(step)}, and the policy acts on it."))
        return act(step)

    return checked


def _acts_on_its_observation(trials: Trials, step: Step) -> bool:
    """Whether a non-finite observation reaches the policy's choice. A policy that cleans it first is right."""
    with trials.copy.trace() as trace:
        trials.call_aside(step)
    if _computes_in_numpy(trials) or not trace.choices:
        return bool(np.isnan(trees.flat_values(step.observation)).any())
    return hides_nan(trace.choices)


def _acts_on_nan(trials: Trials, array: Array) -> bool:
    """Whether a NaN in this NumPy array decides the actions.

    NumPy cannot be traced, so other numbers take the place of each NaN, to see whether the actions follow.
    """
    # Weights that have diverged show it at their start, which spares reading a whole replay buffer.
    if not trees.is_float(array) or not np.isnan(array.flat[:_HEAD]).any():
        return False
    nan = np.isnan(array)
    if trials.copy.is_live(array):  # It is not ours to change.
        return bool(nan.all())

    def matters(values: Array) -> bool:
        return probe_dependence(trials.copy, lambda: trials.call().actions.values, array, np.where(nan, values, array))

    if not nan.all():
        return matters(-np.inf)  # A table may mark illegal actions with NaN, and pass over them.
    noise = np.random.default_rng(0).normal(size=array.shape)
    return matters(noise) or matters(-noise)


def has_non_finite_observation(step: Step) -> bool:
    observation = step.observation
    leaves = [observation] if type(observation) is np.ndarray else [leaf for _, leaf in trees.leaves(observation)]
    return any(
        may_be_non_finite(leaf) if isinstance(leaf, np.ndarray) else not leaf.isfinite().all()
        for leaf in leaves
        if trees.is_float(leaf)
    )


def hides_nan(choices: list[Choice]) -> bool:
    return any(floats.isnan().any() or (ranked and floats.isposinf().any()) for floats, ranked in choices)


def _computes_in_numpy(trials: Trials) -> bool:
    convention = trials.plan.convention
    return convention.inputs.place is as_arrays and not convention.takes_arrays


def _finding(message: str) -> Finding:
    return Finding("finite", message, always_refuses=True)
