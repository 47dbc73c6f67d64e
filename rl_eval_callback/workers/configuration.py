"""The globals, class attributes and environment variables that a policy or an env reads, as they are at run time."""

import os
import sys
from collections.abc import Iterable, Iterator
from enum import EnumType
from types import FunctionType, ModuleType

import gymnasium as gym
import torch
from torch import nn

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.support.foreign import has_library_class, is_a, is_config, is_env, is_users, is_users_function
from rl_eval_callback.support.trees import ARRAYS
from rl_eval_callback.support.walking.code import DEFAULTS, mentioned_in, texts_in
from rl_eval_callback.support.walking.holders import View
from rl_eval_callback.support.walking.pruning import is_light
from rl_eval_callback.support.walking.reach import Reach, Variable
from rl_eval_callback.workers.bytecode import attributes_stored_in, written_in
from rl_eval_callback.workers.contents import Comparer
from rl_eval_callback.workers.environment import changed_variables
from rl_eval_callback.workers.globals import Globals, Home, code_digest, function_in

_ENV_METHODS = (
    *("__init__", "__post_init__", "reset", "step", "render", "close", "action_masks"),
    *("observation", "action", "reward", "observations", "actions", "rewards"),
)


def policy_globals(reach: Reach) -> Globals:
    """Its data is pickled along with the policy, which may hold the same objects."""
    values, code = {}, {}
    for variable, home, value in _at_home(reach.variables()):
        if function_in(value) is None and not isinstance(value, type):
            if _is_state(variable, value):
                values[home] = value
        elif is_users(variable.module) or _may_be_set_by_the_user(value):
            code[home] = value
    found = Globals(values, variables=changed_variables(reach.functions), late_imports=_users_modules(values | code))
    found.add_settings(code)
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
        values = {
            home: value
            for variable, home, value in _at_home(filter(self._is_setting, self._variables))
            if is_users(variable.module) or _may_be_set_by_the_user(value)
        }
        variables = changed_variables(self.reach.functions)
        found = Globals(variables=variables, late_imports=_users_modules(values), comparer=self._comparer)
        found.add_settings(values)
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
        for variable in self._variables:
            self._written |= {("entry", name) for name in _set_by_its_methods(variable.read(), self.reach)}
        self._read = factories.names | _read_from_others(self.reach)
        self._watched = list(filter(_is_worth_watching, self._variables))
        self._comparer = Comparer(frozenset(name for kind, name in self._written if kind == "entry"), self.reach.names)

    def _arguments(self) -> list[object]:
        return [(each.factory, each.settings.env_kwargs, each.settings.reset_options) for each in self._sources]

    def _is_setting(self, variable: Variable) -> bool:
        kinds = ("entry", "container") if isinstance(variable.owner, type) else ("variable",)
        is_written = any((kind, variable.name) in self._written for kind in kinds)
        return not is_written or _is_plain_config(variable.read())  # One that is made at its first use counts too.

    def _fingerprint(self) -> object:
        comparer = Comparer({name for _, name in self._written}, self._read, enters_machinery=True)
        values = [each.read() for each in self._watched if self._is_setting(each)]
        return (
            comparer.contents([self._arguments(), values, [gym.registry.get(name) for name in self._ids]]),
            list(map(code_digest, values)),
            changed_variables(self.reach.functions),
            os.getcwd(),
        )


def _users_modules(homes: Iterable[Home]) -> set[str]:
    return set(filter(is_users, {home[0] for home in homes}))


def _at_home(variables: Iterable[Variable]) -> Iterator[tuple[Variable, Home, object]]:
    for variable in variables:
        if (home := _home(variable)) is not None and not isinstance(value := variable.read(), ModuleType):
            yield variable, home, value


def _home(variable: Variable) -> Home | None:
    """None for what travels with the code: a closure, and all that the script defines."""
    owner, name, _ = variable
    is_closure = isinstance(owner, FunctionType) and not (name == DEFAULTS and is_users(variable.module))
    if is_closure or isinstance(owner, EnumType) or variable.module == "__main__":
        return None
    path = [] if isinstance(owner, dict) else getattr(owner, "__qualname__", "<locals>").split(".")
    return None if "<locals>" in path else (variable.module, *path, name)


def _read_from_others(reach: Reach) -> set[str]:
    """The attributes that the user's env may read in a module that it holds. Its own `self.model` is not one."""
    modules = (type(each) for each in reach.modules if is_a(each, "LightningModule"))
    methods = {id(member) for cls in modules for base in cls.__mro__ for member in vars(base).values()}
    functions = [each for each in reach.functions if id(each) not in methods]
    named = {name for each in functions if is_users_function(each) for name in mentioned_in(each.__code__)}
    return named.difference(*(attributes_stored_in(each.__code__) for each in functions))


def _set_by_its_methods(value: object, reach: Reach) -> set[str]:
    """As `ready` is, where the env calls `SIMULATOR.start()`."""
    if has_library_class(value) or is_env(value) or is_a(value, "Module"):
        return set()
    members = (member for base in type(value).__mro__ for member in vars(base).items())
    called = (each for name, each in members if type(each) is FunctionType and each in reach and "init__" not in name)
    return {name for method in called for name in attributes_stored_in(method.__code__)}


def _is_plain_config(value: object) -> bool:
    return is_config(value) and Comparer().contents(value) is not None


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
