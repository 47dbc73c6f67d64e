"""Observations in the form that their receiver takes: tensors on its device and in its float type, or arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array, Tree


@dataclass(frozen=True)
class Placement:
    """Turns observations into tensors on one device and of one float type."""

    device: torch.device | None = None
    """The receiver's device. None leaves tensors where the env put them."""
    dtype: torch.dtype = torch.float32
    floats_only: bool = False
    """Whether vectors of integers become floats too. Images never do, since they may need scaling."""

    @classmethod
    def like(cls, tensor: torch.Tensor | None) -> Self:
        return cls() if tensor is None else cls(tensor.device, tensor.dtype)

    def __call__(self, observations: Tree) -> Tree:
        if type(observations) is np.ndarray:
            return self._place(observations)
        if (
            type(observations) is torch.Tensor
            and observations.dtype is self.dtype
            and observations.device == self.device
        ):
            return observations
        if isinstance(observations, int | float | np.generic):  # One observation of a `Discrete` space.
            observations = np.asarray(observations)
        return trees.map_leaves(self._place, observations)

    @cached_property
    def _is_on_cpu(self) -> bool:
        return self.device is None or self.device.type == "cpu"

    def _place(self, leaf: Array) -> torch.Tensor:
        # An array is copied: the env may reuse it, the policy may write to it, and BLAS results vary with alignment.
        copy = isinstance(leaf, np.ndarray)
        tensor: torch.Tensor = torch.from_numpy(leaf if leaf.flags.c_contiguous else leaf.copy()) if copy else leaf
        if copy and self._is_on_cpu and tensor.is_floating_point():
            return tensor.clone() if tensor.dtype is self.dtype else tensor.to(dtype=self.dtype)
        floats = tensor.is_floating_point() or (
            self.floats_only and tensor.dtype is not torch.uint8 and tensor.ndim > 0
        )
        return tensor.to(self.device, self.dtype if floats else tensor.dtype, False, copy)


def as_arrays(observations: Tree, copy: bool = True) -> Tree:
    arrays = trees.map_leaves(trees.to_numpy, observations)
    return trees.copied(arrays) if copy else arrays
