"""Copy the user's objects without running their code, and without recursion, since they may be long chains."""

import copy
import queue
import threading
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ReferenceType, ref

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_eval_callback.policies.copying import containers, modules
from rl_eval_callback.policies.copying.arrays import Arrays
from rl_eval_callback.policies.copying.handles import HANDLES, is_handle
from rl_eval_callback.policies.copying.iterators import copy_iterator
from rl_eval_callback.policies.copying.stand_ins import LOGGING_METHODS, Needs, NobodyElse
from rl_eval_callback.policies.copying.tensors import Loans, Replacements
from rl_eval_callback.support.foreign import (
    can_be_looked_at,
    has_library_class,
    is_a,
    is_env,
    slots_of,
    uncompiled,
)
from rl_eval_callback.support.generators import is_generator, is_process_wide
from rl_eval_callback.support.walking.holders import StandIn
from rl_eval_callback.support.walking.kinds import (
    ATOM_TYPES,
    ATOMS,
    BORROWED_FROM_OUTSIDE,
    WEAK,
    is_outside,
    is_plain_layer,
    is_unbuilt,
    referent,
)
from rl_eval_callback.support.walking.pruning import can_be_pruned, is_taken_along
from rl_eval_callback.support.walking.reach import Reach

_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}


class Copier:
    """Copies what a policy needs. Each value is first made empty and filled later, and is copied only once.

    It shares envs, handles, and the heavy attributes that the code in `reach` does not name.
    """

    def __init__(self, reach: Reach, replacements: Replacements, needs: Needs) -> None:
        self.reach, self.needs, self.loans = reach, needs, Loans(replacements)
        self.modules: dict[int, tuple[nn.Module, nn.Module]] = {}
        """Each copy of a module with its original, by the copy's `id`. A metric's own hash follows its state."""
        self._replacements = replacements
        self._copies: dict[int, tuple[object, Any]] = {}
        self._unfilled: deque[Callable[[], object]] = deque()
        self._with_finalizers: list[object] = []

    def __call__(self, value: Any) -> Any:
        new = self._copy(value)
        while self._unfilled:
            self._unfilled.popleft()()
        return new

    @cached_property
    def arrays(self) -> Arrays:
        return Arrays(self.reach.arrays())

    def known(self, value: Any) -> Any:
        """The value's copy if one was made, and otherwise the value itself."""
        return self._copies.get(id(value), (None, value))[1]

    def originals(self) -> dict[int, Any]:
        """The original of each copy, by the copy's `id`."""
        return {id(new): old for old, new in self._copies.values() if new is not old}

    def close(self) -> None:
        """Let go of the copies, whose memory training may need before Python next collects its garbage."""
        # Their `__del__` would close the handles that they share with the originals.
        for each in self._with_finalizers:
            with suppress(TypeError):
                object.__setattr__(each, "__class__", type("Discarded", (), {}))
        for table in (self._copies, self.modules, self._with_finalizers):
            table.clear()
        self.loans.close()

    def _copy(self, value: Any) -> Any:
        if type(value) in ATOM_TYPES:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value if self._is_shared(value) else self._make(value)
        return self._copies[id(value)][1]

    def _is_shared(self, value: Any) -> bool:
        cls: type = type(value)
        if cls is nn.Parameter or is_plain_layer(cls):
            return False
        if issubclass(cls, StandIn) or not can_be_looked_at(value):
            return True
        return isinstance(value, (*ATOMS, type)) or is_env(value) or is_unbuilt(value)

    def _make(self, value: Any) -> Any:
        if type(value) in WEAK:
            if (target := self._copy(referent(value))) is None:
                return value
            return ref(target) if type(value) is ReferenceType else target
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value)
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, np.ndarray):
            return self._copy_array(value)
        if isinstance(value, (*containers.MUTABLE, tuple)):
            return self._copy_container(value)
        if isinstance(value, FunctionType | MethodType | BuiltinMethodType | partial | ModuleType):
            return self._copy_code(value)
        if is_generator(value) or isinstance(value, bytearray | array):
            return value if is_process_wide(value) else copy.deepcopy(value)
        if hasattr(type(value), "__next__") and has_library_class(value) and not is_a(value, *HANDLES):
            return copy_iterator(value, self._copy)
        return self._copy_object(value)

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        new = self.loans.copy(tensor)
        if new is not tensor and (attributes := vars(tensor).copy()):
            attributes.pop("_loans", None)
            self._unfilled.append(lambda: vars(new).update({key: self._copy(each) for key, each in attributes.items()}))
        return new

    def _copy_array(self, values: Any) -> Any:
        new = self.arrays.copy(values, self._copy)
        if new is not values and new.dtype == object:
            for position, item in enumerate(values.flat):
                new[np.unravel_index(position, new.shape)] = self._copy(item)
        return new

    def _copy_container(self, container: Any) -> Any:
        if containers.is_long(container):
            return containers.copying_on_access(container, self._copy_later)
        if isinstance(container, tuple):
            return containers.copy_tuple(container, self._copy)
        new = containers.empty_like(container, self._copy)
        if container:
            self._unfilled.append(partial(containers.fill, new, container, self._copy))
        if (attributes := getattr(container, "__dict__", None)) is container:
            object.__setattr__(new, "__dict__", new)
        elif attributes or not has_library_class(container):
            self._unfilled.append(partial(self._fill, new, container))
        return new

    def _copy_later(self, item: Any) -> Any:
        """Copy an item of a long container, when it is first asked for."""
        return self._copy(item) if self._unfilled else self(item)

    def _copy_code(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._copy_function(value) if uncompiled(value) is value else self._copy(uncompiled(value))
        if isinstance(value, partial):
            keywords = {name: self._copy(each) for name, each in value.keywords.items()}
            return partial(self._copy(value.func), *map(self._copy, value.args), **keywords)
        if isinstance(value, ModuleType) or (owner := self._copy(value.__self__)) is value.__self__:
            return value
        if is_a(owner, "LightningModule") and getattr(value, "__name__", "") in LOGGING_METHODS:
            return LOGGING_METHODS[value.__name__]
        return (
            MethodType(self._copy(value.__func__), owner)
            if hasattr(value, "__func__")
            else getattr(owner, value.__name__)
        )

    def _copy_function(self, function: FunctionType, namespace: dict[str, Any] | None = None) -> FunctionType:
        if namespace is None and not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        cells = tuple(map(self._copy_cell, function.__closure__ or ()))
        new = FunctionType(function.__code__, namespace or function.__globals__, function.__name__, None, cells)
        # From Python 3.14, reading the annotations would evaluate them.
        annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"
        for name in ("__qualname__", "__module__", annotations):
            setattr(new, name, getattr(function, name))

        def fill() -> None:
            new.__defaults__ = self._copy(function.__defaults__)
            if function.__kwdefaults__:
                new.__kwdefaults__ = {name: self._copy(each) for name, each in function.__kwdefaults__.items()}
            vars(new).update({name: self._copy(each) for name, each in vars(function).copy().items()})

        self._unfilled.append(fill)
        return new

    def _copy_cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._copies:
            self._copies[id(cell)] = cell, (new := CellType())
            with suppress(ValueError):  # Not assigned yet.
                contents = cell.cell_contents
                self._unfilled.append(lambda: setattr(new, "cell_contents", self._copy(contents)))
        return self._copies[id(cell)][1]  # type: ignore[no-any-return]

    def _copy_module(self, module: Any) -> Any:
        for wrapper, name in _WRAPPERS.items():
            if is_a(module, wrapper):  # It would run the original's graph, or talk to other ranks.
                inner = self._copy(module._modules[name])
                if inner is not module._modules[name] and not hasattr(module._modules[name], name):
                    vars(inner)[name] = inner
                return inner
        if isinstance(module, torch.jit.ScriptModule):
            new = modules.copy_script(module, self._replacements)
            self.modules |= {id(pair[0]): pair for pair in zip(new.modules(), module.modules(), strict=True)}
            return new
        new = self._copy_object(module)
        if new is not module:
            self.modules[id(new)] = new, module
        return new

    def _copy_object(self, value: Any) -> Any:
        cls: Any = type(value)
        if is_handle(value, self.reach, self.needs):
            return value
        try:
            base: Any = cls if issubclass(cls, SimpleNamespace | threading.local) else object
            new = base.__new__(cls)
        except TypeError:  # Its state is in C.
            return value
        if hasattr(cls, "__del__"):
            self._with_finalizers.append(new)
        self._unfilled.append(partial(self._fill, new, value))
        return new

    def _fill(self, new: Any, old: Any) -> None:
        state = dict(getattr(old, "__dict__", {}))
        if isinstance(old, nn.Module):
            state = modules.copy_state(old, self._copy, partial(self._copy_attributes, old))
        elif isinstance(old, gym.Space) or (is_outside(old) and not isinstance(old, torch.optim.Optimizer)):
            own = ("_np_random", "spaces") if isinstance(old, gym.Space) else BORROWED_FROM_OUTSIDE
            state |= {name: self._copy(state[name]) for name in own if name in state}
        else:
            state = self._copy_attributes(old, state)
        if isinstance(old, torch.optim.Optimizer):
            state.pop("step", None)  # A scheduler's wrapper, which steps the original.
        if isinstance(old, queue.Queue):
            state["mutex"] = lock = threading.Lock()
            state |= {name: NobodyElse(lock, self.needs) for name in ("not_empty", "not_full", "all_tasks_done")}
        if state:
            vars(new).update(state)
        cls: type = type(old)
        for name, slot in slots_of(cls).items():
            with suppress(AttributeError):  # Not assigned yet.
                slot.__set__(new, self._copy_attributes(old, {name: slot.__get__(old)})[name])

    def _copy_attributes(self, owner: object, state: dict[str, Any]) -> dict[str, Any]:
        prunes = None
        for name, value in state.items():
            if type(value) not in ATOM_TYPES:
                prunes = can_be_pruned(owner) if prunes is None else prunes
                is_taken = (
                    not prunes or issubclass(type(value), torch.Tensor) or is_taken_along(name, value, self.reach)
                )
                state[name] = self._copy(value) if is_taken else self._leave_out(name, value)
        return state

    def _leave_out(self, name: str, value: object) -> object:
        return self._copy(value) if issubclass(type(value), nn.Module) else value  # Its parent switches its mode.
