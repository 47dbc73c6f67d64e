"""Which attributes an env's `step` or `reset` may use, going by the names in its code. A computed name is missed."""

from collections import defaultdict
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym

from rl_eval_callback.envs.description import describe_with_values
from rl_eval_callback.support import entries
from rl_eval_callback.support.foreign import Env, is_library
from rl_eval_callback.support.walking.code import mentioned_in, names_in


def names_reached(env: Env, method: str) -> set[str]:
    """The names in all code that this method of the env's layers may lead to."""
    _, values = describe_with_values(env)
    members = defaultdict(list)
    for kind in {base for value in values for base in type(value).__mro__}:
        if issubclass(kind, gym.Env) or not is_library(kind.__module__):
            for name, member in vars(kind).items():
                members[name].append(member)
    waiting: list[Any] = [*members[method], *members["__call__"], *values]
    names: set[str] = set()
    seen: set[FunctionType] = set()
    while waiting:
        each = waiting.pop()
        if issubclass(type(each), property):
            waiting.append(each.fget)
        elif issubclass(type(each), MethodType | staticmethod | classmethod):
            waiting.append(each.__func__)
        elif type(each) is FunctionType and each not in seen:
            seen.add(each)
            is_own = not is_library(each.__globals__.get("__name__"))
            mentioned = (mentioned_in if is_own else names_in)(each.__code__)  # A library's texts are only labels.
            names |= mentioned.union(each.__code__.co_freevars)
            waiting += [member for name in mentioned for member in members[name]]
            waiting += (entries.plain_parts(each) or {}).values()  # Such as what a decorator wraps.
            if is_own:
                found = list(map(each.__globals__.get, mentioned))
                holders = [vars(one) for one in found if issubclass(type(one), ModuleType | type)]
                waiting += [*found, *(holder.get(name) for holder in holders for name in mentioned)]
    return names
