"""Batches of observations or actions: arrays and tensors, nested in mappings, TensorDicts and tuples."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

ARRAYS = (np.ndarray, torch.Tensor)


def is_tensordict(value: Any) -> bool:
    # By shape, since importing tensordict takes over a second.
    return isinstance(value, Mapping) and hasattr(value, "batch_size")


def to_tensordict(entries: Mapping[Any, Any], rows: int) -> Any:
    from tensordict import TensorDict

    return TensorDict(dict(entries), batch_size=[rows])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, ARRAYS):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = {key: map_leaves(function, value) for key, value in tree.items()}
        return to_tensordict(mapped, len(tree)) if is_tensordict(tree) else mapped
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, value) for value in tree)
    return tree


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each array with its dotted path."""
    if isinstance(tree, ARRAYS):
        yield path, tree
    elif isinstance(tree, Mapping | tuple | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{path}.{key}" if path else str(key))


def first_leaf(tree: Any) -> Any:
    return next((leaf for _, leaf in leaves(tree)), None)


def is_lazy(leaf: Any) -> bool:
    return isinstance(leaf, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)


def copy_leaf(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf.copy()


def copied(tree: Any) -> Any:
    return map_leaves(copy_leaf, tree)


def to_numpy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)


def moved(tree: Any, device: torch.device | None) -> Any:
    """Tensors on that device; for None, NumPy arrays."""
    return map_leaves(to_numpy if device is None else lambda leaf: leaf.to(device), tree)


def same_leaf(one: Any, other: Any) -> bool:
    """Equal in shape and value, with NaN equal to NaN."""
    if type(one) is not type(other) and not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def same(one: Any, other: Any) -> bool:
    first, second = dict(leaves(one)), dict(leaves(other))
    return first.keys() == second.keys() and all(same_leaf(first[path], second[path]) for path in first)


def stack(items: list[Any]) -> Any:
    """One batch from the observations of single envs."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(list(parts)) for parts in zip(*items, strict=True))
    if isinstance(first, torch.Tensor):
        return torch.stack(items)
    return list(items) if isinstance(first, str) else np.array(items)


def describe_sizes(batch: Any) -> str:
    """For messages: how many values one row holds, in all and under each key."""
    shapes = {path: tuple(leaf.shape[1:]) for path, leaf in leaves(batch)}
    total = sum(map(math.prod, shapes.values()))
    if list(shapes) == [""]:
        return f"{total} values" + (f" in shape {shapes['']}" if len(shapes[""]) > 1 else "")
    return f"{total} values ({', '.join(f'{path}: {math.prod(shape)}' for path, shape in shapes.items())})"
