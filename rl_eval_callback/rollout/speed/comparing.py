"""What it takes to tell whether another batch size or thread count gives the same bits."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rl_eval_callback.policies.trials import Trials
from rl_eval_callback.support import trees
from rl_eval_callback.support.trees import Array

FEWEST_VALUES = 32
"""The fewest values that a comparison needs. Fewer could agree by chance."""


def architecture_of(trials: Trials) -> object:
    """The policy's layers and shapes. They choose the kernels, so a comparison holds for later weights too."""
    layers = [type(module) for module in trials.first.trace.modules]
    shapes = [(each.shape, each.dtype) for each in weights_of(trials)]
    return trials.plan.convention.description, trials.plan.reader.rows, layers, shapes


def has_blank_weights(trials: Trials) -> bool:
    """Whether a weight matrix is still zero. That hides a difference which later weights would show."""
    return any(each.ndim > 1 and not each.flatten()[:64].any() for each in weights_of(trials))


def shaken(leaf: Array) -> Array:
    """The array with noise added. First observations are often round numbers, whose sums are exact in any order."""
    values, generator = trees.to_numpy(leaf), np.random.default_rng(0)
    if values.dtype == np.uint8:
        values = generator.integers(0, 256, values.shape, np.uint8)
    elif values.dtype.kind == "f":
        values = (values + generator.normal(size=values.shape) * (abs(values) + 1) / 10).astype(values.dtype)
    return torch.as_tensor(values).to(leaf) if isinstance(leaf, torch.Tensor) else values


@contextmanager
def on_threads(threads: int) -> Iterator[None]:
    """Let torch use so many threads for a while. The envs stay on one, since they may compute with torch too."""
    if threads > 1:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(1)


def weights_of(trials: Trials) -> list[torch.Tensor]:
    """The weights of the modules that a call runs."""
    return [each for module in trials.first.trace.modules for each in module.parameters(recurse=False)]


def row_digests(values: Array) -> Array:
    """A checksum of each row's bits. Keeping the values would take many times a plain call's memory."""
    return np.array([zlib.crc32(row) for row in np.ascontiguousarray(values)])


def same_bits(expected: list[Array], found: list[Array]) -> bool:
    """Whether all the arrays are equal. NaN equals nothing, since it hides what it was made from."""
    return len(expected) == len(found) and all(map(np.array_equal, expected, found))
