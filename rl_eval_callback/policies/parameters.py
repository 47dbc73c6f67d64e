"""Try whether an optional `state` or `mask` parameter means what its name suggests, and refuse unclear outputs."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.distributions import draw, greedy, is_distribution
from rl_eval_callback.policies.signature import BySignature
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_required, patched


def probe_misreading(trials: Trials, failures: list[Exception]) -> bool:
    """Try a call that has worked once further. Gives True if its `state` or `mask` parameter is something else."""
    convention = trials.plan.convention
    if not isinstance(convention, BySignature):
        return False
    if convention.state_name is not None and not is_required(convention.parameters[convention.state_name]):
        try:
            trials.call_fresh()
            trials.call(reset=False)
        except Exception as error:  # What it returned last is no state.
            failures.append(error)
            return True
    optional_mask = convention.mask_name == "mask" and not is_required(convention.parameters["mask"])
    return optional_mask and trials.step.mask is not None and not _probe_action_mask(trials)


def refuse_unreadable(trials: Trials) -> None:
    if isinstance(trials.first.output, tuple):
        _refuse_dropped_state(trials)
        _refuse_reshaped_action(trials)


def _probe_action_mask(trials: Trials) -> bool:
    """Try whether `mask` is an action mask: allowing all changes nothing, and forbidding the choice changes it."""
    step, space = trials.step, trials.plan.space
    mask = torch.ones_like(torch.as_tensor(step.mask))
    unmasked = trials.call_fresh(replace(step, mask=None))
    if not unmasked.is_like(trials.call_fresh(replace(step, mask=mask))):
        return False
    if isinstance(space, spaces.Discrete) and space.n > 1 and trials.plan.reader.deterministic:
        chosen = torch.as_tensor(unmasked.actions.values).reshape(-1, 1).to(mask.device) - int(space.start)
        masked = trials.call_fresh(
            replace(step, mask=mask.reshape(len(chosen), -1).scatter(1, chosen, 0).reshape(mask.shape))
        )
        if (masked.actions.values == unmasked.actions.values).any() and not masked.is_like(unmasked):
            raise EvalError(
                f"{trials.plan.convention.description} uses `mask`, but still picks actions that it forbids. If it "
                "is the env's action mask, call the parameter `action_mask`. If not, name a method in `policy` that "
                "takes only the observations."
            )
    return True


def _refuse_dropped_state(trials: Trials) -> None:
    convention, output = trials.plan.convention, trials.first.output
    if convention.recurrent or not any(
        np.prod(leaf.shape[convention.batched :]) > 1 for _, leaf in trees.leaves(output[1:])
    ):
        return
    has_cell = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in trials.first.trace.modules)
    if has_cell or (isinstance(convention, BySignature) and _probe_state_parameter(trials, convention)):
        raise EvalError(
            f"{convention.description} seems to return a recurrent state, but has no `state` parameter that takes it "
            "back. Name a method in `policy` of the form `policy(obs, state) -> (action, state)`; `state` is None at "
            "the start."
        )


def _probe_state_parameter(trials: Trials, convention: BySignature) -> bool:
    """Try whether some optional parameter accepts the last output, and the answer then changes."""
    for name, parameter in convention.parameters.items():
        if parameter.default is None and name != convention.mask_name:
            given = convention.keywords | {name: trials.first.output[-1]}
            with suppress(Exception), patched(convention, "keywords", given):
                if not trials.call_fresh().is_like(trials.first):
                    return True
    return False


def _refuse_reshaped_action(trials: Trials) -> None:
    """Refuse an output such as (tanh(mean), Normal), whose distribution does not give the action."""
    plan, output = trials.plan, trials.first.output
    position, distribution = next(((at, part) for at, part in enumerate(output) if is_distribution(part)), (0, None))
    if distribution is None or not isinstance(plan.space, spaces.Box):
        return
    plan.copy.seed(0)
    own = [draw(distribution)]
    with suppress(EvalError):
        own.append(greedy(distribution))
    parts = {at: part for at, part in enumerate(output) if getattr(part, "shape", None) == own[0].shape}
    if any(torch.allclose(part, each) for part in parts.values() for each in own):
        return
    for at, part in parts.items():
        may_be_a_value = part.shape[plan.convention.batched :] in ((), (1,)) and at > position
        if not may_be_a_value or any(torch.allclose(part, each.tanh()) for each in own):
            raise EvalError(
                f"{plan.convention.description} returns a distribution, and at position {at} something of the "
                "action's shape that is neither its mode nor its sample. Write a method that returns what training "
                "sends to its env, without the noise, and name that in `policy`."
            )
