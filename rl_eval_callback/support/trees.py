"""Batches of observations or actions: arrays and tensors, nested in mappings, TensorDicts and tuples."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rl_eval_callback.support.lazy_torch import Tensor, torch

ARRAYS = (np.ndarray, Tensor)
_SCALARS = (int, float, str, np.generic)
_PIECE = 2**15

Array: TypeAlias = Any
"""A NumPy array or a tensor."""
Tree: TypeAlias = Any
"""An array, or arrays nested in mappings, TensorDicts and tuples."""


def is_tensordict(value: object) -> bool:
    # By shape, since importing tensordict takes over a second.
    return isinstance(value, Mapping) and hasattr(value, "batch_size")


def to_tensordict(entries: Mapping[Any, Tree], rows: int) -> Tree:
    from tensordict import TensorDict

    return TensorDict(dict(entries), batch_size=[rows])


def map_leaves(function: Callable[[Array], Any], tree: Tree) -> Tree:
    if isinstance(tree, ARRAYS):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = {key: map_leaves(function, value) for key, value in tree.items()}
        return _like(tree, mapped) if is_tensordict(tree) else mapped
    if isinstance(tree, tuple):
        parts = [map_leaves(function, value) for value in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return tree


def _like(tensordict: Tree, entries: dict[str, Tree]) -> Tree:
    """A TensorDict of these entries with as many batch axes as the given one. Their sizes may differ."""
    from tensordict import TensorDict

    leaf = first_leaf(entries)
    return TensorDict(entries, tensordict.batch_size if leaf is None else leaf.shape[: len(tensordict.batch_size)])


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Array]]:
    """Each array with its dotted path."""
    if isinstance(tree, ARRAYS):
        yield path, tree
    elif isinstance(tree, Mapping | tuple | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{path}.{key}" if path else str(key))


def first_leaf(tree: Tree) -> Array:
    return next((leaf for _, leaf in leaves(tree)), None)


def is_lazy(leaf: Array) -> bool:
    return isinstance(leaf, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def copy_leaf(leaf: Array) -> Array:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf.copy()


def is_text(tree: Tree) -> bool:
    """Whether the tree is a batch of strings, which counts as a leaf although it is no array."""
    return isinstance(tree, list | tuple) and bool(tree) and isinstance(tree[0], str)


def copied(tree: Tree) -> Tree:
    return map_leaves(copy_leaf, tree)


def owned(tree: Tree) -> Tree:
    """A copy of a tree, or of each tree in a list."""
    return [copied(each) for each in tree] if isinstance(tree, list) else copied(tree)


def to_numpy(leaf: Array) -> Array:
    if not isinstance(leaf, Tensor):
        return leaf
    return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)


def moved(tree: Tree, device: "torch.device | None") -> Tree:
    """The tree as tensors on that device, or as NumPy arrays if the device is None."""
    if device is None and isinstance(tree, ARRAYS):
        return to_numpy(tree)
    return map_leaves(to_numpy if device is None else lambda leaf: torch.as_tensor(leaf, device=device), tree)


def same_leaf(one: Array, other: Array) -> bool:
    """Whether two arrays are the same: NumPy arrays of one dtype to the bit, and others by value, with NaN as NaN."""
    if isinstance(one, Tensor) != isinstance(other, Tensor) or one.shape != other.shape:
        return False
    if isinstance(one, np.ndarray) and one.dtype == other.dtype:
        return _same_bytes(one, other)
    is_equal = isinstance(one, Tensor) and torch.equal(one, other)  # The quick way.
    return is_equal or bool(((one == other) | ((one != one) & (other != other))).all())


def _same_bytes(one: Array, other: Array) -> bool:
    """Large arrays are compared in pieces, so that neither is copied."""
    if one.size <= _PIECE:
        return bool(one.tobytes() == other.tobytes())
    one, other = np.ravel(one), np.ravel(other)
    return all(_same_bytes(one[at : at + _PIECE], other[at : at + _PIECE]) for at in range(0, one.size, _PIECE))


def same(one: Tree, other: Tree) -> bool:
    first, second = dict(leaves(one)), dict(leaves(other))
    return first.keys() == second.keys() and all(same_leaf(first[path], second[path]) for path in first)


def stack(items: list[Tree]) -> Tree:
    """One batch from the observations of single envs."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(list(parts)) for parts in zip(*items, strict=True))
    if isinstance(first, Tensor):
        return torch.stack(items)
    return list(items) if isinstance(first, str) else np.array(items)


def map_together(function: Callable[..., Any], first: Tree, *others: Tree) -> Tree:
    """Map the function over the matching leaves of several trees. A list or a batch of strings is a leaf here."""
    if isinstance(first, Mapping):
        mapped = {key: map_together(function, value, *(each[key] for each in others)) for key, value in first.items()}
        return _like(first, mapped) if is_tensordict(first) else mapped
    if isinstance(first, tuple) and not is_text(first):
        return tuple(map_together(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def concatenate(batches: list[Tree]) -> Tree:
    def join(*leaves: Array) -> Array:
        if isinstance(leaves[0], Tensor):
            return torch.cat(leaves)
        if isinstance(leaves[0], np.ndarray):
            return np.concatenate(leaves)
        return leaves[0] and [each for leaf in leaves for each in leaf]

    return batches[0] if len(batches) == 1 else map_together(join, *batches)


def take(batch: Tree, rows: int | slice | list[int] | Array) -> Tree:
    """One row without the batch axis, or a batch of these rows."""
    if isinstance(batch, ARRAYS):
        return batch[rows]
    if isinstance(batch, Mapping) and not is_tensordict(batch):
        return {key: take(value, rows) for key, value in batch.items()}
    if is_text(batch):
        batch = list(batch)
    if isinstance(batch, tuple):
        return tuple(take(value, rows) for value in batch)
    if isinstance(batch, list) and isinstance(rows, list | np.ndarray):
        return [batch[row] for row in rows]
    return None if batch is None else batch[rows]


def is_float(leaf: Array) -> bool:
    return bool(leaf.is_floating_point() if isinstance(leaf, Tensor) else leaf.dtype.kind == "f")


def flat_values(tree: Tree) -> Array:
    """All the numbers in the tree, as one float64 array."""
    if isinstance(tree, Mapping | tuple | list):
        parts = map(flat_values, tree.values() if isinstance(tree, Mapping) else tree)
        return np.concatenate([np.zeros(0), *parts])
    array = np.asarray(to_numpy(tree) if isinstance(tree, (*ARRAYS, int, float, np.generic)) else ())
    return array.astype(np.float64).ravel() if array.dtype.kind in "biuf" else np.zeros(0)


def digest(tree: Tree) -> int:
    """A checksum of the numbers and the text in a tree."""
    if isinstance(tree, _SCALARS):
        return zlib.crc32(str(tree).encode())
    if isinstance(tree, ARRAYS):
        array = tree if type(tree) is np.ndarray else to_numpy(tree)
        return digest(array.tolist()) if array.dtype.hasobject else zlib.crc32(array.tobytes())
    if isinstance(tree, tuple | list):
        return hash(tuple(map(digest, tree)))
    return digest(list(tree.values())) if isinstance(tree, Mapping) else 0


def describe_sizes(batch: Tree) -> str:
    """A phrase for messages that says how many values one row holds, in all and under each key."""
    shapes = {path: tuple(leaf.shape[1:]) for path, leaf in leaves(batch)}
    total = sum(map(math.prod, shapes.values()))
    if list(shapes) == [""]:
        return f"{total} values" + (f" in shape {shapes['']}" if len(shapes[""]) > 1 else "")
    return f"{total} values ({', '.join(f'{path}: {math.prod(shape)}' for path, shape in shapes.items())})"


def is_half_precision(tensor: Array) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)
