"""Which of the user's functions can be given a copy of their globals, and what the others keep live.

A function is copied along with the globals that it names, and so is a method, which then shadows its class's own. That
cannot be done for code that Python looks up on the class: `__call__`, a property, a method behind `super()`. What such
code reaches through its globals or its closure, and every class attribute, stays the user's own object. Our writes to
those are undone.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import torch

from rl_eval_callback.envs.layers import all_layers
from rl_eval_callback.support.foreign import Env, is_env, is_users
from rl_eval_callback.support.trees import ARRAYS, Array
from rl_eval_callback.support.walking.code import (
    assigned_in,
    globals_in,
    has_in_place_operator,
    imported_in,
    may_change_in_place,
    names_in,
)
from rl_eval_callback.support.walking.holders import Holder, View
from rl_eval_callback.support.walking.kinds import ATOMS, MODULE_INTERNALS, is_code
from rl_eval_callback.support.walking.parts import wrapped_by
from rl_eval_callback.support.walking.reach import Reach


class LiveReach(Reach):
    """A `Reach` that follows true globals only. `self.actor` must not keep a script's global `actor` live."""

    def _names_in(self, code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
        return globals_in(code), names_in(code)

    def _reads_code(self, module: str | None) -> bool:
        return is_users(module)


class Scope:
    """Sorts what the code in one `Reach` uses into what is copied and what stays live."""

    def __init__(self, reach: Reach, env: Env = None) -> None:
        """What the policy has in common with `env`, such as a simulator's state, stays live too."""
        self._reach = reach
        self.shadows: dict[type, dict[str, FunctionType]] = {}
        """The methods to copy for each instance, by the class that defines them."""
        self.live: Reach | None = None
        """All that stays the user's own. Usually there is nothing."""
        roots: list[object] = [
            *self._sort_members(),
            *filter(_imports_users_code, reach.functions),
            *_in_common(reach, env),
        ]
        new = roots
        while new:
            self.live = LiveReach({"": tuple(roots)}, reach.names)
            new = [*self._sharing_a_variable(self.live)]
            roots = roots + new

    def is_live(self, value: object) -> bool:
        return self.live is not None and value in self.live

    @cached_property
    def live_cells(self) -> set[int]:
        functions = self.live.functions if self.live else ()
        return {id(cell) for function in functions for cell in function.__closure__ or ()}

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The names that any of the code assigns."""
        return frozenset().union(*(assigned_in(each.__code__) for each in self._reach.functions))

    def written_part(self, holder: Holder) -> Holder | None:
        """The part of a live holder that the policy's code can write. Other threads' changes to the rest stay."""
        contents = holder.contents
        if isinstance(contents, View):
            return holder._replace(contents=contents.only(self.assigned))
        if holder.is_attributes:
            names = self.assigned | (contents.keys() - MODULE_INTERNALS if "setattr" in self._reach.names else set())
            return holder._replace(contents=View.of_globals(contents, sorted(names - {"training"})))
        name = _last_name(holder)
        is_assigned_array = isinstance(contents, (*ARRAYS, list)) and name in self.assigned  # As by `+=`.
        is_weight = isinstance(contents, torch.nn.Parameter)  # It is saved only once a write is seen.
        return holder if is_weight or is_assigned_array or name in self._changed_in_place else None

    def only_reads(self, array: Array) -> bool:
        """Whether no code that names the array, and none that such code calls, has any way to write to one."""
        holder = next((each for each in self._reach.holders if each.contents is array), None)
        return holder is not None and _last_name(holder) not in self._near_any_write

    def counters(self) -> Iterator[Holder]:
        """The counters that the code keeps in globals of installed packages, which are otherwise left alone."""
        for function in self._reach.functions:
            namespace, code = function.__globals__, function.__code__
            names = [name for name in assigned_in(code) & globals_in(code) if type(namespace.get(name)) in (int, float)]
            if names and not is_users(namespace.get("__name__")):
                yield Holder(View.of_globals(namespace, names), "", None, "{key}")

    @cached_property
    def _changed_in_place(self) -> set[str]:
        """The names in the functions that can change a container, and in those that call them."""
        return self._names_near(may_change_in_place, globals_in)

    @cached_property
    def _near_any_write(self) -> set[str]:
        """Like `_changed_in_place`, but with every doubtful name too, since here that only costs a copy."""
        return self._names_near(lambda code: may_change_in_place(code) or has_in_place_operator(code), names_in)

    def _names_near(self, writes: Callable[[CodeType], bool], calls: Callable[[CodeType], frozenset[str]]) -> set[str]:
        codes = [each.__code__ for each in self._reach.functions]
        writers, count = set(filter(writes, codes)), -1
        while count != (count := len(writers)):
            called = {code.co_name for code in writers}
            writers.update(code for code in codes if not called.isdisjoint(calls(code)))
        return {name for code in writers for name in (*names_in(code), *code.co_freevars, code.co_name)}

    def _sort_members(self) -> Iterator[object]:
        """Fill `shadows`, and yield the class members that have to stay live."""
        reach = self._reach
        classes = reach.classes
        for cls in classes:
            heirs = [each for each in classes if cls in each.__mro__]  # A `Protocol` refuses `issubclass`.
            # Code that names a class may call its methods directly, or build an instance.
            can_shadow = all(each.__dictoffset__ and each.__name__ not in reach.names for each in heirs)
            for name, member in list(vars(cls).items()):
                if not reach.follows(name):
                    continue
                if not is_code(member):
                    if not name.startswith("__") and (type(member) not in ATOMS or name in self.assigned):
                        yield cls if type(member) in ATOMS else member
                elif any(map(_has_outer_state, _functions_in(member))):
                    is_overridden = any(name in vars(each) for each in heirs if each is not cls)
                    if can_shadow and type(member) is FunctionType and not is_overridden and not name.startswith("__"):
                        self.shadows.setdefault(cls, {})[name] = member
                    else:
                        yield member

    def _sharing_a_variable(self, live: Reach) -> list[FunctionType]:
        """The functions that must see what live code assigns to a global, or whose assignments it must see."""
        functions = self._reach.functions
        read = {name for each in live.functions for name in globals_in(each.__code__)}
        read.update(each.name for each in live.variables() if isinstance(each.owner, dict))
        shared = read & self.assigned
        variables = {each.name for each in self._reach.variables() if isinstance(each.owner, dict)}
        variables.update(*(globals_in(each.__code__) for each in functions))
        return [each for each in functions if shared & variables & names_in(each.__code__) and each not in live]


def _last_name(holder: Holder) -> str:
    return re.sub(r"\[.*?\]", "", holder.path).rpartition(".")[2]


def is_users_module(value: object) -> bool:
    return type(value) is ModuleType and is_users(value.__name__)


def _in_common(reach: Reach, env: Env) -> Iterator[object]:
    """The data that both hold, and the policy's functions that read a global which the env assigns."""
    for layer in all_layers(env, rows=1) if env is not None else ():
        cls: type = type(layer)
        methods = _methods_of(cls)
        values = [each.__globals__.get(name) for each in methods for name in globals_in(each.__code__)]
        for value in (*getattr(layer, "__dict__", {}).values(), *values):
            if (
                value in reach
                and not callable(value)
                and not isinstance(value, ModuleType | gym.Space)
                and not is_env(value)
            ):
                yield value
        assigned = {name for each in methods for name in assigned_in(each.__code__) & globals_in(each.__code__)}
        yield from (each for each in reach.functions if not assigned.isdisjoint(names_in(each.__code__)))


@lru_cache(maxsize=256)
def _methods_of(cls: type) -> list[FunctionType]:
    bases = (base for base in cls.__mro__ if is_users(base.__module__))
    return [each for base in bases for each in vars(base).values() if isinstance(each, FunctionType)]


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """A method, what its decorators wrap, or the functions of a property."""
    if isinstance(member, FunctionType):
        yield member
    for inner in () if isinstance(member, type | ModuleType) else wrapped_by(member).values():
        yield from _functions_in(inner)


def _has_outer_state(function: FunctionType) -> bool:
    """Whether a function of the user's reaches anything that can change, other than through its arguments."""
    namespace, code = function.__globals__, function.__code__
    if not is_users(namespace.get("__name__")):
        return False
    if set(code.co_freevars) - {"__class__"} or assigned_in(code) & globals_in(code):
        return True
    named = [namespace[name] for name in globals_in(code) if name in namespace]
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return not all(map(_is_constant, named)) or any(type(each) not in ATOMS for each in defaults)


def _is_constant(value: Any) -> bool:
    """Whether a global cannot change under the policy. A number can, since another function may assign it."""
    if type(value) is FunctionType:
        return not is_users(value.__globals__.get("__name__"))
    if issubclass(type(value), ModuleType):
        return not is_users_module(value)
    return issubclass(type(value), type)


def _imports_users_code(function: FunctionType) -> bool:
    """Whether the function imports one of the user's modules, which gives it the real one and no copy."""
    is_own = is_users(function.__globals__.get("__name__"))
    return is_own and any(
        name == "" or is_users_module(sys.modules.get(name)) for name in imported_in(function.__code__)
    )
