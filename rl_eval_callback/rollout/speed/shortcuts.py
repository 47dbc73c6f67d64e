"""Spare a small policy the overhead around its arithmetic."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.rollout.speed.comparing import weights_of
from rl_eval_callback.support import trees

Layer = Callable[[Any], Any]

_MOST_WEIGHTS = 100_000
"""The most weights of the policy for each unrolled layer. With more, the call that checks it costs what it gains."""
_IN_PLACE: dict[type, Layer] = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def with_shortcuts(trials: Trials) -> Trials:
    """The trials of a plan with less overhead, which gives the same bits."""
    plan, step = trials.plan, trials.step
    _unroll_chains(trials)
    reading = plan.reading
    if reading.read_arrays and not plan.reader.unbatched and isinstance(trees.first_leaf(step.observation), np.ndarray):
        reading = replace(reading, read=reading.read_arrays)
    return trials.revised(trials.first, reading=reading)


def _unroll_chains(trials: Trials) -> None:
    """Call the layers of each `nn.Sequential` directly, unless a trial shows that this changes the actions."""
    own = (each for each in trials.first.trace.modules if trials.copy.original_of(each) is not each)
    chains = [module for module in own if type(module) is nn.Sequential and "forward" not in vars(module)]
    if not chains or sum(map(torch.numel, weights_of(trials))) > _MOST_WEIGHTS * sum(map(len, chains)):
        return

    def keep_forwards() -> None:
        trials.journal.keep(place for place in trials.journal.changes() if place.key == "forward")

    for chain in chains:
        vars(chain)["forward"] = partial(_run, list(chain), _steps(chain))
    keep_forwards()
    with suppress(Exception):
        if trees.same(trials.first.actions, trials.call_fresh().actions):
            return
    for chain in chains:
        del vars(chain)["forward"]
    keep_forwards()


def _steps(chain: nn.Sequential) -> list[Layer]:
    steps: list[Layer] = []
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


def _run(layers: list[Layer], steps: list[Layer], input: Any) -> Any:
    # Whoever listens to all modules must hear each layer, as the comparison of batch sizes does.
    for step in layers if nn.modules.module._global_forward_hooks else steps:
        input = step(input)
    return input
