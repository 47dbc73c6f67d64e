"""The numbers in a normalizer or a policy of the user's own, by the paths under which checkpoints store them.

A path starts with `normalizer` or `policy`, or with the name of a closure's variable or a global, and goes on as Python
would write it. Where two objects have one path, the second gets a `'`.
"""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rl_eval_callback.errors import EvalError
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import is_a
from rl_eval_callback.support.walking.holders import Holder, View
from rl_eval_callback.support.walking.kinds import MODULE_INTERNALS
from rl_eval_callback.support.walking.reach import Reach
from rl_eval_callback.support.walking.structure import MANY

_LARGEST_FROZEN_PARAMETER = 2**16
"""Some normalizers keep their statistics in frozen parameters. Larger ones are weights, which Lightning stores."""
_LARGEST_STATISTICS = 2**22
"""A value for each pixel of several cameras. A replay buffer that the policy adds to must not fill each checkpoint."""


class _Entry(NamedTuple):
    holder: Holder
    key: Any
    value: Any
    is_named: bool
    """Whether the code that is called leads to it."""


def values_of(normalizer: object, replacements: Replacements) -> dict[str, Any]:
    return _stored(_replaced(_entries(normalizer), replacements))


def _replaced(entries: dict[str, _Entry], replacements: Replacements) -> dict[str, _Entry]:
    """With each averaged tensor in place of the module's own."""
    return {path: each._replace(value=replacements.get(id(each.value), each.value)) for path, each in entries.items()}


def _stored(entries: Mapping[str, _Entry]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path, (holder, _, value, _) in entries.items():
        source = holder.contents.source if isinstance(holder.contents, View) else None
        if isinstance(value, torch.Tensor) and not trees.is_lazy(value) and not _is_weights(value):
            values[path] = {"tensor": value.detach().to("cpu", copy=True)}
        elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "fiu":
            values[path] = {"array": torch.tensor(np.array(value))}
        # A number in a global, or a whole one in a closure, is a constant of the code.
        elif type(value) in (int, float) and not isinstance(source, dict):
            is_constant = type(value) is int and isinstance(source, FunctionType)
            values |= {} if is_constant else {path: {"number": value}}
    return values


def restore(values: Mapping[str, Any], normalizer: object, replacements: Replacements | None = None) -> None:
    entries = _replaced(_entries(normalizer), replacements or {})
    found = {path: _find(path, entries) for path in values}
    if missing := sorted(path for path, entry in found.items() if entry is None):
        raise EvalError(f"The checkpoint's normalizer has {', '.join(missing)}, which this one lacks.")
    for path, entry in found.items():
        assert entry is not None
        _write(entry, values[path])


def arrays_of(policy: object) -> dict[str, Any]:
    """The arrays and floats that a policy reads and no state dict holds, such as statistics in NumPy."""
    entries = _entries(policy, "policy").items()
    return _stored({path: each for path, each in entries if _may_be_statistics(each) and not _is_in_state_dict(each)})


def restore_arrays(values: Mapping[str, Any], policy: object) -> None:
    """Not one that it lacks, or has in another shape as a cache may. A single number may have grown by broadcasting."""
    entries = _entries(policy, "policy")
    for path, stored in values.items():
        if (entry := _find(path, entries)) is not None:
            own, (theirs,) = getattr(entry.value, "shape", ()), stored.values()
            if math.prod(own) == 1 or getattr(theirs, "shape", ()) in (own, ()):
                _write(entry, stored)


def are_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Of two stored values."""
    return one.get("number") == other.get("number") and trees.same(one, other)


def _write(entry: _Entry, stored: Mapping[str, Any]) -> None:
    ((form, value),) = stored.items()
    if form == "tensor" and isinstance(entry.value, torch.Tensor):
        entry.value.data = value.to(entry.value.device, copy=True)
    else:
        entry.holder.contents[entry.key] = value.numpy().copy()[()] if form == "array" else copy.deepcopy(value)


def _may_be_statistics(entry: _Entry) -> bool:
    if not isinstance(entry.value, trees.ARRAYS):
        return entry.holder.near and entry.is_named and isinstance(entry.value, float | np.floating)
    largest = _LARGEST_STATISTICS if entry.is_named else _LARGEST_FROZEN_PARAMETER
    return entry.holder.near and (size_of(entry.value) or math.inf) <= largest


def _is_in_state_dict(entry: _Entry) -> bool:
    owner, table = entry.holder.owner, entry.holder.contents
    if not isinstance(owner, nn.Module):
        return False
    return table is owner._parameters or (
        table is owner._buffers and entry.key not in owner._non_persistent_buffers_set
    )


def _entries(root: object, root_name: str = "normalizer") -> dict[str, _Entry]:
    reach = Reach({root_name: root})
    entries: dict[str, _Entry] = {}
    owners: dict[str, int] = {}
    for holder in reach.holders:
        path = holder.path
        is_attributes = holder.is_attributes
        identity = id(holder.owner if is_attributes else holder.contents)
        while path and owners.setdefault(path, identity) != identity:
            path += "'"
        for key, value in _items(holder):
            # Also what only an update reads, such as the count. But a LightningModule's other state is its own.
            if not is_attributes or not is_a(holder.owner, "LightningModule") or key in reach.names:
                name = holder._replace(path=path).name(key)
                while name in entries and entries[name].value is not value:
                    name += "'"
                entries[name] = _Entry(holder, key, value, value in reach or key in reach.names)
    return entries


def _items(holder: Holder) -> Iterator[tuple[Any, Any]]:
    contents = holder.contents
    if isinstance(contents, View):
        yield from () if isinstance(contents.source, type) else contents.copy().items()
    elif isinstance(contents, dict) and len(contents) <= MANY:
        hidden = MODULE_INTERNALS if isinstance(holder.owner, nn.Module) and contents is vars(holder.owner) else ()
        yield from ((key, value) for key, value in contents.items() if key not in hidden)
    elif isinstance(contents, list) and len(contents) <= MANY:
        yield from enumerate(contents)


def _find(path: str, entries: Mapping[str, _Entry]) -> _Entry | None:
    """Also by another way to the same object, where it is held in two places."""
    if path in entries or not (match := re.fullmatch(r"(.+?)(\.\w+|\[[^\[\]]+\])", path)):
        return entries.get(path)
    if (parent := _find(match[1], entries)) is None:
        return None
    for name, entry in entries.items():
        is_in_parent = entry.holder.owner is parent.value or entry.holder.contents is parent.value
        if is_in_parent and name.endswith(match[2]):
            return entry
    return None


def _is_weights(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and (tensor.requires_grad or tensor.numel() > _LARGEST_FROZEN_PARAMETER)
