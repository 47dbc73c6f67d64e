"""A torch that is imported on first use. A worker that only steps envs so saves the seconds of that import."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "has_torch", "torch"]


def has_torch() -> bool:
    """Whether torch has been imported. Until then there can be no tensor and no torch generator."""
    return "torch" in sys.modules


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


class _TensorType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return has_torch() and isinstance(value, torch.Tensor)


if TYPE_CHECKING or has_torch():
    import torch
    from torch import Tensor
else:
    torch, Tensor = _OnFirstUse(), _TensorType("Tensor", (), {})
