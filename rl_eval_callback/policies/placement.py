"""Observations as tensors on the device, and in the float type, of whoever receives them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_eval_callback import trees
from rl_eval_callback.isolation.reach import Reach


@dataclass(frozen=True)
class Placement:
    device: torch.device | None = None
    """None leaves tensors where the env put them."""
    dtype: torch.dtype = torch.float32

    @classmethod
    def of_policy(cls, reach: Reach) -> "Placement":
        """By its first weight matrix, since a lone scalar such as SAC's temperature may be float64."""
        floats = [tensor for tensor in reach.tensors() if tensor.is_floating_point()]
        weights = next(
            (tensor for tensor in floats if trees.is_lazy(tensor) or tensor.ndim > 1), next(iter(floats), None)
        )
        return cls() if weights is None else cls(weights.device, weights.dtype)

    @classmethod
    def of_normalizer(cls, reach: Reach) -> "Placement":
        """By its largest tensor, since a count is often kept in another type than the mean."""
        floats = [tensor for tensor in reach.tensors() if tensor.is_floating_point()]
        largest = max(floats, key=lambda tensor: (tensor.ndim > 0, tensor.numel()), default=None)
        return cls() if largest is None else cls(largest.device, largest.dtype)

    def __call__(self, observations: Any) -> Any:
        if (
            type(observations) is torch.Tensor
            and observations.dtype is self.dtype
            and observations.device == self.device
        ):
            return observations
        return trees.map_leaves(self._place, observations)

    def _place(self, leaf: Any) -> torch.Tensor:
        # An array is copied: the env may reuse it, the policy may write to it, and BLAS results vary with alignment.
        copy = isinstance(leaf, np.ndarray)
        tensor: torch.Tensor = torch.from_numpy(np.ascontiguousarray(leaf)) if copy else leaf
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype, False, copy)
