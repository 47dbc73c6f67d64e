"""Run a plain `nn.Sequential` without `Module.__call__`, which is a third of a small network's time."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from rl_eval_callback.envs.batch import Actions
from rl_eval_callback.foreign import patched
from rl_eval_callback.policies.pipeline import Pipeline
from rl_eval_callback.policies.signature import BySignature

Stage = Callable[[Any], Any]

_IN_PLACE: dict[type, Stage] = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def take_shortcuts(modules: Iterable[nn.Module], stack: ExitStack) -> bool:
    """Until the stack closes. Says whether there were any."""
    chains = [module for module in modules if type(module) is nn.Sequential and "forward" not in vars(module)]
    for chain in chains:
        stack.enter_context(patched(chain, "forward", partial(_run, _steps(chain))))
    return bool(chains)


def skip_module_calls(pipeline: Pipeline) -> None:
    """Where we call a module ourselves and no hook would run, call its `forward`."""
    for caller, name in ((pipeline.convention, "function"), (pipeline.normalizer, "call")):
        module = getattr(caller, name, None)
        if isinstance(module, nn.Module) and type(module).__call__ is nn.Module.__call__:
            everywhere = nn.modules.module
            hooks = module._forward_hooks, module._forward_pre_hooks
            if not any((*hooks, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks)):
                pipeline.stack.enter_context(patched(caller, name, module.forward))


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
