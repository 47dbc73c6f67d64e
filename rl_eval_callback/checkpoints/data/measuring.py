"""Whether a value is data, how large it is, and a digest that tells whether it has changed. Nothing is copied."""

import marshal
import re
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_eval_callback.policies.journal.records import size_of
from rl_eval_callback.support import trees
from rl_eval_callback.support.walking.holders import at_once, entries_of, items_of

LIMIT = 64 * 2**20
"""The bytes of data that one checkpoint holds at most, so that a replay buffer stays out."""
PLAIN = frozenset({bool, int, float, str, type(None)})
COLLECTIONS = (list, tuple, set, frozenset, deque)

_OVERHEAD = 64
"""The bytes that each array or container counts for, beside its contents."""
_GLANCE = 256
"""How many items make the digest of a container that is over the limit."""
_MANY_ALIKE = 64
_DEEPEST = 32
_DEVICE = re.compile(r"cpu|mps|(cuda|xpu)(:\d+)?")


class NotData(Exception):
    """The value is, or holds, some other object."""


class Measure(NamedTuple):
    digest: int
    """A checksum of the contents, which is the same in every process."""
    size: int
    """The size in bytes."""
    numbers: int = 1
    """How many values it holds."""
    has_array: bool = False


def measure(value: Any, is_excluded: Callable[[Any], bool] = lambda _: False, depth: int = 0) -> Measure:
    """Measure a value. Raises `NotData` if it is no data, or holds an array that `is_excluded`."""
    if type(value) in PLAIN:
        # A device belongs to the machine, and would be wrong on another.
        if type(value) is str and _DEVICE.fullmatch(value):
            raise NotData
        return _of_plain(value, 1)
    if type(value) is bytes:
        return _of_plain(value, 1)
    if isinstance(value, (*trees.ARRAYS, np.generic)) and not is_excluded(value):
        return _of_tensor(value) if isinstance(value, torch.Tensor) else _of_array(np.asarray(value))
    if depth > _DEEPEST or not is_container(value):
        raise NotData
    contents = _of_container(value, lambda item: measure(item, is_excluded, depth + 1))
    kind = next((cls.__name__ for cls in COLLECTIONS if isinstance(value, cls)), "mapping")
    return contents._replace(digest=zlib.crc32(kind.encode(), contents.digest))


def is_container(value: object) -> bool:
    return isinstance(value, (dict, *COLLECTIONS)) or (
        trees.is_tensordict(value) and not isinstance(value, torch.nn.Module)
    )


def is_mapping(container: object) -> bool:
    return not isinstance(container, COLLECTIONS)


def _of_plain(value: object, numbers: int) -> Measure:
    content = marshal.dumps(value, 2)  # type: ignore[arg-type]  # Later versions depend on reference counts.
    return Measure(zlib.crc32(content), len(content), numbers)


def _of_tensor(tensor: torch.Tensor) -> Measure:
    is_activation = tensor.grad_fn is not None
    if is_activation or size_of(tensor) is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise NotData
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    content = flat.view(torch.uint8)
    if flat.nbytes > LIMIT:  # It is summed where it lies, which spares a copy from the GPU.
        words = flat.view(torch.int32) if flat.element_size() >= 4 else content
        content = words.sum(dtype=words.dtype).reshape(1)
    return _of_bytes(content.cpu().numpy(), tensor)


def _of_array(array: Any) -> Measure:
    if array.dtype.kind not in "biufcU" or array.dtype.char in "gG" or np.ma.isMaskedArray(array):
        raise NotData
    return _of_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8), array)


def _of_bytes(content: Any, array: trees.Array) -> Measure:
    digest = zlib.crc32(content, zlib.crc32(f"{array.dtype}{tuple(array.shape)}".encode()))
    return Measure(digest, array.nbytes + _OVERHEAD, size_of(array) or 0, has_array=True)


def _of_container(container: Any, of_item: Callable[[Any], Measure]) -> Measure:
    length = len(container.keys()) if is_mapping(container) else len(container)
    if length > _GLANCE:  # Reading all of a replay buffer would take seconds.
        latest = _of_contents(_latest(container), of_item)
        size, numbers = (each * length // _GLANCE for each in (latest.size, latest.numbers))
        if size > 2 * LIMIT:
            return Measure((latest.digest + length) % 2**32, size, numbers, latest.has_array)
    return _of_contents(container, of_item)


def _latest(container: Any) -> Any:
    if is_mapping(container):
        entries = container if isinstance(container, dict) else entries_of(container)
        return dict(at_once(lambda: islice(reversed(entries.items()), _GLANCE)))
    return at_once(
        lambda: islice(container if isinstance(container, set | frozenset) else reversed(container), _GLANCE)
    )


def _of_contents(container: Any, of_item: Callable[[Any], Measure]) -> Measure:
    if isinstance(container, set | frozenset):
        return _joined(sorted(map(of_item, items_of(container))))
    if not is_mapping(container):
        return _of_items(items_of(container), of_item)
    entries = entries_of(container)
    keys = _of_items(list(entries), lambda key: _of_plain(key, 1) if type(key) is str else of_item(key))  # Even "cpu".
    return _joined([keys._replace(numbers=0, has_array=False), _of_items(list(entries.values()), of_item)])


def _of_items(items: list[Any], of_item: Callable[[Any], Measure]) -> Measure:
    if (PLAIN - {str}).issuperset(map(type, items)):
        return _joined([_of_plain(items, len(items))])
    if (columns := columns_of(items)) is not None:
        return _joined([_of_items(column, of_item) for column in columns])
    return _joined(list(map(of_item, items if (block := stacked(items)) is None else [block])))


def _joined(parts: list[Measure]) -> Measure:
    return Measure(
        _of_plain([each.digest for each in parts], 0).digest,
        sum(each.size for each in parts) + _OVERHEAD,
        sum(each.numbers for each in parts),
        any(each.has_array for each in parts),
    )


def columns_of(items: list[Any]) -> list[list[Any]] | None:
    """The columns of many tuples of one length, such as a Q-table's keys; else None. One by one they take seconds."""
    if len(items) < _MANY_ALIKE or set(map(type, items)) != {tuple} or len(set(map(len, items))) > 1 or not items[0]:
        return None
    return list(map(list, zip(*items, strict=True)))


def stacked(items: list[Any]) -> trees.Array | None:
    """One array of many small NumPy values of one shape and type, such as a Q-table's rows; else None."""
    if len(items) < _MANY_ALIKE or len(set(map(type, items))) > 1 or not isinstance(items[0], np.ndarray | np.number):
        return None
    is_alike = type(items[0]).__module__ == "numpy" and len(set(map(attrgetter("shape", "dtype"), items))) == 1
    return (
        np.array(items)
        if is_alike
        and items[0].size <= _GLANCE
        and items[0].dtype.kind in "biuf"
        and (items[0].ndim or isinstance(items[0], np.number))
        else None
    )
