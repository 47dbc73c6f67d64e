"""Spare a small policy the overhead around its arithmetic. `Module.__call__` alone is a third of its time."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.signature import BySignature
from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import patched

Stage = Callable[[Any], Any]

_IN_PLACE: dict[type, Stage] = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def take_shortcuts(trials: Trials) -> None:
    """They last for the evaluation."""
    pipeline, step = trials.pipeline, trials.step
    _unroll_chains(trials)
    _skip_module_calls(pipeline)
    arrays = pipeline.reading.read_arrays
    if arrays and not pipeline.reader.unbatched and isinstance(trees.first_leaf(step.observation), np.ndarray):
        pipeline.reading = replace(pipeline.reading, read=arrays)


def straight_call(pipeline: Pipeline) -> Callable[[Any], Actions]:
    """For a function of the observations alone: the pipeline's stages, one straight after another."""
    convention, inputs = pipeline.convention, pipeline.convention.inputs
    is_plain = type(convention) is BySignature and not convention.recurrent and not convention.takes_mask
    if not is_plain or pipeline.pinned or pipeline.reader.unbatched or inputs.length or inputs.group:
        return pipeline.act
    assert isinstance(convention, BySignature)
    function = partial(convention.function, **convention.keywords) if convention.keywords else convention.function
    stages = [each for each in (inputs.statistics, inputs.normalizer, inputs.place) if each is not None]
    return partial(_run, [attrgetter("observation"), *stages, function, pipeline.reading.read])


def _unroll_chains(trials: Trials) -> None:
    """Only if that changes nothing: a policy may hook or swap its layers as it runs."""
    modules = dict.fromkeys(module for module, _ in trials.first.trace.calls)
    chains = [module for module in modules if type(module) is nn.Sequential and "forward" not in vars(module)]
    if not chains:
        return
    with ExitStack() as unrolled, suppress(Exception):
        for chain in chains:
            unrolled.enter_context(patched(chain, "forward", partial(_run, _steps(chain))))
        trials.journal.disclaim()
        if trees.same(trials.first.actions, trials.fresh().actions):
            trials.pipeline.stack.enter_context(unrolled.pop_all())


def _skip_module_calls(pipeline: Pipeline) -> None:
    """Where we call a module ourselves and no hook would run, call its `forward`."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return
    for caller, name in ((pipeline.convention, "function"), (pipeline.normalizer, "call")):
        module = getattr(caller, name, None)
        if isinstance(module, nn.Module) and type(module).__call__ is nn.Module.__call__:
            if module._forward_hooks or module._forward_pre_hooks:
                continue
            pipeline.stack.enter_context(patched(caller, name, module.forward))


def _steps(chain: nn.Sequential) -> list[Stage]:
    steps: list[Stage] = []
    after_linear = False
    for layer in chain:
        cls = None if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer) else type(layer)
        is_linear = cls is nn.Linear and layer._parameters.keys() == {"weight", "bias"}
        if is_linear:
            steps.append(partial(_linear, layer._parameters))
        else:  # Only a linear layer's output is known to be ours to overwrite.
            steps.append(_IN_PLACE[cls] if after_linear and cls in _IN_PLACE else layer)
        after_linear = is_linear
    return steps


def _linear(parameters: dict[str, Any], values: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(values, parameters["weight"], parameters["bias"])


def _run(steps: list[Stage], input: Any) -> Any:
    for step in steps:
        input = step(input)
    return input
