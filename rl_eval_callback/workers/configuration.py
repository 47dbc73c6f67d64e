"""The globals, class attributes and environment variables that a policy or an env reads, as they are at run time."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import EnumType
from types import FunctionType, ModuleType

import gymnasium as gym
import torch
from torch import nn

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.foreign import is_users, is_users_function
from rl_eval_callback.isolation.holders import View
from rl_eval_callback.trees import ARRAYS
from rl_eval_callback.workers import pickling
from rl_eval_callback.workers.bytecode import texts_in, written_in
from rl_eval_callback.workers.contents import Comparer, is_config
from rl_eval_callback.workers.environment import changed_variables
from rl_eval_callback.workers.globals import (
    DEFAULTS,
    Globals,
    Home,
    Setting,
    code_digest,
    function_in,
    is_compiled_as_written,
)
from rl_eval_callback.workers.pruning import is_light
from rl_eval_callback.workers.reach import Reach, Variable

_ENV_METHODS = (
    *("__init__", "__post_init__", "reset", "step", "render", "close", "action_masks"),
    *("observation", "action", "reward", "observations", "actions", "rewards"),
)


def policy_globals(reach: Reach) -> Globals:
    """Its data is pickled along with the policy, which may hold the same objects."""
    found = Globals(variables=changed_variables(reach.functions))
    for variable in reach.variables():
        if (home := _home(variable)) is None or isinstance(value := variable.read(), ModuleType):
            continue
        if function_in(value) is not None or isinstance(value, type):
            if is_users(home[0]) or _may_be_set_by_the_user(value):
                found.values[home] = _setting(home, value, found.comparer)
        elif _is_state(variable, value):
            found.values[home] = value
    found.late_imports = _users_modules(found)
    return found


def _is_state(variable: Variable, value: object) -> bool:
    """An installed package's heavy globals are its machinery, which the worker's own import makes again."""
    if is_light(value) or is_config(value) or isinstance(value, nn.Module | torch.Tensor):
        return True
    if not is_users(variable.module):
        return False
    return not isinstance(variable.owner, type) or Comparer().contents(value) is not None


class EnvConfiguration:
    """What the envs' code reads and does not write. A simulator's "already started" is no part of it."""

    def __init__(self, sources: Iterable[EnvSource]) -> None:
        self._sources = list(sources)
        self._survey()
        self._last = self._fingerprint()

    def current(self) -> Globals:
        found = Globals(variables=changed_variables(self.reach.functions), comparer=self._comparer, is_for_good=True)
        for variable in filter(self._is_setting, self._variables):
            if (home := _home(variable)) is None or isinstance(value := variable.read(), ModuleType):
                continue
            if is_users(home[0]) or _may_be_set_by_the_user(value):
                found.values[home] = _setting(home, value, self._comparer)
        found.late_imports = _users_modules(found)
        return found

    def has_changed(self) -> bool:
        """Since this was last asked."""
        if self._fingerprint() == self._last:
            return False
        self._survey()  # A new value may lead to other code.
        self._last = self._fingerprint()
        return True

    def _survey(self) -> None:
        factories = Reach({"": [(source.factory, source.settings.env_kwargs) for source in self._sources]}, ())
        texts = _texts_of(factories, self._sources)
        self._ids = sorted({text.rpartition(":")[2] for text in texts} & gym.registry.keys())
        specs = [*(source.spec for source in self._sources), *map(gym.registry.get, self._ids)]
        roots = self._arguments(), [_entry_point(spec) for spec in specs if spec is not None]
        self.reach = Reach({"": roots}, _ENV_METHODS)
        self._written = {write for function in self.reach.functions for write in written_in(function.__code__)}
        self._variables = self.reach.variables()
        self._watched = list(filter(_is_worth_watching, self._variables))
        self._comparer = Comparer(frozenset(name for kind, name in self._written if kind == "entry"))

    def _arguments(self) -> list[object]:
        return [(each.factory, each.settings.env_kwargs, each.settings.reset_options) for each in self._sources]

    def _is_setting(self, variable: Variable) -> bool:
        kinds = ("entry", "container") if isinstance(variable.owner, type) else ("variable",)
        is_written = any((kind, variable.name) in self._written for kind in kinds)
        return not is_written or is_config(variable.read())  # One that is made at its first use is still a config.

    def _fingerprint(self) -> object:
        comparer = Comparer({name for _, name in self._written}, self.reach.names)
        values = [each.read() for each in self._watched if self._is_setting(each)]
        return (
            comparer.contents([self._arguments(), values, [gym.registry.get(name) for name in self._ids]]),
            list(map(code_digest, values)),
            changed_variables(self.reach.functions),
            os.getcwd(),
        )


def _users_modules(found: Globals) -> set[str]:
    return set(filter(is_users, {home[0] for home in found.values}))


def _home(variable: Variable) -> Home | None:
    """None for what travels with the code: a closure, and all that the script defines."""
    owner, name, _ = variable
    is_closure = isinstance(owner, FunctionType) and not (name == DEFAULTS and is_users(variable.module))
    if is_closure or isinstance(owner, EnumType) or variable.module == "__main__":
        return None
    path = [] if isinstance(owner, dict) else owner.__qualname__.split(".")
    return None if "<locals>" in path else (variable.module, *path, name)


def _setting(home: Home, value: object, comparer: Comparer) -> Setting:
    function, code = function_in(value), None
    if function is not None and _is_importable(function):
        code = code_digest(function) if is_compiled_as_written(function.__module__) else None
        if home == (function.__module__, *function.__qualname__.split(".")):  # Its name would bring nothing new.
            return Setting(None, None, code)
    contents, pickled = comparer.contents(value), None
    with suppress(Exception):  # That matters only if the worker's own differs.
        pickled = None if contents is None else pickling.dumps(value)
    return Setting(contents, pickled, code)


def _may_be_set_by_the_user(value: object) -> bool:
    """In an installed package, whose caches and registries are best left as each process has made them."""
    if (function := function_in(value)) is not None:
        return is_users_function(function)
    if isinstance(value, list | tuple):
        return all(map(is_light, value))
    return is_light(value) or is_config(value) or isinstance(value, ARRAYS)


def _is_worth_watching(variable: Variable) -> bool:
    """An installed package's code and registries are too much to read again at each evaluation."""
    return is_users(variable.module) or is_light(variable.read(), depth=2) or is_config(variable.read())


def _is_importable(function: FunctionType) -> bool:
    return function.__module__ != "__main__" and "<" not in function.__qualname__


def _texts_of(reach: Reach, sources: list[EnvSource]) -> set[str]:
    """Among them are the ids that a factory makes."""
    tables = (holder.contents.copy() for holder in reach.holders if isinstance(holder.contents, dict | View))
    values = [each for table in tables for each in table.values()]
    for factory in (source.factory for source in sources):
        values += [*getattr(factory, "args", ()), *getattr(factory, "keywords", {}).values()]
    texts = {text for function in reach.functions for text in texts_in(function.__code__)}
    return texts | {each for each in values if type(each) is str}


def _entry_point(spec: gym.envs.registration.EnvSpec) -> object:
    if not isinstance(spec.entry_point, str):
        return spec.entry_point
    module, _, name = spec.entry_point.partition(":")
    # Only an imported module can hold run-time settings, so do not import it.
    return getattr(sys.modules.get(module), name, None)
