"""Walk what a policy holds: attributes, containers, closures and the globals that its functions name."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from rl_eval_callback.support.foreign import (
    can_be_looked_at,
    has_library_class,
    is_env,
    is_library,
    is_users,
    uncompiled,
)
from rl_eval_callback.support.generators import is_generator
from rl_eval_callback.support.trees import ARRAYS, Array
from rl_eval_callback.support.walking.code import names_in
from rl_eval_callback.support.walking.holders import CopiesOnAccess, Holder, StandIn, View
from rl_eval_callback.support.walking.kinds import (
    ATOM_TYPES,
    ATOMS,
    BORROWED_FROM_OUTSIDE,
    MODULE_INTERNALS,
    SEQUENCES,
    WEAK,
    is_code,
    is_outside,
    is_plain_layer,
    is_torchs,
    is_transparent,
    is_unbuilt,
    referent,
)
from rl_eval_callback.support.walking.parts import (
    WRAPPERS,
    contents_of,
    ends_of,
    parts_of_wrapper,
    tables_of,
    wrapped_by,
)

MANY = 4096
"""In a container with more entries than this, such as a replay buffer, only the first and last are entered."""

_FEW = 16
_LONGEST_PATH = 1000
"""A longer path is shortened. Along a chain of linked objects, paths would take quadratic memory."""
_CALLED_BY_PYTHON = frozenset({"__call__", "__getitem__", "__getattr__", "__init__"})


class Structure:
    """All that the roots hold, found breadth first. Envs and the Trainer are noted, but not entered."""

    def __init__(self, roots: Mapping[str, object], only: set[str] | None = None, through_code: bool = True) -> None:
        """With `only`, the user's objects are entered by those attributes alone; `widen` adds to them."""
        self.holders: list[Holder] = []
        self.objects: list[tuple[str, Any]] = []
        self.modules: list[nn.Module] = []
        self.functions: list[FunctionType] = []
        self.generators: list[Any] = []
        self.envs: list[tuple[str, Any]] = []
        self.compiled = False
        self._only, self._through_code = only, through_code
        self._owners: dict[int, tuple[object, object]] = {}
        self._waiting: deque[tuple[Any, str, object, int]] = deque()
        self._passed_over: list[tuple[str, tuple[Any, str, object, int]]] = []
        for path, root in roots.items():
            self.add(root, path)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._owners

    def add(self, root: object, path: str) -> None:
        self._waiting.append((root, path, None, 1))
        self._walk()

    def widen(self, admits: Callable[[str, Any, object], bool]) -> None:
        """Enter the attributes that `only` kept out, where `admits(name, value, owner)`."""
        passed_over, self._passed_over = self._passed_over, []
        for name, entry in passed_over:
            if admits(name, entry[0], entry[2]):
                self._waiting.append(entry)
            else:
                self._passed_over.append((name, entry))
        self._walk()

    def follows(self, name: str) -> bool:
        return self._only is None or name in self._only

    def owners_of(self, value: object) -> list[object]:
        """The value and the objects that hold it, from the outside in."""
        chain = []
        while value is not None:
            chain.append(value)
            value = self._owners.get(id(value), (None, None))[1]
        return chain[::-1]

    def arrays(self) -> Iterator[Array]:
        return (holder.contents for holder in self.holders if isinstance(holder.contents, ARRAYS))

    def _reads_code(self, module: str | None) -> bool:
        """Whether to look inside the functions and the classes that a module defines."""
        return self._through_code and not is_library(module)

    def _reads_module(self, module: str, reader: str) -> bool:
        """Whether to follow `module.name` where the module `reader` has it in its code."""
        return is_users(module)

    def _names_in(self, code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
        """The names that the code may read from its globals, and from a module."""
        return names_in(code), names_in(code)

    def _generator_of(self, space: gym.Space[Any]) -> object:
        """The space's generator, if it has one. Reading `np_random` would create one."""
        return vars(space).get("_np_random")

    def _walk(self) -> None:
        while self._waiting:
            value, path, owner, count = self._waiting.popleft()
            if id(value) not in self._owners and _is_entered(value):
                self._owners[id(value)] = value, owner
                path = path if len(path) <= _LONGEST_PATH else f"{path[:100]}...{len(self._owners)}"
                self._visit(value, path, owner, count)

    def _visit(self, value: Any, path: str, owner: object, count: int) -> None:
        """Record a value, and queue its parts. `count` is how many like it the containers around it may hold."""
        parts: Iterable[object] = ()
        cls: type = type(value)
        if is_plain_layer(cls):
            self._visit_object(value, path, count)
        elif cls in WEAK:
            parts = [referent(value)]
        elif isinstance(value, ARRAYS):
            self.holders.append(Holder(value, path, owner, near=count == 1 and not is_torchs(owner), copies=count))
        elif isinstance(value, (dict, tuple, frozenset, *SEQUENCES)):
            self._visit_container(value, path, owner, count)
            if hasattr(value, "__dict__") and not has_library_class(value):  # A subclass may hold more.
                self._visit_object(value, path, count)
        elif is_generator(value):
            self.generators.append(value)
        elif uncompiled(value) is not value:
            self.compiled, parts = True, [uncompiled(value)]
        elif isinstance(value, FunctionType):
            parts = self._visit_function(value, owner, count)
        elif isinstance(value, WRAPPERS):
            parts = parts_of_wrapper(value).values()
        elif isinstance(value, gym.Space):
            parts = self._generator_of(value), getattr(value, "spaces", None)
        elif isinstance(value, type):
            self._visit_class(value, path, owner, count)
        elif is_outside(value):
            self._visit_outsider(value, path, count)
        elif not isinstance(value, ModuleType):
            self._visit_object(value, path, count)
        for part in parts:
            self._waiting.append((part, path, owner, count))

    def _visit_container(self, container: Any, path: str, owner: object, count: int) -> None:
        count *= len(container) if len(container) > _FEW else 1
        if not isinstance(container, tuple | frozenset):
            self.holders.append(Holder(container, path, owner, near=count == 1))
        if not isinstance(container, CopiesOnAccess):
            items = ends_of(container) if count > MANY else {}
            if not items or isinstance(next(iter(items.values())), nn.Module):  # No layer may be missed.
                items = contents_of(container)
            for key, item in items.items():
                if self._is_worth_a_visit(item, count):
                    self._waiting.append((item, f"{path}[{key!r}]", owner, count))

    def _is_worth_a_visit(self, item: object, count: int) -> bool:
        return type(item) not in ATOM_TYPES

    def _visit_function(self, function: FunctionType, owner: object, count: int) -> list[object]:
        parts = list(wrapped_by(function).values())
        if not self._reads_code(function.__globals__.get("__name__")):
            return parts
        self.functions.append(function)
        if function.__closure__:
            self._visit_view(View.of_closure(function), "", owner, count)
        self._visit_globals(function.__globals__, *self._names_in(function.__code__), owner, count)
        attributes = {name: value for name, value in vars(function).copy().items() if not name.startswith("__")}
        if attributes:
            self._visit_table(vars(function), function.__name__, function, count, attributes)
        return [*parts, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def _visit_globals(
        self, namespace: dict[str, Any], names: frozenset[str], attributes: frozenset[str], owner: object, count: int
    ) -> None:
        found = sorted(name for name in names if name in namespace and not name.startswith(("__", "@")))
        for name in found:
            module, reader = namespace[name], namespace.get("__name__", "")
            if type(module) is ModuleType and module.__name__ != reader and self._reads_module(module.__name__, reader):
                self._visit_globals(vars(module), attributes - {name}, attributes - {name}, owner, count)
        self._visit_view(View.of_globals(namespace, found), "", owner, count)

    def _visit_class(self, cls: type, path: str, owner: object, count: int) -> None:
        if not self._reads_code(getattr(cls, "__module__", "builtins")):
            return
        names = [name for name in vars(cls) if not name.startswith(("__", "_abc_")) or name in _CALLED_BY_PYTHON]
        if issubclass(cls, Enum):  # Its members never change, and it refuses to have one written.
            names = [name for name in names if name not in cls.__members__]
        view = View.of_class(cls, names)
        self._visit_view(view, path, owner, count, with_code=is_users(cls.__module__))
        self._waiting.extend((base, path, owner, count) for base in cls.__bases__)

    def _visit_view(self, view: View, path: str, owner: object, count: int, with_code: bool = True) -> None:
        """Queue a view's values. Only the names that hold data, and not code, are kept as a holder."""
        entries = view.copy()
        data = [name for name, value in entries.items() if not is_code(value)]
        naming = "{path}.{key}" if path else "{key}"
        if data:
            self.holders.append(Holder(replace(view, names=data), path, owner, naming, count == 1))
        for name in entries if with_code else data:
            self._follow(name if path else None, entries[name], naming.format(path=path, key=name), owner, count)

    def _visit_outsider(self, outsider: object, path: str, count: int) -> None:
        if is_env(outsider):
            self.envs.append((path, outsider))
        for name in BORROWED_FROM_OUTSIDE:
            if not isinstance(outsider, nn.Module):
                self._follow(name, getattr(outsider, name, None), f"{path}.{name}", None, count)

    def _visit_object(self, value: Any, path: str, count: int) -> None:
        cls: type = type(value)
        is_module = isinstance(value, nn.Module)
        if not is_module and not is_transparent(value):
            return
        self.objects.append((path, value))
        if not is_plain_layer(cls):
            self._waiting.append((cls, path, value, count))
        for table in tables_of(value):
            self._visit_table(table, path, value, count, table.copy(), MODULE_INTERNALS if is_module else ())
        if is_module:
            self._visit_module(value, path, count)

    def _visit_module(self, module: Any, path: str, count: int) -> None:
        self.modules.append(module)
        self.compiled |= module._compiled_call_impl is not None
        for table in (module._parameters, module._buffers, module._modules):
            if table:
                self._visit_table(table, path, module, count, dict(table.items()))
        # It may register a buffer as it runs.
        if not is_torchs(module) and not module._buffers and not has_library_class(module):
            self._visit_table(module._buffers, path, module, count, {})
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._waiting.append((hook, path, module, count))

    def _visit_table(
        self, table: Any, path: str, owner: Any, count: int, entries: dict[str, Any], hidden: Container[str] = ()
    ) -> None:
        of_torch = is_torchs(owner)
        # TorchScript's tables are no dicts. A lazy layer that has made its weights cannot go back.
        if isinstance(table, dict | View) and not is_unbuilt(owner):
            self.holders.append(Holder(table, path, owner, "{path}.{key}", count == 1 and not of_torch))
        for name, item in entries.items():
            if name not in hidden and type(item) not in ATOM_TYPES:
                self._follow(None if of_torch else name, item, f"{path}.{name}", owner, count)

    def _follow(self, name: str | None, value: object, path: str, owner: object, count: int) -> None:
        entry = value, path, owner, count
        if name is None or self.follows(name):
            self._waiting.append(entry)
        else:
            self._passed_over.append((name, entry))


def _is_entered(value: object) -> bool:
    cls: type = type(value)
    # Most of a policy is layers and weights, which skip the slower tests.
    is_common = is_plain_layer(cls) or issubclass(cls, torch.Tensor)
    return is_common or (not issubclass(cls, (StandIn, *ATOMS)) and can_be_looked_at(value))
