"""The ways in which a policy might act: its `forward`, or one of its methods. Running them decides."""

import re
from contextlib import suppress
from operator import attrgetter
from types import FunctionType
from typing import NamedTuple

from torch import nn

from rl_eval_callback.actor import Actor
from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.convention import Convention, ExplicitActor
from rl_eval_callback.policies.signature import (
    DETERMINISM_PARAMETERS,
    BySignature,
    OnTensorDict,
    calls_of,
    takes_tensordict,
)
from rl_eval_callback.support.foreign import Policy, has_forward, is_library, parameters_of
from rl_eval_callback.support.libraries import integrations

ACTING_METHODS = ("select_action", "predict", "get_action", "act")
_ACTS = re.compile(r"(^|_)(act|actions?|predict|infer|inference)($|_)")
"""The names of methods that may be tried. One such as `collect(steps, deterministic)` would run training's env."""


class Way(NamedTuple):
    conventions: list[Convention]
    """The ways to call one function, in the order to try them."""
    guessed: bool = False
    """Whether it is a method that only its name suggests."""
    part: str = ""
    """The path to it within a policy that cannot be called. It is tried only to tell the user what to name."""


def ways_to_act(policy: Policy, deterministic: bool) -> list[Way]:
    if isinstance(policy, type):
        raise EvalError(f"The policy is the class {policy.__name__}. Pass an instance of it.")
    owner = getattr(policy, "__self__", None) if getattr(policy, "__name__", None) == "act" else policy
    if isinstance(owner, Actor):
        return [Way([ExplicitActor(owner)])]
    if known := _known_conventions(policy, deterministic):
        return [Way(known)]
    if (function := _with_determinism_parameter(policy)) is not None:
        return [Way(_conventions(function, deterministic))]
    ways = []
    for name in filter(_own_methods(policy).__contains__, ACTING_METHODS):
        with suppress(EvalError):  # It needs arguments that we cannot fill.
            ways.append(Way(_conventions(getattr(policy, name), deterministic), guessed=True))
    if _is_callable(policy):
        try:
            ways.append(Way(_conventions(policy, deterministic)))
        except EvalError:
            if not ways:
                raise
    return ways or _ways_of_parts(policy, deterministic)


def _ways_of_parts(policy: Policy, deterministic: bool) -> list[Way]:
    ways = []
    for path in _acting_parts(policy):
        part = attrgetter(path)(policy)
        with suppress(EvalError):  # It needs arguments that we cannot fill.
            is_method = not isinstance(part, nn.Module)
            ways += [Way(way.conventions, is_method, path) for way in ways_to_act(part, deterministic)]
    if not ways:
        raise not_callable(policy, [])
    return ways


def not_callable(policy: Policy, paths: list[str]) -> EvalError:
    return _unclear(policy, "has no `forward` and cannot be called", paths)


def _known_conventions(policy: Policy, deterministic: bool) -> list[Convention]:
    return next(filter(None, (each.conventions(policy, deterministic) for each in integrations())), [])


def _conventions(function: Policy, deterministic: bool) -> list[Convention]:
    cls = OnTensorDict if takes_tensordict(function) else BySignature
    return _known_conventions(function, deterministic) or calls_of(function, deterministic, cls)


def _with_determinism_parameter(policy: Policy) -> Policy | None:
    """The acting function that has a parameter such as `deterministic`, or None. No other way is then tried."""
    methods = [name for name in _own_methods(policy) if _ACTS.search(name) and _has_switch(getattr(policy, name))]
    if "get_action" in methods:
        return policy.get_action
    if _is_callable(policy) and _has_switch(policy):
        return policy
    if len(methods) > 1:
        raise _unclear(policy, "has several methods that could act", methods)
    if methods:
        return getattr(policy, methods[0])
    return None if _is_callable(policy) else getattr(getattr(policy, "module", None), "get_action", None)


def _is_callable(policy: Policy) -> bool:
    return has_forward(policy) if isinstance(policy, nn.Module) else callable(policy)


def _unclear(policy: Policy, problem: str, paths: list[str]) -> EvalError:
    hint = "the network itself, or a method that takes only the observations"
    if paths:
        hint = f"add {' or '.join(map(repr, paths))} to its path"
    return EvalError(f"The policy ({type(policy).__name__}) {problem}. Name what acts in `policy`: {hint}.")


def _acting_parts(policy: Policy) -> list[str]:
    """Paths to the methods that may act, and to the networks that may be the actor."""
    parts = [name for name in _own_methods(policy) if _ACTS.search(name) and parameters_of(getattr(policy, name))]
    children = policy.named_children() if isinstance(policy, nn.Module) else ()
    for name, child in children:
        if not re.search("critic|value|target|^qf|^vf", name):
            acts = has_forward(child) or any(method in _own_methods(child) for method in ACTING_METHODS)
            parts += [name] if acts else [f"{name}.{part}" for part in _acting_parts(child)]
    return parts


def _own_methods(policy: Policy) -> list[str]:
    names = {
        name
        for base in type(policy).__mro__
        if not is_library(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and not name.startswith("_") and name != "forward"
    }
    return sorted(names)


def _has_switch(function: Policy) -> bool:
    return any(name in DETERMINISM_PARAMETERS for name in list(parameters_of(function))[1:])
