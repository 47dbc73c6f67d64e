"""NumPy arrays in a private copy. Those that overlap in the original do so in the copy."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch

from rl_eval_callback.support.foreign import has_library_class, is_a
from rl_eval_callback.support.trees import Array


class Arrays:
    """Copies NumPy arrays. It groups those that the policy's code names by the memory that they share."""

    def __init__(self, named: Iterable[Array]) -> None:
        self._on: dict[int, list[Array]] = {}
        for array in named:
            if isinstance(array, np.ndarray):
                self._on.setdefault(id(_root(array)), []).append(array)

    def overlaps_another(self, array: Array) -> bool:
        neighbours = self._on.get(id(_root(array)), ())
        return any(each is not array and np.may_share_memory(each, array) for each in neighbours)

    def copy(self, array: Array, copy_root: Callable[[Array], Array]) -> Array:
        root = _root(array)
        if (not root.flags.writeable and not array.flags.writeable) or _belongs_to_a_handle(root):
            return array
        if root is array or not root.flags.forc or root.dtype.hasobject or not self.overlaps_another(array):
            return array.copy(order="K")
        memory = copy_root(root).ravel(order="K")
        return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - root.ctypes.data, array.strides)


def read_only_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    with warnings.catch_warnings(action="ignore"):  # Torch warns of the first read-only array that it is given.
        torch.from_numpy(np.frombuffer(b"0", np.uint8))
    return view


def _root(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _belongs_to_a_handle(root: Array) -> bool:
    """Whether it is a window on an object in C, as MuJoCo's `data.qpos` is. It is shared along with that object."""
    return is_a(root.base, "PyCapsule") or not has_library_class(root.base)
