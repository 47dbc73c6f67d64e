"""Does a NaN hide behind the policy's own argmax?"""

import math

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import may_be_non_finite
from rl_eval_callback.errors import Checks
from rl_eval_callback.policies.tracing import Choice
from rl_eval_callback.policies.trials import Trials, follows
from rl_eval_callback.support import trees
from rl_eval_callback.support.placement import as_arrays
from rl_eval_callback.support.trees import Array

_HEAD = 2**14


def can_hide_nan(trials: Trials) -> bool:
    """Otherwise one would show in the output, which is read at every step."""
    answer = trials.first
    if answer.reading.draws_are_unused:
        return False
    return bool(answer.own_choices) or answer.actions.floats is None or _computes_in_numpy(trials)


def check_weights(trials: Trials, checks: Checks) -> None:
    modules = dict.fromkeys(module for module, _ in trials.first.trace.calls)
    for module in modules:
        for name, weights in module.named_parameters(recurse=isinstance(module, torch.jit.ScriptModule)):
            if weights.is_floating_point() and weights.numel() and not weights.max() < math.inf:
                _refuse(checks, f"The policy's weights are not finite (`{name}` of a {type(module).__name__}).")
    if hides_nan(trials.first.own_choices) and not has_non_finite_observation(trials.step):
        _refuse(checks, "The policy chooses among non-finite scores. Look for NaN in its weights and its statistics.")
    for holder in trials.pipeline.agent.structure.holders:
        if isinstance(holder.contents, np.ndarray) and _acts_on_nan(trials, holder.contents):
            _refuse(checks, f"The policy's weights are not finite (`{holder.path}`).")


def _acts_on_nan(trials: Trials, array: Array) -> bool:
    """NumPy cannot be traced. So other numbers take the place of each NaN, to see whether the actions follow."""
    # Weights that have diverged show it at their start, which spares reading a whole replay buffer.
    if not trees.is_float(array) or not array.flags.writeable or not np.isnan(array.flat[:_HEAD]).any():
        return False
    nan = np.isnan(array)

    def matters(values: Array) -> bool:
        return follows(lambda: trials.call().actions.values, array, np.where(nan, values, array))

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


def check_observation(trials: Trials, checks: Checks, step: Step, choices: list[Choice], where: str) -> None:
    """For a step with a non-finite observation. A policy that cleans it before it chooses is right."""
    unseen = _computes_in_numpy(trials) or not choices
    if np.isnan(trees.flat_values(step.observation)).any() if unseen else hides_nan(choices):
        _refuse(checks, f"The env gave a non-finite observation in {where}, and the policy acts on it.")


def hides_nan(choices: list[Choice]) -> bool:
    return any(floats.isnan().any() or (ranked and floats.isposinf().any()) for floats, ranked in choices)


def _computes_in_numpy(trials: Trials) -> bool:
    convention = trials.pipeline.convention
    return convention.inputs.place is as_arrays and not convention.takes_arrays


def _refuse(checks: Checks, message: str) -> None:
    checks.fail("finite", message, always_refuses=True)
