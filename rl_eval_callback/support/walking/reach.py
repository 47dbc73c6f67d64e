"""The part of a structure that its code names. A copy needs this, here or in a worker, and no more.

A policy is often a method of, or a closure over, an object that also holds replay buffers and other networks. What is
missed of those gets a stand-in; see `pruning`.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from rl_eval_callback.support.foreign import can_be_looked_at, is_a, is_config, is_library, is_users
from rl_eval_callback.support.walking.code import DEFAULTS, imported_in, mentioned_in, names_in
from rl_eval_callback.support.walking.holders import View
from rl_eval_callback.support.walking.kinds import has_library_behaviour
from rl_eval_callback.support.walking.structure import Structure

_CALLED_BY_PYTHON = ("__call__", "__getitem__", "__getattr__")
_WALKS_BUFFERS = {"buffers", "named_buffers", "_buffers", "get_buffer", "state_dict"}
_WALKS_A_MODULE = {
    *(*_WALKS_BUFFERS, "getattr", "apply", "get_submodule", "get_parameter"),
    *(f"{prefix}{name}" for prefix in ("", "named_") for name in ("children", "modules", "parameters")),
}


class Variable(NamedTuple):
    """A global, a class attribute, a closure's variable, or a function's default arguments."""

    owner: Any
    """The namespace, the class or the function."""
    name: str
    read: Callable[[], object]

    @property
    def module(self) -> str:
        return str(self.owner.get("__name__", "__main__") if isinstance(self.owner, dict) else self.owner.__module__)


class Reach(Structure):
    """A `Structure` that enters an attribute only if some code that it has found mentions that name."""

    def __init__(self, roots: Mapping[str, object], methods: Iterable[str] = ("forward", "train")) -> None:
        """`methods` names the methods that a library will call, since no code that we read mentions them."""
        self.names = {*_CALLED_BY_PYTHON, *methods}
        self._views: list[View] = []
        super().__init__(roots, only=self.names)
        read, size = 0, None
        # Each method that is found mentions more names, which lead to more objects.
        while size != (size := (len(self.names), len(self.functions), len(self.objects))):
            self.names.update(*(mentioned_in(function.__code__) for function in self.functions[read:]))
            read = len(self.functions)
            for module in filter(lambda each: is_a(each, "LightningModule"), self.modules):
                properties = _lightning_properties(type(module))  # type: ignore[arg-type]
                self.names.update(*(properties[name] for name in self.names & properties.keys()))
            self.widen(self._admits)

    @property
    def classes(self) -> list[type]:
        """The classes whose code was read."""
        return [view.source for view in self._views if isinstance(view.source, type)]

    def variables(self) -> list[Variable]:
        found = {}
        for view in self._views:
            for name, value in view.copy().items():
                if can_be_looked_at(value) and (self.follows(name) or not isinstance(view.source, type)):
                    found[id(view.source), name] = Variable(view.source, name, partial(view.read, name))
        for function in self.functions:
            if any(isinstance(each, dict | list) or is_config(each) for each in function.__defaults__ or ()):
                found[id(function), DEFAULTS] = Variable(function, DEFAULTS, partial(getattr, function, DEFAULTS))
        return list(found.values())

    def _visit_view(self, view: View, path: str, owner: object, count: int, with_code: bool = True) -> None:
        self._views.append(view)
        if isinstance(view.source, dict) and not is_users(view.source.get("__name__")):
            # An installed package's singletons lead to all that the process holds.
            view = replace(view, names=[name for name, value in view.copy().items() if not _is_singleton(value)])
        super()._visit_view(view, path, owner, count)

    def _visit_function(self, function: FunctionType, owner: object, count: int) -> list[object]:
        parts = super()._visit_function(function, owner, count)
        if self.functions[-1:] == [function]:
            self._views.append(View.of_globals(function.__globals__, [function.__name__]))
            package = function.__globals__.get("__package__")
            for name in imported_in(function.__code__):
                for module in filter(None, map(sys.modules.get, (name, f"{package}.{name}".rstrip(".")))):
                    if self._reads_module(module.__name__, function.__globals__.get("__name__", "")):
                        _, names = self._names_in(function.__code__)
                        self._visit_globals(vars(module), names, names, owner, count)
        return parts

    def _names_in(self, code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
        names = names_in(code) | mentioned_in(code)
        return names, names

    def _reads_code(self, module: str | None) -> bool:
        """Read all code but our libraries'. Gymnasium's tasks are read too, since people change their constants."""
        name = module or ""
        return not is_library(name) or (name.startswith("gymnasium.envs.") and not name.endswith("registration"))

    def _reads_module(self, module: str, reader: str) -> bool:
        """Follow the user's imports and a package's own, but not those from one package into another."""
        is_own = module.partition(".")[0] == reader.partition(".")[0]
        return self._reads_code(module) and (is_own or is_users(reader))

    def _admits(self, name: str, value: object, owner: object) -> bool:
        if name in self.names or not isinstance(owner, nn.Module):
            return name in self.names
        is_child = name in owner._modules
        if (is_child or name in owner._buffers) and not self.names.isdisjoint(_WALKS_A_MODULE):
            return is_child or not self.names.isdisjoint(_WALKS_BUFFERS)
        is_own = is_child or name in owner._parameters
        return (is_own and not is_a(owner, "LightningModule")) or (name in vars(owner) and has_library_behaviour(owner))


def _is_singleton(value: object) -> bool:
    if not can_be_looked_at(value):
        return True
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType) or is_config(value))


@lru_cache(maxsize=256)
def _lightning_properties(cls: type) -> dict[str, frozenset[str]]:
    """The names that each of Lightning's properties mentions. Some lead to state, as `hparams` does."""
    members = (member for base in cls.__mro__ if "lightning" in base.__module__ for member in vars(base).items())
    properties = {name: each.fget for name, each in members if isinstance(each, property) and each.fget}
    return {name: mentioned_in(getter.__code__) for name, getter in properties.items()}
