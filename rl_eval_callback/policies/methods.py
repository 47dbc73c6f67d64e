"""Functions, modules, and objects with a method that has a `deterministic` or `greedy` parameter."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError
from rl_eval_callback.isolation.reach import is_library
from rl_eval_callback.policies import flat_tensordict
from rl_eval_callback.policies.call import DETERMINISM_PARAMETERS, Call, call_by_signature, signature_of
from rl_eval_callback.policies.inputs import Inputs, has_forward

_ACTS = re.compile(r"(^|_)(act|actions?|predict|infer|inference)($|_)")
"""A method such as `collect(steps, deterministic)` must not be tried: it would run training's env."""


def calls(policy: Any, deterministic: bool) -> list[Call]:
    function = acting_function(policy)
    plain = call_by_signature(function, deterministic)
    annotation = next((_kind_of(parameter) for parameter in signature_of(function)), "")
    if getattr(function, "__name__", "") != "get_action":
        return [replace(plain, arrange=_as_tensordict)] if "TensorDict" in annotation else [plain]
    owner = getattr(function, "__self__", policy)
    flat = flat_tensordict.call(plain, owner)
    if flat_tensordict.has_groups(owner):
        return [flat]
    if "TensorDict" in annotation:
        return [flat, replace(plain, arrange=_as_tensordict)]
    return [plain] if "Tensor" in annotation else [plain, flat]


def acting_function(policy: Any) -> Any:
    callable_itself = has_forward(policy) if isinstance(policy, nn.Module) else callable(policy)
    if isinstance(policy, type):
        raise EvalError(f"The policy is the class {policy.__name__}. Pass an instance of it.")
    methods = _own_methods(policy)
    switched = [name for name in methods if _ACTS.search(name) and _has_switch(getattr(policy, name))]
    if "get_action" in switched:
        return policy.get_action
    if callable_itself and (_has_switch(policy) or not switched):
        return policy
    if len(switched) == 1:
        return getattr(policy, switched[0])
    if not switched and hasattr(getattr(policy, "module", None), "get_action"):
        return policy.module.get_action
    problem = "has several methods that could act" if switched else "has no `forward` and cannot be called"
    options = " or ".join(map(repr, switched or _acting_parts(policy)))
    hint = f": add {options} to its path" if options else ""
    raise EvalError(f"The policy ({type(policy).__name__}) {problem}. Name what acts in `policy`{hint}.")


def _acting_parts(policy: Any) -> list[str]:
    """Paths to the networks that may be the actor; failing those, to the methods."""
    parts = []
    for name, child in policy.named_children() if isinstance(policy, nn.Module) else ():
        if not re.search("critic|value|target|^qf|^vf", name):
            acts = has_forward(child) or hasattr(child, "get_action")
            parts += [name] if acts else [f"{name}.{part}" for part in _acting_parts(child)]
    return parts or [name for name in _own_methods(policy) if _ACTS.search(name)]


def _kind_of(parameter: inspect.Parameter) -> str:
    return "TensorDict" if parameter.name in ("tensordict", "td") else str(parameter.annotation)


def _own_methods(policy: Any) -> list[str]:
    names = {
        name
        for base in type(policy).__mro__
        if not is_library(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and not name.startswith("_") and name != "forward"
    }
    return sorted(names)


def _has_switch(function: Any) -> bool:
    return any(parameter.name in DETERMINISM_PARAMETERS for parameter in signature_of(function)[1:])


def _as_tensordict(observations: Any, inputs: Inputs) -> Any:
    placed = inputs.normalized(observations)
    return trees.to_tensordict(
        placed if isinstance(placed, Mapping) else {"obs": placed}, len(trees.first_leaf(placed))
    )
