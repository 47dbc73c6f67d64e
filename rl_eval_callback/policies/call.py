"""One way of calling a policy, and the way that a plain signature describes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.inputs import Inputs, parameters_of

DETERMINISM_PARAMETERS = ("deterministic", "greedy")
_SAMPLING_PARAMETERS = ("stochastic", "sample", "explore")
_MASK_PARAMETERS = ("action_mask", "action_masks", "mask")
_STATE_PARAMETERS = ("state", "hidden", "hidden_state", "hx", "h", "rnn_state", "lstm_state", "memory", "carry")


def _normalized(observations: Any, inputs: Inputs) -> Any:
    return inputs.normalized(observations)


@dataclass(frozen=True)
class Call:
    """`run(input, state, mask)` gives (output, state).

    `state` is None at the start of a round. A recurrent policy is played in rounds, so that no convention has to
    blank single rows. `run` must give the same result when it is repeated with the same arguments.
    """

    description: str
    run: Callable[[Any, Any, Any], tuple[Any, Any]]
    arrange: Callable[[Any, Inputs], Any] = _normalized
    recurrent: bool = False
    takes_mask: bool = False
    enters: tuple[Any, ...] = ()
    """The user's functions and modules that `run` calls. What they cannot reach is neither watched nor copied."""


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if owner is not None:
        return f"{type(owner).__name__}.{getattr(function, '__name__', 'forward')}"
    return str(getattr(function, "__name__", type(function).__name__))


def no_mask(policy_name: str, parameter: str) -> EvalError:
    return EvalError(
        f"{policy_name} needs {parameter!r}, but the env has neither info['action_mask'] nor an `action_masks()` "
        "method."
    )


def signature_of(function: Any) -> list[inspect.Parameter]:
    return list(parameters_of(function.forward if isinstance(function, nn.Module) else function).values())


def call_by_signature(function: Any, deterministic: bool) -> Call:
    """Fill in the parameters that have well-known names."""
    bound = getattr(function, "keywords", {})
    extra = {each.name: each for each in signature_of(function)[1:] if each.name not in bound}
    fixed = {name: deterministic for name in DETERMINISM_PARAMETERS if name in extra}
    fixed |= {name: not deterministic for name in _SAMPLING_PARAMETERS if _is_switch(extra.get(name))}
    mask_name = next((name for name in _MASK_PARAMETERS if name in extra), None)
    state_name = next((name for name in _STATE_PARAMETERS if name in extra), None)
    filled = {*fixed, mask_name, state_name, "episode_start" if state_name else None}
    for name, parameter in extra.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in filled and parameter.default is parameter.empty and not variadic:
            raise EvalError(
                f"{name_of(function)} needs an argument {name!r} that we cannot fill. Name the network itself in "
                "`policy`, or pass a function of the "
                "observations alone, or `policy(obs, state) -> (action, state)` for a recurrent policy."
            )
    shown = ["obs", *filter(None, (state_name, mask_name)), *(f"{name}={value}" for name, value in fixed.items())]
    description = f"{name_of(function)}({', '.join(shown)})"
    if mask_name is None and state_name is None:
        fixed_call = partial(function, **fixed) if fixed else function
        return Call(description, lambda observations, state, mask: (fixed_call(observations), None), enters=(function,))

    def run(observations: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        keywords: dict[str, Any] = dict(fixed)
        if mask_name and mask is not None:
            keywords[mask_name] = mask
        elif mask_name and extra[mask_name].default is inspect.Parameter.empty:
            raise no_mask(name_of(function), mask_name)
        if state_name is None:
            return function(observations, **keywords), None
        if "episode_start" in extra:
            keywords["episode_start"] = _starts(observations, state is None)
        output = function(observations, **keywords, **{state_name: state})
        if not isinstance(output, tuple) or len(output) < 2:
            raise EvalError(f"{name_of(function)} takes {state_name!r}, so it must return (action, {state_name}).")
        return output[0] if len(output) == 2 else output[:-1], output[-1]

    return Call(
        description, run, recurrent=state_name is not None, takes_mask=mask_name is not None, enters=(function,)
    )


def _is_switch(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and isinstance(parameter.default, bool)


def _starts(observations: Any, starting: bool) -> Any:
    leaf = trees.first_leaf(observations)
    if isinstance(leaf, torch.Tensor):
        return torch.full((len(leaf),), starting, device=leaf.device)
    return torch.full((len(leaf),), starting).numpy()
