"""Run a plain `nn.Sequential` without `Module.__call__`, which is a third of a small network's time.

The same kernels run on the same tensors, so the bits do not change.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from rl_eval_callback.foreign import patched

Step = Callable[[Any], Any]

_IN_PLACE: dict[type, Step] = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def take_shortcuts(modules: Iterable[nn.Module], stack: ExitStack) -> bool:
    """Until the stack closes. Says whether there were any."""
    chains = [module for module in modules if type(module) is nn.Sequential and "forward" not in vars(module)]
    for chain in chains:
        stack.enter_context(patched(chain, "forward", partial(_run, _steps(chain))))
    return bool(chains)


def _steps(chain: nn.Sequential) -> list[Step]:
    steps: list[Step] = []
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


def _run(steps: list[Step], input: Any) -> Any:
    for step in steps:
        input = step(input)
    return input
