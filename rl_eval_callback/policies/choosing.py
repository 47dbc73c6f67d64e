"""Find the call that works on the first observations, and whether the policy normalizes them itself."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.distributions import draw, greedy, is_distribution
from rl_eval_callback.policies.outputs import Reader
from rl_eval_callback.policies.pinning import mean_of
from rl_eval_callback.policies.pipeline import Pipeline

_ACTOR_GROUPS = ("policy", "actor")
_TORCHRL_BOOKKEEPING = frozenset({"is_init", "step_count", "episode_reward", "action_mask"})


def choose(pipeline: Pipeline, calls: list[Call], reader: Reader, space: Any, observations: Any, mask: Any) -> None:
    failures: list[Exception] = []
    for pipeline.call in _with_actor_group(calls, observations):
        try:
            pipeline.inputs.normalizer = None
            if not _normalizes_itself(pipeline, observations, mask):
                pipeline.inputs.normalizer = pipeline.normalizer
            output = pipeline.raw_output(observations, mask)
            pipeline.reading = reader.reading(output, space)
        except Exception as error:
            failures.append(error)
            continue
        finally:
            pipeline.pins.restore_everything()
        _refuse_dropped_state(pipeline, output)
        _refuse_reshaped_action(pipeline, output, space)
        return
    for failure in failures:
        if isinstance(failure, EvalError):
            raise failure
    layers = [module for module in pipeline.subject.policy_reach.modules if isinstance(module, nn.Linear | nn.Conv2d)]
    expected = f" Its first layer takes {layers[0].in_features}." if layers and isinstance(layers[0], nn.Linear) else ""
    raise EvalError(
        f"{calls[0].description} failed on an observation of {trees.describe_sizes(observations)}.{expected} "
        "Build the evaluation env with the same wrappers as the training env, or do the preprocessing in "
        f"`policy`. ({'; '.join(dict.fromkeys(map(quote, failures)))})"
    ) from failures[0]


def _normalizes_itself(pipeline: Pipeline, observations: Any, mask: Any) -> bool:
    """Whether the policy calls the normalizer or reads its mean. We must then not apply it again."""
    normalizer, reach = pipeline.normalizer, pipeline.subject.policy_reach
    if normalizer is None or not normalizer.is_within(reach):
        return False
    with normalizer.listening() as calls, suppress(Exception):  # It may need the normalizer's output to run at all.
        pipeline.raw_output(observations, mask)
    pipeline.pins.restore_everything()
    means = [mean for holder in normalizer.reach.objects.values() if (mean := mean_of(holder)) is not None]
    if calls or not means:
        return bool(calls)
    with suppress(Exception):
        before = pipeline.trace(observations, mask)
        pipeline.pins.restore_everything()
        for mean in means:
            (mean.data if isinstance(mean, torch.Tensor) else mean)[...] += 1
        try:
            return not trees.same(before, pipeline.trace(observations, mask))
        finally:
            pipeline.pins.restore_everything()
    return False


def _refuse_dropped_state(pipeline: Pipeline, output: Any) -> None:
    if pipeline.call.recurrent or not isinstance(output, tuple):
        return
    has_memory = any(isinstance(each, nn.RNNBase | nn.RNNCellBase) for each in pipeline.subject.policy_reach.modules)
    if has_memory and any(leaf.ndim > 1 and leaf.shape[-1] > 1 for _, leaf in trees.leaves(output[1:])):
        raise EvalError(
            f"{pipeline.call.description} seems to return a recurrent state, but has no `state` parameter to take "
            "it back. Pass a function `policy(obs, state) -> (action, state)`; `state` is None at the start."
        )


def _refuse_reshaped_action(pipeline: Pipeline, output: Any, space: Any) -> None:
    """(tanh(mean), Normal) looks like (sample, Normal), but its distribution does not give the action."""
    if not isinstance(space, spaces.Box) or not isinstance(output, tuple):
        return
    position, distribution = next(((at, part) for at, part in enumerate(output) if is_distribution(part)), (0, None))
    if distribution is None:
        return
    pipeline.seed()
    own = [draw(distribution)]
    with suppress(EvalError):
        own.append(greedy(distribution))
    parts = {at: part for at, part in enumerate(output) if getattr(part, "shape", None) == own[0].shape}
    if any(torch.allclose(part, each) for part in parts.values() for each in own):
        return
    for at, part in parts.items():
        may_be_a_value = part.shape[1:] in ((), (1,)) and at > position
        if not may_be_a_value or any(torch.allclose(part, each.tanh()) for each in own):
            raise EvalError(
                f"{pipeline.call.description} returns a distribution, and at position {at} something of the action's "
                "shape that is neither its mode nor its sample. Select the one that acts, as in "
                f"`policy=lambda module: lambda obs: module.actor(obs)[{position}]`."
            )


def _with_actor_group(calls: list[Call], observations: Any) -> list[Call]:
    """Isaac Lab and mjlab give the actor one group of the observation; the others are privileged.

    TorchRL's envs put a plain observation under a key too.
    """
    keys = list(observations.keys()) if isinstance(observations, Mapping) else []
    group = next((name for name in _ACTOR_GROUPS if name in keys), None)
    if set(keys) - _TORCHRL_BOOKKEEPING == {"observation"}:
        group = "observation"
    if group is None:
        return calls

    def on_group(call: Call) -> Call:
        return replace(
            call,
            description=f"{call.description} on the {group!r} group",
            arrange=lambda observations, inputs: call.arrange(observations[group], inputs),
        )

    return [*calls, *map(on_group, calls)]
