"""From encoded data back to values. No class is taken from the checkpoint: it is a builtin, or the module's own."""

import copy
from collections import defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from rl_eval_callback.checkpoints.data.encoding import FACTORIES, MAPPINGS, OWN, Encoded
from rl_eval_callback.checkpoints.data.measuring import COLLECTIONS, PLAIN
from rl_eval_callback.support import trees

_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in COLLECTIONS}


class OwnFactory(Exception):
    """Raised for a `defaultdict` with the user's own factory, where the module has no such dict to fill."""


class Decoder:
    """Turns encoded data back into values. It raises `ValueError`, `KeyError` or `TypeError` for anything else."""

    def __init__(self, accelerator: torch.device | str = "cpu", protected: Iterable[int] = ()) -> None:
        """`accelerator` takes the tensors that lay on one. Objects whose identity is `protected` are not written."""
        self._accelerator, self._protected = accelerator, set(protected)
        self._decoded: dict[int, tuple[Encoded, Any]] = {}

    def __call__(self, encoded: Encoded, current: Any = None) -> Any:
        """Decode one value. `current`, which it replaces, lends its class and device, or is filled and returned."""
        if type(encoded) in PLAIN:
            return encoded
        # Where training kept one object, the module may have two. Each of those is then filled.
        if id(encoded) not in self._decoded or self._may_fill(encoded, current):
            self._decoded[id(encoded)] = encoded, self._decode(encoded, current)
        return self._decoded[id(encoded)][1]

    def protect(self, value: object) -> None:
        self._protected.add(id(value))

    def _may_fill(self, encoded: Encoded, current: Any) -> bool:
        is_asked = encoded.get("in_place") or isinstance(current, torch.nn.Parameter)
        return bool(is_asked) and current is not None and id(current) not in self._protected

    def _decode(self, encoded: Encoded, current: Any) -> Any:
        kind, fills = encoded["kind"], self._may_fill(encoded, current)
        if fills:  # Only once: two names for one blank array may have got an array each in training.
            self.protect(current)
        if kind == "tensor":
            return self._tensor(encoded, current, fills)
        if kind == "bytes":
            return encoded["values"].encode("latin-1")
        if kind in ("array", "scalar"):
            return _array(encoded, current, fills)
        if kind in _COLLECTIONS:
            return self._collection(encoded, current if isinstance(current, _COLLECTIONS[kind]) else None, fills)
        if kind == "TensorDict":
            return self._tensordict(encoded, current if trees.is_tensordict(current) else None)
        return self._mapping(encoded, current if isinstance(current, MAPPINGS[kind]) else None, fills)

    def _tensor(self, encoded: Encoded, current: Any, fills: bool) -> torch.Tensor:
        values: torch.Tensor = encoded["values"]
        if not isinstance(values, torch.Tensor):
            raise TypeError(f"A tensor's values are a {type(values).__name__}.")
        device = self._accelerator if encoded["on_accelerator"] else "cpu"
        if not isinstance(current, torch.Tensor):
            return values.detach().to(device, copy=True)
        # The precision is the Trainer's choice, or the deployer's.
        both = values, current
        follows = all(map(trees.is_float, both)) and any(map(trees.is_half_precision, both))
        device = current.device if fills or not current.is_cpu else device
        values = values.detach().to(device, current.dtype if follows else values.dtype, copy=True)
        if not fills or trees.is_lazy(current) or current.is_inference():
            return values
        if (current.shape, current.dtype) == (values.shape, values.dtype) and current.is_contiguous():
            current.data.copy_(values)
        else:
            current.data = values
        return current

    def _collection(self, encoded: Encoded, current: Any, fills: bool) -> Any:
        kind, before = encoded["kind"], list(current) if isinstance(current, list | tuple | deque) else []
        items = self._items(encoded["items"], lambda at, _: before[at] if at < len(before) else None)
        if "fields" in encoded:
            is_alike = list(getattr(current, "_fields", ())) == encoded["fields"]
            return (type(current) if is_alike else namedtuple("Fields", encoded["fields"], rename=True))(*items)
        if current is None or kind in ("tuple", "frozenset"):
            return deque(items, encoded["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](items)
        target = current if fills else copy.copy(current)
        target.clear()
        (target.update if kind == "set" else target.extend)(items)
        return target

    def _mapping(self, encoded: Encoded, current: Any, fills: bool) -> Any:
        if current is None:
            if encoded.get("factory") == OWN:
                raise OwnFactory
            cls = MAPPINGS[encoded["kind"]]
            target: Any = defaultdict(FACTORIES.get(encoded.get("factory"))) if cls is defaultdict else cls()
        else:
            target = current if fills else copy.copy(current)
        before, factory = dict(target), getattr(target, "default_factory", None) if current is not None else None
        keys = self._items(encoded["keys"])

        def earlier(at: int, item: Encoded) -> Any:
            """The value that an item replaces. A table of tables gets new inner ones from its own factory."""
            is_new_table = isinstance(item, dict) and item["kind"] == "defaultdict" and keys[at] not in before
            return factory() if factory and is_new_table else before.get(keys[at])

        items = self._items(encoded["items"], earlier)
        target.clear()
        for key, item in zip(keys, items, strict=True):
            target[key] = item
        return target

    def _items(self, encoded: Encoded, earlier: Callable[[int, Encoded], Any] = lambda *_: None) -> list[Any]:
        """Decode a container's items. `earlier` gives the value that each replaces."""
        if isinstance(encoded, list):
            return [self(item, earlier(at, item)) for at, item in enumerate(encoded)]
        if encoded["kind"] == "columns":
            return list(zip(*map(self._items, encoded["columns"]), strict=True))
        return [row.copy() for row in _array(encoded, None, False)]

    def _tensordict(self, encoded: Encoded, current: Any) -> Any:
        from tensordict import TensorDict

        keys = self._items(encoded["keys"])
        items = self._items(encoded["items"], lambda at, _: None if current is None else current.get(keys[at], None))
        entries = dict(zip(keys, items, strict=True))
        if current is not None and all(current.get(key, None) is item for key, item in entries.items()):
            return current
        return TensorDict(entries, encoded["batch_size"])


def _array(encoded: Encoded, current: Any, fills: bool) -> Any:
    name = encoded["dtype"]
    if name != "str" and np.dtype(name).kind not in "biufc":
        raise ValueError(f"An array has the type {name}.")
    values = trees.to_numpy(encoded["values"])
    array = (values.astype(name) if isinstance(values, np.ndarray) else np.array(values, name)).reshape(
        encoded["shape"]
    )
    if encoded["kind"] == "scalar":
        return array[()]
    is_alike = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (array.shape, array.dtype)
    if not (fills and is_alike and current.flags.writeable):
        return array
    current[...] = array
    return current
