"""An object's state as a flat table of digests by path, for comparing two times, copies or processes.

It is used for an env's description, and for the settings that an env's code reads. Workers that only step envs need it,
so it does not import torch.
"""

import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import (
    has_library_class,
    is_a,
    is_config,
    is_users,
    package_of,
    uncompiled,
)
from rl_eval_callback.support.walking.code import with_inner
from rl_eval_callback.support.walking.holders import ABSENT, View
from rl_eval_callback.support.walking.parts import WRAPPERS, attributes_of, contents_of, parts_of_wrapper, wrapped_by

Path = tuple[Hashable, ...]
"""The keys, indices and attribute names that lead from the root to a value."""
Entries = dict[Path, Hashable]
"""A digest for each path. Equal data has equal digests, and what is not data, such as a lock, has None."""
Parts = Mapping[Any, Any]
PartsOf = Callable[[Any], Parts | None]
"""A function that gives a value's parts by key, or None for a value that the walk should not enter."""

ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, Enum, range, slice, PurePath)
_COMMON_ATOMS = frozenset({bool, int, float, str, type(None)})
_NAMED = (type, ModuleType, BuiltinFunctionType, np.ufunc)
_CONTAINERS = (list, tuple, deque, dict)
_LONGEST_TO_WALK = 256
"""A container with more items than this is pickled whole, which is much quicker."""


class Node(NamedTuple):
    """One value that a walk has met."""

    path: Path
    value: Any
    is_leaf: bool


class MetBefore(NamedTuple):
    """Stands for an object that the walk meets a second time. `path` is where it was first met."""

    path: Path


def walk(root: object, parts_of: PartsOf, depth: int = 64, closed: Container[Path] = ()) -> Iterator[Node]:
    """Yield the root and all its parts. The order is breadth first, so each object gets its shortest path.

    What is at a `closed` path is yielded as it is, and not entered.
    """
    waiting: deque[tuple[Path, Any]] = deque([((), root)])
    seen: dict[int, tuple[Path, object]] = {}
    while waiting:
        path, value = waiting.popleft()
        if type(value) in _COMMON_ATOMS or (closed and path in closed):
            yield Node(path, value, True)
        elif id(value) in seen:
            yield Node(path, MetBefore(seen[id(value)][0]), True)
        elif (parts := parts_in(value, parts_of) if len(path) < depth else None) is None:
            yield Node(path, value, True)
        else:
            seen[id(value)] = path, value
            yield Node(path, value, False)
            waiting.extend([((*path, key), part) for key, part in parts.items()])


def parts_in(value: object, parts_of: PartsOf) -> Parts | None:
    if type(value) in _COMMON_ATOMS:
        return None
    try:
        return parts_of(value)
    except Exception:  # Such as a proxy that answers nothing, or a list that another thread adds to.
        return None


class Finder:
    """Looks up single paths beneath a root, which is quicker than walking all of it."""

    def __init__(self, root: object, parts_of: PartsOf) -> None:
        self._parts_of = parts_of
        self._parts: dict[Path, Parts | None] = {(): parts_in(root, parts_of)}

    def __call__(self, path: Path) -> Node | None:
        """The node at this path, or None if the path leads nowhere."""
        if path[:-1] not in self._parts and self(path[:-1]) is None:
            return None
        holder = self._parts[path[:-1]]
        if holder is None or path[-1] not in holder:
            return None
        value = holder[path[-1]]
        parts = self._parts[path] = parts_in(value, self._parts_of)
        return Node(path, value, parts is None)


def differing(one: Mapping[Path, object], other: Mapping[Path, object]) -> set[Path]:
    """The paths that only one table has, or at which the two hold unequal values."""
    return {path for path in one.keys() | other.keys() if (one.get(path, ABSENT),) != (other.get(path, ABSENT),)}


def is_under(path: Path, prefixes: Collection[Path]) -> bool:
    return any(path[:length] in prefixes for length in range(1, len(path) + 1))


def plain_parts(value: Any) -> Parts | None:
    """The items of a container, what a function holds, or the attributes of an object that may be data."""
    if isinstance(value, (*ATOMS, *_NAMED, *trees.ARRAYS, gym.Space)):
        return None
    if isinstance(value, _CONTAINERS):
        if len(value) > _LONGEST_TO_WALK:
            return None
        if not isinstance(value, dict) and _COMMON_ATOMS.issuperset(map(type, value)):
            return None
        return {key if type(key) in _COMMON_ATOMS else _name_of(key): item for key, item in contents_of(value).items()}
    if isinstance(value, FunctionType):
        return _held_by(uncompiled(value))
    if isinstance(value, WRAPPERS):
        return parts_of_wrapper(value)
    if package_of(type(value)) == "omegaconf" and is_config(value):
        return plain_parts(sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False))
    is_data = is_a(value, "Namespace", "SimpleNamespace", "RunningMeanStd", "Module", "EnvSpec")
    if (is_data or not has_library_class(value)) and not is_a(value, "LightningModule"):
        return attributes_of(value) or None
    return None


def digest_of(node: Node) -> Hashable:
    """A node's digest. For a node that has parts, it covers only what their own entries do not show."""
    value = node.value
    if node.is_leaf:
        return digest(value)
    if isinstance(value, FunctionType):
        function = uncompiled(value)
        name = function.__code__.co_qualname
        # Lambdas share one name.
        return function.__globals__.get("__name__"), name, code_checksum(function.__code__) if "<" in name else None
    return type(value).__name__, len(value) if isinstance(value, list | tuple | deque) else None


def digest(value: Any) -> Hashable:
    """A digest of a whole value, or None if the value is not data."""
    if type(value) in _COMMON_ATOMS:
        return repr(value)
    if type(value) is MetBefore:
        return value
    with suppress(Exception):  # Such as a lazy tensor, or a list of handles.
        if isinstance(value, trees.ARRAYS):
            return tuple(value.shape), trees.digest(value)
        if isinstance(value, bytes | bytearray):
            return zlib.crc32(value)
        if isinstance(value, (*ATOMS, gym.Space)) or is_a(value, "dtype", "device"):
            return repr(value)
        if isinstance(value, _NAMED):
            return _name_of(value)
        if isinstance(value, set | frozenset):
            return zlib.crc32(repr(sorted(map(_name_of, value))).encode())
        if isinstance(value, _CONTAINERS):
            return repr(value) if len(value) <= _LONGEST_TO_WALK else zlib.crc32(pickle.dumps(value))
        if is_a(value, "ListConfig"):
            return repr(value)
    return None


def is_data(value: object) -> bool:
    """Whether `digest` tells such values apart."""
    kinds = (*ATOMS, *_NAMED, *_CONTAINERS, set, frozenset, bytearray, gym.Space, np.ndarray)
    return issubclass(type(value), kinds) or is_a(value, "Tensor", "dtype", "device", "ListConfig")


@lru_cache(maxsize=4096)
def code_checksum(code: CodeType) -> int:
    """A checksum of compiled code. Comments and line numbers do not change it."""
    parts = [(each.co_code, each.co_names, list(map(_name_of, each.co_consts))) for each in with_inner(code)]
    return zlib.crc32(repr(parts).encode())


def _name_of(value: Any) -> str:
    """A text for the value that is the same in every process, so it holds no address."""
    if isinstance(value, ATOMS):
        return repr(value)
    if isinstance(value, tuple):
        return repr(list(map(_name_of, value)))
    if isinstance(value, frozenset):
        return repr(sorted(map(_name_of, value)))
    if isinstance(value, ModuleType | np.ufunc):
        return value.__name__
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return repr(value) if is_config(value) else type(value).__name__


def _held_by(function: FunctionType) -> Parts:
    if not is_users(function.__globals__.get("__name__")):  # A decorator's own variables are machinery.
        return wrapped_by(function)
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    return defaults | View.of_closure(function).copy() if function.__closure__ else defaults


class Watch:
    """Follows some entries over time, and tells the changes that our own envs make from everyone else's."""

    def __init__(self, entries: Entries) -> None:
        self._last = entries
        self._own: set[Path] = set()
        """The paths that our envs change, such as a counter or a simulator's note that it has started."""
        self._caches: set[Path] = set()
        """The tables to which our envs add entries by number."""

    def changed(self, entries: Entries) -> set[Path]:
        """The paths at which these entries differ from the last ones recorded."""
        return set() if entries == self._last else differing(self._last, entries)

    def foreign(self, paths: Collection[Path]) -> set[Path]:
        """Those of the paths that our own envs have never been seen to change."""
        return {path for path in paths if not is_under(path, self._own) and not self._is_cached(path)}

    def restart(self, entries: Entries) -> None:
        self._last = entries

    def note_own(self, entries: Entries) -> None:
        """Record the entries after our envs have run, and count the changes as theirs.

        An entry that they have only filled in does not count, since the user may still change it.
        """
        for path in self.changed(entries):
            if self._last.get(path) not in (None, repr(None)):
                self._own.add(path)
            elif path[:-1] in self._last and not isinstance(path[-1], str):
                self._caches.add(path[:-1])
        self._last = entries

    def _is_cached(self, path: Path) -> bool:
        return any(path[:at] in self._caches and not isinstance(path[at], str) for at in range(len(path)))
