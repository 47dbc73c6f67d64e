"""What a policy or normalizer can touch, found by reading its code rather than running it.

A policy is often a method of, or a closure over, an object that also holds replay buffers and envs. Following only
the attribute names that its code mentions tells the two apart.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cached_property, lru_cache, partial
from inspect import ismemberdescriptor
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_eval_callback.foreign import attributes_of, is_a, is_env

SMALL_CONTAINER = 256
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
SCALARS = (bool, int, float, complex, np.generic)
ATOMS = (*SCALARS, str, bytes, type(None), torch.dtype, torch.device, np.dtype)
MODULE_INTERNALS = frozenset(vars(nn.Module()))

_LEAVES = (*ATOMS, torch.Tensor, np.ndarray, Enum)
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "numpy", "tensordict", "torchrl", "gymnasium", "wandb", "omegaconf"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "rl_eval_callback"),
}
_CALLED_IMPLICITLY = ("forward", "train", "__call__", "__getitem__", "__getattr__")
_BORROWED_FROM_OUTSIDE = frozenset({"action_space", "single_action_space", "datamodule"})
_WALKS_CHILDREN = frozenset({"getattr", "children", "named_children", "modules", "named_modules"})


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_outside(value: Any) -> bool:
    """Parts of the training run that a policy may read from, but that are no part of it."""
    cls: type = type(value)
    return is_env(value) or _is_training_machinery(cls)


@lru_cache(maxsize=1024)
def _is_training_machinery(cls: type) -> bool:
    names = ("Trainer", "Fabric", "Optimizer", "DataLoader", "Logger", "Run")
    return any(base.__name__ in names and is_library(base.__module__) for base in cls.__mro__)


def has_library_behaviour(module: nn.Module) -> bool:
    """Whether a base such as BatchNorm or GRU reads its attributes, by names that we have not seen."""
    bases = (base for base in type(module).__mro__ if issubclass(base, nn.Module) and is_library(base.__module__))
    return any(base.__name__ not in ("Module", "LightningModule", "_DeviceDtypeModuleMixin") for base in bases)


def uncompiled(value: Any) -> Any:
    """The module or function that `torch.compile` wrapped, or the value itself."""
    if isinstance(value, FunctionType):
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value._orig_mod if is_a(value, "OptimizedModule") else value


@lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return frozenset(names)


@lru_cache(maxsize=1024)
def _class_members(cls: type) -> dict[str, list[type]]:
    """The bases that define each name."""
    members: dict[str, list[type]] = {}
    for base in cls.__mro__:
        for name, member in vars(base).items():
            # Lightning's properties lead to state, such as `hparams` and `global_step`.
            if not is_library(base.__module__) or ("lightning" in base.__module__ and isinstance(member, property)):
                members.setdefault(name, []).append(base)
    return members


class Reach:
    """The objects, containers and attribute names that the given roots can get at."""

    def __init__(self, roots: Mapping[str, Any], also: Iterable[str] = ()) -> None:
        """`also` names more methods that will be called."""
        self.names: set[str] = {*_CALLED_IMPLICITLY, *also}
        self.class_data: set[tuple[type, str]] = set()
        self.objects: dict[str, Any] = {}
        self.containers: dict[str, Any] = {}
        self.cells: dict[str, CellType] = {}
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.generators: list[Any] = []
        self.compiled = False
        self._seen: dict[int, Any] = {}
        self._followed: dict[str, set[str]] = {}
        for path, root in roots.items():
            self._visit(root, path)
        # Each method that is read mentions more names, which lead to more objects.
        size = None
        while size != (size := (len(self.names), len(self._seen))):
            for path in list(self._followed):
                self._follow_names(path)

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    @cached_property
    def modules(self) -> list[nn.Module]:
        return [value for value in self.objects.values() if isinstance(value, nn.Module)]

    def tensors(self) -> Iterator[torch.Tensor]:
        """Parameters first, then buffers, then tensors kept as plain attributes."""
        for group in ("_parameters", "_buffers"):
            for module in self.modules:
                yield from (tensor for tensor in getattr(module, group).values() if tensor is not None)
        for holder in self.objects.values():
            yield from (value for value in attributes_of(holder).values() if isinstance(value, torch.Tensor))

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, _LEAVES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if uncompiled(value) is not value:
            self.compiled = True
            self._visit(uncompiled(value), path)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value, path)
        elif isinstance(value, MethodType):
            self.names.add(getattr(value, "__name__", "forward"))
            self._visit(value.__self__, path)
            self._visit(value.__func__, path)
        elif isinstance(value, property):
            self.names |= _mentioned(value.fget.__code__) if isinstance(value.fget, FunctionType) else set()
            self._visit(value.fget, path)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, path)
        elif isinstance(value, partial | cached_property):
            for part in (value.func, *getattr(value, "args", ()), *getattr(value, "keywords", {}).values()):
                self._visit(part, path)
        elif isinstance(value, dict | list | tuple | deque):
            self._visit_container(value, path)
        elif isinstance(value, ModuleType | type):
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._followed[self._register(self.containers, path, value)] = set()
        elif isinstance(value, gym.Space):
            for part in (value.np_random, getattr(value, "spaces", None)):
                self._visit(part, path)
        elif is_outside(value):
            self._followed[self._register(self.containers, path, value)] = set()
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self._visit_object(value, path)

    def _visit_container(self, container: Any, path: str) -> None:
        if len(container) <= SMALL_CONTAINER:
            path = self._register(self.containers, path, container)
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                self._visit(item, f"{path}[{key!r}]")

    def _visit_function(self, function: FunctionType, path: str) -> None:
        self._visit(getattr(function, "__wrapped__", None), path)
        if is_library(function.__globals__.get("__name__")):
            return
        mentioned = _mentioned(function.__code__)
        self.names |= mentioned
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType() and id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._visit(cell.cell_contents, self._register(self.cells, name, cell))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, path)
        for name in sorted(mentioned & function.__globals__.keys()):
            self._visit_global(function.__globals__, name)

    def _visit_global(self, namespace: dict[str, Any], name: str) -> None:
        if not isinstance(namespace[name], ModuleType | FunctionType | type) and not name.startswith("__"):
            self.globals.append((namespace, name))
        self._visit(namespace[name], name)

    def _visit_object(self, value: Any, path: str) -> None:
        library = is_library(type(value).__module__)
        if library and not isinstance(value, nn.Module) and not is_a(value, "SimpleNamespace", "Namespace"):
            return
        path = self._register(self.objects, path, value)
        if not library or not isinstance(value, nn.Module):
            self._followed[path] = set()
        if not isinstance(value, nn.Module):
            return
        self.compiled |= value._compiled_call_impl is not None
        for hook in (*value._forward_pre_hooks.values(), *value._forward_hooks.values()):
            self._visit(hook, path)
        if has_library_behaviour(value):
            for name in sorted(vars(value).keys() - MODULE_INTERNALS):
                self._visit(vars(value)[name], f"{path}.{name}")
        if not is_a(value, "LightningModule"):
            self._visit_children(value, path)

    def _visit_children(self, module: nn.Module, path: str) -> None:
        for name, child in module._modules.items():
            self._visit(child, f"{path}.{name}")

    def _follow_names(self, path: str) -> None:
        new = self.names - self._followed[path]
        self._followed[path] |= new
        holder = self.objects[path] if path in self.objects else self.containers[path]
        if isinstance(holder, ModuleType):
            for name in sorted(new & vars(holder).keys()):
                self._visit_global(vars(holder), name)
        elif isinstance(holder, type):
            self._follow_members(holder, new, path)
        elif path not in self.objects:
            for name in sorted(new & _BORROWED_FROM_OUTSIDE):
                self._visit(getattr(holder, name, None), f"{path}.{name}")
        else:
            self._follow_members(type(holder), new, path)
            for attributes in (attributes_of(holder).get("_modules", {}), attributes_of(holder)):
                for name in [name for name in attributes.keys() if name in new and name not in MODULE_INTERNALS]:  # noqa: SIM118
                    self._visit(attributes[name], f"{path}.{name}")
        if path in self.objects and isinstance(holder, nn.Module) and new & _WALKS_CHILDREN:
            self._visit_children(holder, path)

    def _follow_members(self, cls: type, names: set[str], path: str) -> None:
        owners = _class_members(cls)
        for name in sorted(names & owners.keys()):
            for owner in owners[name]:
                member = vars(owner).get(name)
                if not (
                    name.startswith("__") or callable(member) or hasattr(member, "__get__") or issubclass(owner, Enum)
                ):
                    self.class_data.add((owner, name))
                if not ismemberdescriptor(member):
                    self._visit(member, f"{path}.{name}")

    def _register(self, table: dict[str, Any], path: str, value: Any) -> str:
        while path in table or path in self._followed:
            path += "'"
        table[path] = value
        return path
