"""How a snapshot pickles tensors and arrays. A view brings only its own values, unless its base goes along too."""

import pickle
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_eval_callback.support.trees import Array


def local_device(name: str) -> torch.device:
    """The device that stands for this one here. Each rank uses its own GPU, and a Ray node may have none."""
    device = torch.device(name)
    if device.type != "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def reduce_tensor(tensor: torch.Tensor, copied: Container[object]) -> Any:
    """Pickle a dense tensor. This is several times faster than torch's own way."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return NotImplemented
    base, shape = tensor._base, tuple(tensor.shape)
    if base is not None and base in copied and base.is_contiguous() and base.dtype is tensor.dtype:
        return _tensor_view, (base, shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
    # The layout is kept because it decides the order in which a matrix product adds.
    strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    trainable = tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
    arguments = pickle.PickleBuffer(data.data), tensor.dtype, shape, strides, tensor.device.type, trainable
    # Optimizers and loggers hang their own things on weights.
    attributes = {name: each for name, each in vars(tensor).items() if isinstance(each, int | float | str | None)}
    return _tensor, arguments, attributes or None, None, None, _set_attributes


def reduce_array(array: Array, copied: Container[object]) -> Any:
    base = array.base
    if type(base) is not np.ndarray or base not in copied or not base.flags.c_contiguous or base.dtype.hasobject:
        return NotImplemented
    return np.ndarray, (array.shape, array.dtype, base, array.ctypes.data - base.ctypes.data, array.strides)


def _tensor(
    data: bytearray,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: str,
    trainable: bool | None,
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=local_device(device))
    if data:
        tensor.copy_(torch.frombuffer(data, dtype=dtype).reshape(shape))
    return tensor if trainable is None else nn.Parameter(tensor, requires_grad=trainable)


def _tensor_view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    return base.detach().as_strided(shape, strides, offset)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)
