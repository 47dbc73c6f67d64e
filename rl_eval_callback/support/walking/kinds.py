"""The kinds of value that a walk and a copy treat differently."""

from array import array
from collections import deque
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any
from weakref import ProxyTypes, ReferenceType

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from rl_eval_callback.support.foreign import has_library_class, is_a, is_env, is_library, package_of

SCALARS = (bool, int, float, complex, np.generic)
ATOMS = (*SCALARS, str, bytes, type(None), torch.dtype, torch.device, np.dtype, Enum)
ATOM_TYPES = frozenset(ATOMS)
SEQUENCES = (list, deque, set, bytearray, array)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
WEAK = (ReferenceType, *ProxyTypes)
_DATA_PACKAGES = frozenset({"types", "argparse", "collections", "queue", "_thread", "tensordict"})
BORROWED_FROM_OUTSIDE = ("action_space", "single_action_space", "datamodule", "dataset")


def is_outside(value: object) -> bool:
    """Whether it is a part of the training run, such as an env or the Trainer, and so no part of a policy."""
    cls: type = type(value)
    return is_env(value) or _is_training_machinery(cls)


def is_unbuilt(value: object) -> bool:
    """Whether it is a lazy layer that has not run yet. Its first call changes it even if it has been given weights."""
    return isinstance(value, LazyModuleMixin) and "_initialize_hook" in vars(value)


def has_library_behaviour(module: object) -> bool:
    """Whether a base such as BatchNorm or GRU reads its attributes, by names that we have not seen."""
    cls: type = type(module)
    return _has_library_behaviour(cls)


@lru_cache(maxsize=1024)
def _has_library_behaviour(cls: type) -> bool:
    bases = (base for base in cls.__mro__ if issubclass(base, nn.Module) and is_library(base.__module__))
    return any(base.__name__ not in ("Module", "LightningModule", "_DeviceDtypeModuleMixin") for base in bases)


@lru_cache(maxsize=1024)
def is_plain_layer(cls: type) -> bool:
    """Whether it is one of `torch.nn`'s own layers. Most of a policy is, and skips the slower tests."""
    return (
        issubclass(cls, nn.Module)
        and cls.__module__.startswith("torch.nn.modules.")
        and not issubclass(cls, LazyModuleMixin)
    )


@lru_cache(maxsize=1024)
def _is_training_machinery(cls: type) -> bool:
    names = ("Trainer", "Fabric", "Optimizer", "DataLoader", "Logger", "Run")
    return any(base.__name__ in names and is_library(base.__module__) for base in cls.__mro__)


def is_torchs(value: object) -> bool:
    cls: type = type(value)
    return is_plain_layer(cls) or package_of(cls) == "torch"


def is_transparent(value: object) -> bool:
    """Whether its attributes count as the policy's state. A library's objects do not, unless they are data."""
    if not has_library_class(value):
        return True
    return package_of(type(value)) in _DATA_PACKAGES or is_a(
        value, "RunningMeanStd", "Distribution", "Transform", "Rewindable"
    )


def referent(reference: Any) -> object:
    """The target of a weak reference or proxy. A proxy shows it only as the owner of its methods."""
    return reference() if type(reference) is ReferenceType else getattr(reference.__repr__, "__self__", None)


def is_code(value: object) -> bool:
    return issubclass(type(value), ModuleType | type) or hasattr(type(value), "__get__")
