"""Compare a setting by its contents, between two times or two processes."""

import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import (
    has_library_class,
    is_a,
    is_config,
    is_env,
    is_users,
    package_of,
    uncompiled,
)
from rl_eval_callback.support.lazy_torch import Tensor

Contents = str | None
"""Equal for equal data. None for machinery, such as a handle, a lock or an env."""

_SHOWN_WHOLE = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, Enum, range, slice, PurePath)
_LONGEST_TO_WALK = 256
"""Pickling is much quicker. Equal data may pickle differently, which costs only a needless copy."""
_PROGRESS = ("global_step", "current_epoch")


@dataclass(frozen=True)
class Comparer:
    ignored: Set[str] = frozenset()
    """The keys and attributes that are no settings."""
    read: Set[str] = frozenset()
    """Those that the code names. Only they count in a dict or a config that also holds machinery."""
    enters_machinery: bool = False
    """Whether they count in any other object too, such as a LightningModule."""

    def contents(self, value: Any, seen: dict[int, tuple[object, Contents]] | None = None) -> Contents:
        if issubclass(type(value), _SHOWN_WHOLE):
            return repr(value)
        seen = {} if seen is None else seen
        if id(value) not in seen:
            seen[id(value)] = value, "itself"
            parts = None
            with suppress(Exception):  # Such as a lazy tensor, or a proxy that answers nothing.
                parts = self._parts(value, partial(self.contents, seen=seen))
            seen[id(value)] = value, None if parts is None else f"#{zlib.crc32(repr(parts).encode())}"
        return seen[id(value)][1]

    def keep_ignored(self, own: Any, value: Any) -> None:
        """Give `value`, which is to replace `own`, the entries of `own` that are no settings."""
        ours, theirs = _table_of(own), _table_of(value)
        if ours is None or theirs is None or not self.ignored or self.contents(value) is None:
            return
        for key in list(theirs):
            if key in self.ignored and key in ours:
                theirs[key] = ours[key]
            elif key in self.ignored:
                del theirs[key]
            elif isinstance(theirs[key], dict) or is_config(theirs[key]):
                self.keep_ignored(ours.get(key), theirs[key])

    def _parts(self, value: Any, contents: Callable[[object], Contents]) -> object:
        """What has an equal `repr` for equal data; None for machinery."""
        if isinstance(value, trees.ARRAYS):
            return tuple(value.shape), trees.digest(value)
        if isinstance(value, type | ModuleType | BuiltinFunctionType | np.ufunc):
            return getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)
        if isinstance(value, gym.Space) or is_a(value, "dtype", "device"):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(str, map(contents, value)))
        if isinstance(value, list | tuple | dict) and len(value) > _LONGEST_TO_WALK:
            return zlib.crc32(pickle.dumps(value))
        if isinstance(value, list | tuple | deque):
            return list(map(contents, value))
        if (parts := _parts_of_callable(value)) is not None:
            return list(map(contents, parts))
        if package_of(type(value)) == "omegaconf" and is_config(value):
            return contents(sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False))
        if (table := _table_of(value)) is not None:
            entries = {key: item for key, item in table.items() if key not in self.ignored}
            if not all(map(contents, entries.values())):
                is_read = self.enters_machinery or isinstance(value, dict) or is_config(value)
                entries = {key: item for key, item in entries.items() if is_read and key in self.read}
                if not entries:
                    return None
            return type(value).__name__, [(contents(key), contents(item)) for key, item in entries.items()]
        named = self._read_in(value) if self.enters_machinery else {}
        return [(name, contents(item)) for name, item in named.items()] or None

    def _read_in(self, machinery: Any) -> dict[str, object]:
        names = self.read - self.ignored
        if is_a(machinery, "Trainer") and has_library_class(machinery):
            return {name: getattr(machinery, name) for name in _PROGRESS if name in names}
        if not names or is_env(machinery) or has_library_class(machinery):
            return {}
        own = getattr(machinery, "__dict__", {})
        tables = [own, *(own[kind] for kind in ("_modules", "_buffers", "_parameters") if is_a(machinery, "Module"))]
        return {name: table[name] for table in tables for name in sorted(names & table.keys())}


def _table_of(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or the attributes of an object that may be data."""
    if isinstance(value, dict):
        return value
    if isinstance(value, type | FunctionType | ModuleType | Enum | Tensor) or is_env(value):
        return None
    is_data = not has_library_class(value) or is_a(value, "Namespace", "SimpleNamespace", "RunningMeanStd")
    if (is_data or is_a(value, "Module", "EnvSpec")) and not is_a(value, "LightningModule"):
        return getattr(value, "__dict__", None) or None
    return None


def _parts_of_callable(value: Any) -> list[object] | None:
    value = uncompiled(value) if isinstance(value, FunctionType) else value
    if isinstance(value, FunctionType):
        code, module = value.__code__, value.__globals__.get("__name__")
        if not is_users(module):  # A decorator's own variables are machinery.
            return [module, code.co_qualname, getattr(value, "__wrapped__", None)]
        return [module, code.co_qualname, value.__defaults__, value.__kwdefaults__, _closure_of(value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    return [value.fget] if isinstance(value, property) else None


def _closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values
