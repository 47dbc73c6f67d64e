"""Functions, modules, and objects with a method that has a `deterministic` or `greedy` parameter."""

import inspect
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
    switched = [name for name in methods if _has_switch(getattr(policy, name))]
    if "get_action" in switched:
        return policy.get_action
    if callable_itself and (_has_switch(policy) or not switched):
        return policy
    if len(switched) == 1:
        return getattr(policy, switched[0])
    if not switched and hasattr(getattr(policy, "module", None), "get_action"):
        return policy.module.get_action
    children = [name for name, _ in policy.named_children()] if isinstance(policy, nn.Module) else []
    options = switched or [*children, *(name for name in methods if "act" in name or "predict" in name)]
    problem = "has several methods that could act" if switched else "has no `forward` and cannot be called"
    hint = f", such as {' or '.join(map(repr, options))}" if options else ""
    raise EvalError(f"The policy, a {type(policy).__name__}, {problem}. Name what acts in `policy`{hint}.")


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
