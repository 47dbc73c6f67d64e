"""A copier that leaves the copy no way to the user's objects: not by a global, and not by a computed name."""

from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import nn

from rl_eval_callback.policies.copying.arrays import read_only_view
from rl_eval_callback.policies.copying.copier import Copier
from rl_eval_callback.policies.copying.scope import Scope, is_users_module
from rl_eval_callback.policies.copying.stand_ins import Needs, Unnamed, UnnamedModule
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.foreign import can_be_looked_at, is_env, is_users
from rl_eval_callback.support.walking.code import globals_in
from rl_eval_callback.support.walking.reach import Reach

_LARGE_ARRAY_BYTES = 2**22


class SealedCopier(Copier):
    """A `Copier` that also copies the globals that `scope` allows, and leaves stand-ins for what no code names."""

    def __init__(self, reach: Reach, scope: Scope, replacements: Replacements, needs: Needs) -> None:
        super().__init__(reach, replacements, needs)
        self.scope = scope
        self.on_late_copy: Callable[[object], object] = lambda value: None
        """Called with each item that a long container copies."""
        self.borrows_arrays = False
        self._modules: dict[int, ModuleType] = {}
        """The copy of each namespace, by the `id` of the original."""
        self._filled: set[tuple[int, str]] = set()

    def is_own_namespace(self, namespace: object) -> bool:
        return any(vars(module) is namespace for module in self._modules.values())

    def close(self) -> None:
        super().close()
        for module in self._modules.values():
            vars(module).clear()
        self.on_late_copy = lambda value: None

    def _is_shared(self, value: Any) -> bool:
        return self.scope.is_live(value) or super()._is_shared(value)

    def _leave_out(self, name: str, value: object) -> object:
        if not can_be_looked_at(value) or is_env(value):
            return value
        unnamed = Unnamed(name, value, self.needs)
        return UnnamedModule(unnamed) if isinstance(value, nn.Module) else unnamed

    def _copy_array(self, values: Any) -> Any:
        """Copy an array, or borrow a large one that the code only reads. It is lent read-only, so a write raises."""
        is_large = type(values) is np.ndarray and values.nbytes > _LARGE_ARRAY_BYTES and not values.dtype.hasobject
        may_borrow = is_large and not self.needs.copies_all_arrays and self.scope.only_reads(values)
        if not may_borrow or self.arrays.overlaps_another(values):
            return super()._copy_array(values)
        self.borrows_arrays = True
        return read_only_view(values)

    def _copy_later(self, item: Any) -> Any:
        is_new = id(item) not in self._copies and not self._unfilled
        new = super()._copy_later(item)
        if is_new and new is not item:
            self.on_late_copy(new)
        return new

    def _copy_code(self, value: Any) -> Any:
        if is_users_module(value):
            return self._copy_namespace(vars(value), self.reach.names)
        return super()._copy_code(value)

    def _copy_function(self, function: FunctionType, namespace: dict[str, Any] | None = None) -> FunctionType:
        if is_users(function.__globals__.get("__name__")):
            namespace = vars(self._copy_namespace(function.__globals__, globals_in(function.__code__)))
        return super()._copy_function(function, namespace)

    def _copy_cell(self, cell: CellType) -> CellType:
        return cell if id(cell) in self.scope.live_cells else super()._copy_cell(cell)

    def _copy_namespace(self, namespace: dict[str, Any], names: frozenset[str] | set[str]) -> ModuleType:
        """Copy a module's globals into a module of our own, in which these names lead to copies."""
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = ModuleType("")
            vars(self._modules[id(namespace)]).update(namespace)
        module = self._modules[id(namespace)]
        own = vars(module)
        new = [name for name in names if name in own and (id(own), name) not in self._filled and name[:2] != "__"]
        self._filled.update((id(own), name) for name in new)
        self._unfilled.append(lambda: own.update({name: self._copy(own[name]) for name in new}))
        return module

    def _fill(self, new: Any, old: Any) -> None:
        super()._fill(new, old)
        for cls in type(old).__mro__ if self.scope.shadows else ():
            for name, method in self.scope.shadows.get(cls, {}).items():
                if getattr(type(old), name) is method and not self.scope.is_live(method):
                    vars(new).setdefault(name, MethodType(self._copy(method), new))
