"""A shallow copy of one holder, and the places in it that can be read, compared and put back."""

import math
import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_eval_callback.support import trees
from rl_eval_callback.support.walking.holders import ABSENT, CopiesOnAccess, Holder, View, entries_of, items_of
from rl_eval_callback.support.walking.kinds import SCALARS
from rl_eval_callback.support.walking.structure import MANY

WHOLE: Any = object()
"""The key of a sequence or an array, which changes and is put back as a whole."""


class Record(ABC):
    """What a holder held when the journal first saw it."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.contents = holder.contents
        self.saved = {WHOLE: self.read(WHOLE)}

    @abstractmethod
    def read(self, key: Hashable) -> Any:
        """The value now, in a form that `write` can put back."""

    @abstractmethod
    def write(self, key: Hashable, value: Any) -> None: ...

    @abstractmethod
    def holds(self, key: Hashable, value: Any) -> bool: ...

    def changed_keys(self) -> list[Hashable]:
        return [] if self.holds(WHOLE, self.saved[WHOLE]) else [WHOLE]

    def is_long_and_looks_unchanged(self) -> bool:
        """Whether a quick test spares us comparing every entry, as of a replay buffer."""
        return False


class MappingRecord(Record):
    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.contents = holder.contents
        self.saved = entries_of(self.contents)

    def read(self, key: Hashable) -> Any:
        contents = self.contents
        return dict.get(contents, key, ABSENT) if isinstance(contents, dict) else contents.get(key, ABSENT)

    def write(self, key: Hashable, value: Any) -> None:
        contents, is_there = self.contents, self.read(key) is not ABSENT
        if value is not ABSENT:
            contents[key] = value
        elif is_there:
            del contents[key]
        if isinstance(contents, OrderedDict) or (isinstance(contents, dict) and value is not ABSENT and not is_there):
            self._restore_order()

    def _restore_order(self) -> None:
        """Put the keys back in their saved order, by which a dict that serves as a queue or a cache evicts."""
        contents = self.contents
        order = [key for key in self.saved | entries_of(contents) if key in contents]
        if order != list(contents):
            for key in order:
                value = self.read(key)
                del contents[key]
                contents[key] = value

    def holds(self, key: Hashable, value: Any) -> bool:
        return _is_same(self.read(key), value)

    def changed_keys(self) -> list[Hashable]:
        now, saved = entries_of(self.contents), self.saved
        if len(now) == len(saved) and all(map(is_, now.values(), saved.values())) and now.keys() == saved.keys():
            return []
        changed = [key for key in saved | now if not _is_same(now.get(key, ABSENT), saved.get(key, ABSENT))]
        if not changed and isinstance(self.contents, OrderedDict):
            return [key for key, other in zip(saved, now, strict=True) if key != other][:1]
        return changed

    def is_long_and_looks_unchanged(self) -> bool:
        return len(self.saved) > MANY and len(self.contents) == len(self.saved)


class SequenceRecord(Record):
    def is_long_and_looks_unchanged(self) -> bool:
        contents, saved = self.contents, self.saved[WHOLE]
        if not MANY < len(saved) == len(contents) or isinstance(contents, set):
            return MANY < len(saved) == len(contents)
        return (contents.plain if isinstance(contents, CopiesOnAccess) else type(contents)).__getitem__(
            contents, -1
        ) is saved[-1]

    def read(self, key: Hashable) -> list[Any]:
        return items_of(self.contents)

    def write(self, key: Hashable, value: list[Any]) -> None:
        contents = self.contents
        if isinstance(contents, set):
            contents.clear()
            contents.update(value)
        elif not self.holds(key, value):
            if hasattr(contents, "clear"):
                contents.clear()
            else:
                del contents[:]
            contents.extend(value)

    def holds(self, key: Hashable, value: list[Any]) -> bool:
        if isinstance(self.contents, set):
            return self.contents == set(value)
        now = items_of(self.contents)
        return len(now) == len(value) and (all(map(is_, now, value)) or all(map(_is_same, now, value)))


class ArrayRecord(Record):
    def read(self, key: Hashable) -> trees.Array:
        return trees.copy_leaf(self.contents)

    def write(self, key: Hashable, value: trees.Array) -> None:
        array = self.contents
        if self.holds(key, value):  # Writing only what changed leaves alone the autograd graphs that hold a tensor.
            return
        if isinstance(array, np.ndarray):
            array[...] = value
        elif array.shape != value.shape:
            array.data = value.clone()
        else:
            with torch.inference_mode(array.is_inference()):
                array.data.copy_(value)

    def holds(self, key: Hashable, value: trees.Array) -> bool:
        return trees.same_leaf(self.contents, value)


class Place(NamedTuple):
    """One attribute or entry, or a whole sequence or array."""

    record: Record
    key: Hashable

    @property
    def name(self) -> str:
        holder = self.record.holder
        return holder.path if self.key is WHOLE else holder.name(self.key)

    @property
    def owner(self) -> object:
        return self.record.holder.owner

    @property
    def saved(self) -> Any:
        return self.record.saved.get(self.key, ABSENT)

    @property
    def is_loose(self) -> bool:
        """Whether it belongs to no object: a closure's variable, a global, or an entry of such a container."""
        return "." not in re.sub(r"\[.*?\]", "", self.name)

    @property
    def is_new_entry(self) -> bool:
        """Whether it is a key that a dict did not have."""
        holder = self.record.holder
        return self.saved is ABSENT and isinstance(holder.contents, dict) and not holder.is_attributes

    def read(self) -> Any:
        return self.record.read(self.key)

    def write(self, value: object) -> None:
        self.record.write(self.key, value)

    def holds(self, value: object) -> bool:
        return self.record.holds(self.key, value)


def record_of(holder: Holder) -> Record:
    if isinstance(holder.contents, trees.ARRAYS):
        return ArrayRecord(holder)
    return MappingRecord(holder) if isinstance(holder.contents, dict | View) else SequenceRecord(holder)


def size_of(array: trees.Array) -> int | None:
    """The number of values in an array, or None if it cannot be copied and compared."""
    if isinstance(array, torch.Tensor):
        unusual = array.layout != torch.strided or array.is_meta or array.is_quantized or array.is_nested
        if trees.is_lazy(array) or unusual:
            return None
    return math.prod(array.shape)


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, (*SCALARS, str)) and type(one) is type(other) and bool(one == other))


def names_of(places: Iterable[Place]) -> str:
    names = list(dict.fromkeys(f"`{place.name}`" for place in places))
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
