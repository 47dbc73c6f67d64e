"""The globals, class attributes and environment variables that a policy or an env reads, as they are at run time."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import EnumType
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from rl_eval_callback.envs.source import EnvSource
from rl_eval_callback.support.entries import Entries, Path, Watch
from rl_eval_callback.support.foreign import is_a, is_config, is_users, is_users_function
from rl_eval_callback.support.trees import ARRAYS
from rl_eval_callback.support.walking.code import DEFAULTS, mentioned_in, names_in, texts_in
from rl_eval_callback.support.walking.holders import View
from rl_eval_callback.support.walking.pruning import is_light
from rl_eval_callback.support.walking.reach import Reach, Variable
from rl_eval_callback.workers.environment import collect_changed_variables, variables_named_in
from rl_eval_callback.workers.globals import Globals, Home, code_digest, function_in, value_at
from rl_eval_callback.workers.reading import Reader
from rl_eval_callback.workers.watched import CLOSURE, Change, Watched, arguments_of, variable_of

_ENV_METHODS = (
    *("__init__", "__post_init__", "reset", "step", "render", "close", "action_masks"),
    *("observation", "action", "reward", "observations", "actions", "rewards"),
)


def policy_globals(reach: Reach) -> Globals:
    """The globals that a policy reads. Their data is pickled along with the policy, which may hold the same objects."""
    values, code = {}, {}
    for variable, home, value in _at_home(reach.variables()):
        if function_in(value) is None and not isinstance(value, type):
            if _is_state(variable, value):
                values[home] = value
        elif is_users(variable.module) or _may_be_set_by_the_user(value):
            code[home] = value
    names = variables_named_in(reach.functions, [each.read() for each in reach.variables()])
    variables = {name: text for name, text in collect_changed_variables().items() if name in names} if names else {}
    found = Globals(values, variables=variables, late_imports=_users_modules(values | code))
    found.add_settings(code)
    return found


def _is_state(variable: Variable, value: object) -> bool:
    """Whether a variable's value must be sent.

    A worker's own import makes an installed package's heavy globals again.
    """
    if is_light(value) or is_config(value) or isinstance(value, nn.Module | torch.Tensor):
        return True
    if not is_users(variable.module):
        return False
    return not isinstance(variable.owner, type) or Reader().is_plain(value)


class EnvConfiguration:
    """What the envs' code names, and whether it has changed. What the envs themselves write there is no setting."""

    def __init__(self, sources: Iterable[EnvSource]) -> None:
        self._sources = list(sources)
        self._survey()
        self.entries = self._read()
        self._watch = Watch(self.entries)

    def update(self) -> Change:
        """Take in what has changed since the last call, and say what that means for kept envs."""
        entries = self._read()
        change = Change.of(self._watch.foreign(self._watch.changed(entries)))
        if change is not Change.NONE:
            self._survey()  # A new value may lead to other code.
            entries = self._read()
        self.entries = entries
        self._watch.restart(entries)
        return change

    def note_own_changes(self) -> None:
        """Note what the envs have changed themselves, after they have played in this process."""
        self._watch.note_own(self._read())

    def current(self) -> Globals:
        """The globals that the envs read, with their values now."""
        values = {
            home: value
            for variable, home, value in _at_home(self._variables)
            if is_users(variable.module) or _may_be_set_by_the_user(value)
        }
        reader = Reader(self.reach.names)
        found = Globals(variables=collect_changed_variables(), late_imports=_users_modules(values), reader=reader)
        found.add_settings(values)
        return found

    def watched_in_worker(self) -> Watched:
        """How a worker finds each watched variable: in its module, or in the class or function that is sent with it."""
        travellers = [each for each in self.reach.functions if _travels_whole(each)]
        getters: dict[Path, Callable[[], object]] = {}
        for root, (owner, name, _) in self._watched.items():
            namers = (each for each in travellers if each.__globals__ is owner and name in names_in(each.__code__))
            carrier = next(namers, None) if isinstance(owner, dict) else owner
            if carrier is not None and _travels_whole(carrier):
                getters[root] = partial(variable_of, carrier, name)
            elif isinstance(root[0], tuple):
                getters[root] = partial(value_at, root[0])
        return Watched(getters, self._reader)

    def _survey(self) -> None:
        factories = Reach({"": [(source.factory, source.settings.env_kwargs) for source in self._sources]}, ())
        texts = _texts_of(factories, self._sources)
        self._ids = sorted({text.rpartition(":")[2] for text in texts} & gym.registry.keys())
        specs = [*(source.spec for source in self._sources), *map(gym.registry.get, self._ids)]
        entry_points = [_entry_point(spec) for spec in specs if spec is not None]
        self.reach = Reach({"": (arguments_of(self._sources), entry_points)}, _ENV_METHODS)
        self._variables = self.reach.variables()
        watched = [each for each in self._variables if _is_worth_watching(each)]
        self._watched = {_root_of(each, watched): each for each in watched}
        self._variable_names = variables_named_in(self.reach.functions)
        named = _named_by_env_code(self.reach)
        self._reader = Reader(factories.names | named, enters_machinery=True, namesakes=named - factories.names)

    def _read(self) -> Entries:
        getters = {root: variable.read for root, variable in self._watched.items()}
        found = Watched(getters, self._reader).entries(self._sources)
        found |= self._reader.entries([gym.registry.get(name) for name in self._ids], ("ids",))
        found |= {("code", *root): code_digest(get()) for root, get in getters.items()}
        found |= {("variable", name): os.environ.get(name) for name in self._variable_names}
        return found | {("folder",): os.getcwd()}


def _root_of(variable: Variable, among: list[Variable]) -> Path:
    """The path under which a variable's entries go. Closures of one function are told apart by their order."""
    owner, name, _ = variable
    if (home := _home(variable)) is not None or isinstance(owner, dict):
        return (home,) if home is not None else (variable.module, name)
    alike = [
        each for each in among if each.name == name and getattr(each.owner, "__qualname__", 0) == owner.__qualname__
    ]
    place = next(at for at, each in enumerate(alike) if each is variable)
    return CLOSURE if isinstance(owner, FunctionType) else variable.module, owner.__qualname__, place, name


def _travels_whole(definition: Any) -> bool:
    """Whether a worker gets a copy of this function or class, since it could not import it."""
    return definition.__module__ == "__main__" or ("<" in definition.__qualname__ and is_users(definition.__module__))


def _users_modules(homes: Iterable[Home]) -> set[str]:
    return set(filter(is_users, {home[0] for home in homes}))


def _at_home(variables: Iterable[Variable]) -> Iterator[tuple[Variable, Home, object]]:
    for variable in variables:
        if (home := _home(variable)) is not None and not isinstance(value := variable.read(), ModuleType):
            yield variable, home, value


def _home(variable: Variable) -> Home | None:
    """Where a worker finds the variable; None if it is sent with the code, as a closure is and all of the script."""
    owner, name, _ = variable
    is_closure = isinstance(owner, FunctionType) and not (name == DEFAULTS and is_users(variable.module))
    if is_closure or isinstance(owner, EnumType) or variable.module == "__main__":
        return None
    path = [] if isinstance(owner, dict) else getattr(owner, "__qualname__", "<locals>").split(".")
    return None if "<locals>" in path else (variable.module, *path, name)


def _named_by_env_code(reach: Reach) -> set[str]:
    """The attributes that the user's env may read in a module that it holds."""
    modules = (type(each) for each in reach.modules if is_a(each, "LightningModule"))
    methods = {id(member) for cls in modules for base in cls.__mro__ for member in vars(base).values()}
    functions = [each for each in reach.functions if id(each) not in methods]
    return {name for each in functions if is_users_function(each) for name in mentioned_in(each.__code__)}


def _may_be_set_by_the_user(value: object) -> bool:
    """Whether an installed package's global may be a setting. Its caches and registries stay each process's own."""
    if (function := function_in(value)) is not None:
        return is_users_function(function)
    if isinstance(value, list | tuple):
        return all(map(is_light, value))
    return is_light(value) or is_config(value) or isinstance(value, ARRAYS)


def _is_worth_watching(variable: Variable) -> bool:
    """Whether to read it at each evaluation. An installed package's code and registries are too much for that."""
    return is_users(variable.module) or is_light(variable.read(), depth=2) or is_config(variable.read())


def _texts_of(reach: Reach, sources: list[EnvSource]) -> set[str]:
    """All text that the factories hold or name, which includes the ids that they make."""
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
