"""Random numbers that are a function of the seed, the step, the draw and the element. They keep no state."""

from functools import lru_cache

import numpy as np
import torch

from rl_eval_callback.support.trees import Array

# Unrelated odd numbers, which spread each of the four over all 64 bits.
_SEED, _TIME, _DRAW, _ELEMENT = 0xD1342543DE82EF95, 0xAF251AF3B0F025B5, 0xB564EF22EC7AECE5, 0x9E3779B97F4A7C15
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_30, _27, _31, _12 = map(np.uint64, (30, 27, 31, 12))


def row_keys(seeds: Array, times: Array) -> Array:
    """Of shape `[rows, 1]`. Unsigned arithmetic wraps around."""
    seeds, times = (np.asarray(each, np.int64).reshape(-1, 1).view(np.uint64) for each in (seeds, times))
    return seeds * np.uint64(_SEED) + times * np.uint64(_TIME)


def bits(keys: Array, draw: int, count: int) -> Array:
    """`[rows, count]` words of 64 random bits, by SplitMix64's mixing function."""
    words = keys + _offsets(draw, count)
    words ^= words >> _30
    words *= _FIRST
    words ^= words >> _27
    words *= _SECOND
    words ^= words >> _31
    return words


def uniform(words: Array) -> torch.Tensor:
    """In float64, strictly between 0 and 1."""
    return torch.from_numpy((words >> _12) * 2.0**-52 + 2.0**-53)


@lru_cache(maxsize=256)
def _offsets(draw: int, count: int) -> Array:
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_ELEMENT) + np.uint64(draw * _DRAW % 2**64)
