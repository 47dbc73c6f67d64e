"""Data as tensors and builtins, which `torch.load(weights_only=True)` opens.

A number, a boolean, a text and None stand for themselves. Anything else is a dict with its `kind`. That has `in_place`
if the object is one that the module had from the start, so that whoever else holds it must see its new contents too.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container
from typing import Any, TypeAlias

import numpy as np
import torch

from rl_eval_callback.checkpoints.data.measuring import COLLECTIONS, PLAIN, columns_of, is_mapping, stacked
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.support.walking.holders import entries_of, items_of

Encoded: TypeAlias = Any

MAPPINGS = {each.__name__: each for each in (defaultdict, Counter, OrderedDict, dict)}
FACTORIES = {each.__name__: each for each in (int, float, bool, list, dict, set)}
OWN = "own"
"""The name for any other factory, which no file can hold."""
_AS_A_LIST = 64
"""The most values of an array that is stored as a list. Each tensor is an entry of the archive, which is slow."""


class Encoder:
    """Turns data into tensors and builtins, which are copies. An object that is met twice is encoded once."""

    def __init__(self, original: Container[int] = (), replacements: Replacements | None = None) -> None:
        """`original` has the identities of the objects to mark `in_place`. `replacements` are averaged tensors."""
        self._original, self._replacements = original, replacements or {}
        self._encoded: dict[int, Encoded] = {}
        self.met: dict[int, object] = {}
        """The arrays and containers so far, by identity."""

    def __call__(self, value: Any) -> Encoded:
        """Encode a value that `measure` accepts."""
        if type(value) in PLAIN:
            return value
        if id(value) not in self.met:
            self.met[id(value)] = value
            mark = {"in_place": True} if id(value) in self._original else {}
            self._encoded[id(value)] = self._encode(value) | mark
        return self._encoded[id(value)]

    def _encode(self, value: Any) -> dict[str, Any]:
        if isinstance(value, torch.Tensor):
            values = self._replacements.get(id(value), value).detach().to("cpu", copy=True)
            return {"kind": "tensor", "values": values, "on_accelerator": not value.is_cpu}
        if type(value) is bytes:
            return {"kind": "bytes", "values": value.decode("latin-1")}
        if isinstance(value, np.ndarray | np.generic):
            return _array(value)
        if is_mapping(value):
            entries = entries_of(value)
            return _mapping(value) | {"keys": self._items(list(entries)), "items": self._items(list(entries.values()))}
        return _collection(value) | {"items": self._items(items_of(value))}

    def _items(self, items: list[Any]) -> Encoded:
        """Encode items as a list; or, if they are many and alike, as their columns or as one array."""
        if (columns := columns_of(items)) is not None:
            return {"kind": "columns", "columns": list(map(self._items, columns))}
        return list(map(self, items)) if (block := stacked(items)) is None else _array(block)


def _array(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    kind = array.dtype.kind
    if kind == "U" or (array.size <= _AS_A_LIST and kind != "c"):
        values = array.reshape(-1).tolist()
    else:  # Torch lacks the wider unsigned types. Their bits survive the way there and back.
        dtype = np.int64 if kind == "u" and array.itemsize > 1 else array.dtype.name
        values = torch.from_numpy(array.astype(dtype, order="C"))
    form = {"dtype": "str" if kind == "U" else array.dtype.name, "shape": list(array.shape)}
    return {"kind": "scalar" if isinstance(value, np.generic) else "array", "values": values, **form}


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"kind": "TensorDict", "batch_size": list(value.batch_size)}
    kind = next(name for name, cls in MAPPINGS.items() if isinstance(value, cls))
    factory = value.default_factory if isinstance(value, defaultdict) else None
    name = next((name for name, each in FACTORIES.items() if each is factory), OWN)
    return {"kind": kind} if factory is None else {"kind": kind, "factory": name}


def _collection(value: Any) -> dict[str, Any]:
    kind = {"kind": next(cls.__name__ for cls in COLLECTIONS if isinstance(value, cls))}
    if isinstance(value, deque):
        return kind | {"maxlen": value.maxlen}
    return kind | {"fields": list(value._fields)} if hasattr(value, "_fields") else kind
