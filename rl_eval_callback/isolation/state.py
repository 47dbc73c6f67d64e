"""The mutable state within a reach: saved, compared and put back."""

import math
from collections import deque
from collections.abc import Iterator
from types import CellType
from typing import Any

import torch
from torch import nn

from rl_eval_callback.foreign import attributes_of
from rl_eval_callback.isolation.reach import MODULE_INTERNALS, SCALARS, Reach
from rl_eval_callback.trees import ARRAYS, copy_leaf, is_lazy, leaves, same_leaf

# Anything larger is weights or experience, which acting does not write to.
LARGEST_STATE = 2**22
LARGEST_FROZEN_PARAMETER = 2**16

_ABSENT = object()


class Slot:
    """One place that holds a value, with a copy of what it held."""

    def __init__(self, owner: str, name: str, holder: Any, key: Any, was_absent: bool = False) -> None:
        self.owner = owner
        self.name = name
        self._holder = holder
        self._key = key
        self._saved: Any = _ABSENT if was_absent else self.value
        self._items = list(self._saved) if isinstance(self._saved, deque) else None
        self._contents = [
            (leaf, copy_leaf(leaf))
            for _, leaf in leaves(self._saved if isinstance(self._saved, (*ARRAYS, tuple)) else None)
            if not is_lazy(leaf) and math.prod(leaf.shape) <= LARGEST_STATE
        ]

    @property
    def value(self) -> Any:
        if isinstance(self._holder, CellType):
            return self._holder.cell_contents
        try:
            return self._holder[self._key]
        except LookupError:
            return _ABSENT

    def assign(self, value: Any) -> None:
        if isinstance(self._holder, CellType):
            self._holder.cell_contents = value
        elif value is _ABSENT:
            del self._holder[self._key]
        else:
            self._holder[self._key] = value

    def copy(self) -> "Slot":
        """The same place, remembering what it holds now."""
        return Slot(self.owner, self.name, self._holder, self._key)

    def moved(self) -> bool:
        now = self.value
        if now is self._saved:
            if self._items is not None:
                return len(now) != len(self._items) or any(a is not b for a, b in zip(now, self._items, strict=True))
            return not all(same_leaf(leaf, copy) for leaf, copy in self._contents)
        if isinstance(now, SCALARS) and isinstance(self._saved, SCALARS):
            return bool(now != self._saved)
        arrays = [leaf for _, leaf in leaves(now)]
        if arrays and len(arrays) == len(self._contents):
            return not all(same_leaf(leaf, copy) for leaf, (_, copy) in zip(arrays, self._contents, strict=True))
        return True

    def restore(self) -> None:
        if self.value is not self._saved:
            self.assign(self._saved)
        if self._items is not None:
            self._saved.clear()
            self._saved.extend(self._items)
        for leaf, copy in self._contents:
            # Writing only what changed leaves alone the autograd graphs that hold these tensors.
            if same_leaf(leaf, copy):
                continue
            if not isinstance(leaf, torch.Tensor):
                leaf[...] = copy
            elif leaf.shape != copy.shape:
                leaf.data = copy.clone()
            else:
                with torch.inference_mode(leaf.is_inference()):
                    leaf.data.copy_(copy)


class SavedState:
    """Every slot within a reach, as it is now."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._slots = [*_object_slots(reach), *_loose_slots(reach)]
        self._attributes = {path: set(attributes_of(holder)) for path, holder in reach.objects.items()}

    def slots(self) -> list[Slot]:
        """The saved slots, and one for each attribute that the reached code has added since."""
        added = [
            Slot(path, f"{path}.{name}", attributes_of(holder), name, was_absent=True)
            for path, holder in self._reach.objects.items()
            for name in sorted((attributes_of(holder).keys() - self._attributes[path]) & self._reach.names)
        ]
        return self._slots + added

    def restore(self) -> None:
        for slot in self.slots():
            slot.restore()


def _object_slots(reach: Reach) -> Iterator[Slot]:
    for path, holder in reach.objects.items():
        attributes = attributes_of(holder)
        for name, value in attributes.items():
            if name not in MODULE_INTERNALS and (name in reach.names or isinstance(value, torch.Tensor)):
                yield Slot(path, f"{path}.{name}", attributes, name)
        if isinstance(holder, nn.Module):
            for name in holder._buffers.keys():  # noqa: SIM118 (TorchScript's table is not iterable)
                yield Slot(path, f"{path}.{name}", holder._buffers, name)
            for name, value in holder._parameters.items():
                if _is_small_and_frozen(value):
                    yield Slot(path, f"{path}.{name}", holder._parameters, name)


def _is_small_and_frozen(parameter: torch.Tensor | None) -> bool:
    """Some normalizers keep their statistics in such parameters."""
    if parameter is None or parameter.requires_grad or is_lazy(parameter):
        return False
    return parameter.numel() <= LARGEST_FROZEN_PARAMETER


def _loose_slots(reach: Reach) -> Iterator[Slot]:
    """Arrays in closures, globals and containers. A lone number there is the user's own tally, and is left to run."""
    for name, cell in reach.cells.items():
        if isinstance(cell.cell_contents, (*ARRAYS, float)):
            yield Slot(name, name, cell, None)
    for namespace, name in reach.globals:
        if isinstance(namespace[name], ARRAYS):
            yield Slot(name, name, namespace, name)
    for path, container in reach.containers.items():
        if isinstance(container, dict) and any(isinstance(item, ARRAYS) for item in container.values()):
            yield from (Slot(path, f"{path}[{key!r}]", container, key) for key in container)
        elif isinstance(container, dict) and "." in path:  # An attribute, such as the hparams.
            numbers = [key for key, item in container.items() if isinstance(item, SCALARS)]
            yield from (Slot(path, f"{path}[{key!r}]", container, key) for key in numbers)
        elif isinstance(container, list):
            arrays = [index for index, item in enumerate(container) if isinstance(item, ARRAYS)]
            yield from (Slot(path, f"{path}[{index}]", container, index) for index in arrays)
