"""The plain data in a single env's attributes, which can be compared and put back.

It is read at every reset, so it covers less than a `Description` does, and is much quicker.
"""

from collections import deque
from collections.abc import Collection
from enum import Enum
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.wrappers import is_statistics
from rl_eval_callback.support import trees
from rl_eval_callback.support.entries import MetBefore, Path, differing, walk
from rl_eval_callback.support.foreign import Env, has_library_class, is_a, is_library, is_users, lineage, package_of
from rl_eval_callback.support.generators import generator_state
from rl_eval_callback.support.walking.holders import ABSENT

Table = dict[Any, Any]
"""The attributes of an object, or a dict whose keys are names."""

_ATOMS = frozenset({bool, int, float, str, type(None)})
_SINGLE_VALUES = (int, float, str, type(None), np.generic, Enum)
_CONTAINERS = (list, tuple, deque, set, dict)
_READINGS_OF_HOLDERS = (list, bytes, type, MetBefore)
_GENERATORS = ("Generator", "RandomState", "Random")
_DEPTH, _MOST_ITEMS, _BYTES_FOR_AN_ITEM = 5, 4096, 64
"""Of an attribute that holds more than this, only the size is read."""
_HANDLE = object()


class PlainState:
    """The env's plain data at one moment. Layers that Gymnasium defines, and the `skipped` paths, are left out."""

    def __init__(self, env: Env, skipped: Collection[Path]) -> None:
        self.env = env
        own = [(depth, each) for depth, each in enumerate(layers(env)) if not has_library_class(each)]
        self._layers = {depth: each for depth, each in own if not is_statistics(type(each))}
        self._tables_by_id = {id(self._layers): self._layers} | {id(each): vars(each) for each in self._layers.values()}
        self._packages = frozenset(package_of(type(each)) for _, each in own)
        self.readings, self._tables = self._read(skipped)
        self._values: dict[Path, Any] = {path: self._tables[path[:-1]].get(path[-1]) for path in self.readings}

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def changes(self, skipped: Collection[Path], shared: Collection[Path]) -> set[Path]:
        """The paths that hold other data by now. Of the `shared` ones, only another object counts."""
        now, tables = self._read(skipped, shared)
        then = {
            path: id(self._values[path]) if path in shared else reading
            for path, reading in self.readings.items()
            if path[:-1] in tables and path not in skipped
        }
        # A handle that has been opened since, such as a window, is no data.
        return set() if now == then else {path for path in differing(now, then) if now.get(path) is not _HANDLE}

    def shared_with(self, other: "PlainState") -> set[Path]:
        """The paths at which two envs hold one and the same container or object, which is then the user's."""
        if self.env is other.env:
            return set()
        holders = (path for path, reading in self.readings.items() if isinstance(reading, _READINGS_OF_HOLDERS))
        return {path for path in holders if self._values[path] is other._values.get(path)}

    def put_back(self, paths: Collection[Path]) -> None:
        """Give these attributes of the layers their old objects. Nothing inside an object is written to."""
        if not paths or self._has_new_handle():  # What was set up together with that handle must stay with it.
            return
        for path in paths:
            if (value := self._values.get(path, ABSENT)) is ABSENT:
                self._tables[path[:1]].pop(path[1], None)
            else:
                self._tables[path[:1]][path[1]] = value

    def _has_new_handle(self) -> bool:
        now, _ = self._read(skipped=())
        new = [path for path, reading in now.items() if reading is _HANDLE and self.readings.get(path) is not _HANDLE]
        classes: dict[Path, type] = {(depth,): type(each) for depth, each in enumerate(layers(self.env))}
        members = (getattr(classes.get(path[:-1]), str(path[-1]), None) for path in new)
        return not all(isinstance(each, cached_property) for each in members)  # Its value stands by itself.

    def _read(
        self, skipped: Collection[Path], shared: Collection[Path] = ()
    ) -> tuple[dict[Path, object], dict[Path, Table]]:
        readings: dict[Path, object] = {}
        tables: dict[Path, Table] = {}
        for path, value, is_leaf in walk(self._layers, self._table_of, _DEPTH, closed={*skipped, *shared}):
            if not is_leaf:
                table = tables[path] = cast(Table, self._table_of(value))
            if len(path) < 2 or path in skipped:  # A layer itself is no attribute.
                continue
            if path in shared:
                readings[path] = id(value)
            elif not is_leaf:
                readings[path] = list(table) if table is value else type(value)
            elif (type(value) in _ATOMS and value == value) or type(value) is MetBefore:
                readings[path] = value
            else:
                try:
                    readings[path] = self._reading(value, _MOST_ITEMS)
                except Exception:  # Such as a sparse tensor, or a list that another thread adds to.
                    readings[path] = _HANDLE
        return readings, tables

    def _table_of(self, value: Any) -> Table | None:
        kind: type = type(value)
        if id(value) in self._tables_by_id:
            return self._tables_by_id[id(value)]
        if _has_plain_attributes(kind, self._packages):
            return getattr(value, "__dict__", None)
        is_table = issubclass(kind, dict) and len(value) <= _MOST_ITEMS and {str}.issuperset(map(type, value))
        return value if is_table else None

    def _reading(self, value: Any, room: int) -> object:
        """Something that equals another reading if the data does. It covers about `room` items."""
        kind: type = type(value)
        if issubclass(kind, np.ndarray) or kind.__name__ == "Tensor":
            fits = value.nbytes <= room * _BYTES_FOR_AN_ITEM
            return trees.to_numpy(value).tobytes() if fits else tuple(value.shape)
        if issubclass(kind, _SINGLE_VALUES):
            if isinstance(value, np.generic):  # It would be compared with each item of a list.
                return value.tobytes(), value.dtype.str
            return value if value == value else "nan"
        if issubclass(kind, _CONTAINERS):
            if len(value) > room:
                return len(value)
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            if not _ATOMS.issuperset(map(type, items)):
                items = [self._reading(each, room // (len(value) + 1)) for each in items]
            return items
        if is_a(value, *_GENERATORS):
            return generator_state(value)
        return _HANDLE if (table := self._table_of(value)) is None else self._reading(table, room)


@lru_cache(maxsize=1024)
def _has_plain_attributes(kind: type, packages: frozenset[str]) -> bool:
    """Whether the class is part of the env's own code. Another library's objects are left to that library."""
    is_own = not is_library(kind.__module__) and (package_of(kind) in packages or is_users(kind.__module__))
    return kind is SimpleNamespace or (
        is_own and lineage(kind).isdisjoint(("Module", "Space", "Enum", "type", "dict", "list"))
    )
