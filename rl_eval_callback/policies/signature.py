"""Call a function or a module, filling in the parameters that have well-known names.

The name of an optional parameter only says what to try. `choosing` runs each way to fill it, and checks the result.
"""

import inspect
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import torch

from rl_eval_callback.actor import Step
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.convention import Convention, no_mask
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Policy, is_required, parameters_of
from rl_eval_callback.support.trees import Tree

DETERMINISM_PARAMETERS = ("deterministic", "greedy")
_SAMPLING_PARAMETERS = ("stochastic", "sample", "explore")
_MASK_PARAMETERS = ("action_mask", "action_masks", "mask")
_STATE_PARAMETERS = (
    *("state", "hidden", "hidden_state", "hx", "h", "rnn_state", "lstm_state", "memory", "carry"),
    *("hidden_states", "rnn_states", "lstm_states", "rnn_hxs", "hxs", "h0"),
)


class BySignature(Convention):
    def __init__(
        self, function: Policy, deterministic: bool, state: str | None, mask: str | None, mask_type: torch.dtype | None
    ) -> None:
        """`state` and `mask` name parameters. A `mask_type` of None is the env's own."""
        self.function, self.entered = function, (function,)
        self.parameters = _other_parameters(function)
        self.state_name, self.mask_name, self._mask_type = state, mask, mask_type
        self.recurrent, self.takes_mask = state is not None, mask is not None
        self.keywords: dict[str, Any] = {
            name: deterministic for name in DETERMINISM_PARAMETERS if name in self.parameters
        }
        for name in self.parameters.keys() & _SAMPLING_PARAMETERS:
            if isinstance(self.parameters[name].default, bool):
                self.keywords[name] = not deterministic
        filled = {*self.keywords, state, mask, "episode_start" if state else None}
        for name, parameter in self.parameters.items():
            if is_required(parameter) and name not in filled:
                raise EvalError(
                    f"{name_of(function)} needs an argument {name!r} that we cannot fill. In `policy`, name the "
                    "network itself, a method that takes only the observations, a subclass of `Actor` or, for a "
                    "recurrent policy, a method of the form `policy(obs, state) -> (action, state)`."
                )
        shown = ["obs", *filter(None, (state, mask)), *(f"{name}={value}" for name, value in self.keywords.items())]
        self.description = f"{name_of(function)}({', '.join(shown)})"

    def arrange(self, observations: Tree) -> Tree:
        return self.inputs(observations)

    def act(self, step: Step) -> Any:
        observations, keywords = self.arrange(step.observation), self.keywords
        if self.mask_name is not None:
            keywords = keywords | self._mask(step, self.mask_name)
        if self.state_name is None:
            return self.function(observations, **keywords)
        if "episode_start" in self.parameters:
            keywords = keywords | {"episode_start": self.inputs.place(np.full(step.time.shape, self.state is None))}
        output = self.function(observations, **keywords, **{self.state_name: self.state})
        if not isinstance(output, tuple) or len(output) < 2:
            name = self.state_name
            raise EvalError(f"{name_of(self.function)} takes {name!r}, so it must return (action, {name}).")
        self.state = output[-1]
        return output[0] if len(output) == 2 else output[:-1]

    def _mask(self, step: Step, name: str) -> dict[str, Tree]:
        if step.mask is not None:
            mask = torch.as_tensor(step.mask)
            leaf = self.inputs.place(mask.float())
            if isinstance(leaf, np.ndarray):
                return {name: mask.to(self._mask_type or mask.dtype).numpy(force=True)}
            return {name: mask.to(leaf.device, self._mask_type or mask.dtype)}
        if is_required(self.parameters[name]):
            raise no_mask(name_of(self.function), name)
        return {}


class OnTensorDict(BySignature):
    def arrange(self, observations: Tree) -> Tree:
        placed = self.inputs(observations)
        entries = placed if isinstance(placed, Mapping) else {"obs": placed}
        return trees.to_tensordict(entries, len(trees.first_leaf(placed)))


def calls_of(function: Policy, deterministic: bool, cls: type[BySignature] = BySignature) -> list[Convention]:
    """Each way to fill its parameters, the likeliest first."""
    parameters = _other_parameters(function)

    def options(names: tuple[str, ...]) -> list[str | None]:
        name = next((name for name in names if name in parameters), None)
        if name is None or is_required(parameters[name]):
            return [name]
        return [name, None] if parameters[name].default is None else [None]

    masks = [(name, kind) for name in options(_MASK_PARAMETERS) for kind in _MASK_TYPES[: 3 if name else 1]]
    return [cls(function, deterministic, state, *mask) for state, mask in product(options(_STATE_PARAMETERS), masks)]


_MASK_TYPES = (torch.bool, None, torch.float32)


def takes_tensordict(function: Policy) -> bool | None:
    """Whether the function takes a TensorDict, by its first parameter's name or annotation. None if unclear."""
    first = next(iter(parameters_of(function).values()), None)
    if first is None:
        return None
    if "TensorDict" in str(first.annotation) or first.name in ("tensordict", "td"):
        return True
    return False if "Tensor" in str(first.annotation) else None


def name_of(function: Policy) -> str:
    owner = getattr(function, "__self__", None)
    if owner is not None:
        return f"{type(owner).__name__}.{getattr(function, '__name__', 'forward')}"
    return str(getattr(function, "__name__", type(function).__name__))


def _other_parameters(function: Policy) -> dict[str, inspect.Parameter]:
    bound = getattr(function, "keywords", {})
    return {name: each for name, each in list(parameters_of(function).items())[1:] if name not in bound}
