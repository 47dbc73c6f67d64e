"""Random numbers that are a function of the seed, the step, the draw and the element."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from rl_eval_callback.support.trees import Array

# Unrelated odd numbers, which spread each of the four over all 64 bits.
_SEED, _TIME, _DRAW, _ELEMENT = 0xD1342543DE82EF95, 0xAF251AF3B0F025B5, 0xB564EF22EC7AECE5, 0x9E3779B97F4A7C15
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_30, _27, _31, _12 = map(np.uint64, (30, 27, 31, 12))
_VALUES_OF_A_BLOCK = 8192

Convert = Callable[[Array], Array]


class Block:
    """The numbers for all draws of a call, and of the next steps too, since a NumPy call costs more than its numbers.

    It looks further ahead for as long as the rows go on with the same episodes. No number depends on that.
    """

    def __init__(self, convert: Convert, counts: tuple[int, ...]) -> None:
        self._convert, self._counts = convert, counts
        self._seeds, self._steps = b"", dict[bytes, Array]()

    def at(self, seeds: Array, times: Array) -> Array:
        """Of shape `[rows, values]`."""
        are_same = (own_seeds := seeds.tobytes()) == self._seeds
        if are_same and (values := self._steps.get(times.tobytes())) is not None:
            return values
        most = _VALUES_OF_A_BLOCK // (np.size(times) * sum(self._counts))
        ahead = np.reshape(times, -1) + np.arange(max(min(4 * len(self._steps), most) if are_same else 1, 1))[:, None]
        keys = row_keys(np.broadcast_to(seeds, ahead.shape), ahead)
        values = self._convert(bits(keys, 0, self._counts)).reshape(*ahead.shape, -1)
        self._seeds, self._steps = own_seeds, dict(zip(map(np.ndarray.tobytes, ahead), values, strict=True))
        return values[0]


def row_keys(seeds: Array, times: Array) -> Array:
    """Of shape `[rows, 1]`. Unsigned arithmetic wraps around."""
    seeds, times = (np.array(each, np.int64).reshape(-1, 1).view(np.uint64) for each in (seeds, times))
    return seeds * np.uint64(_SEED) + times * np.uint64(_TIME)


def bits(keys: Array, first_draw: int, counts: tuple[int, ...]) -> Array:
    """For each row, so many words of 64 random bits for each draw in turn. It is SplitMix64's mixing function."""
    words = keys + _offsets(first_draw, counts)
    words ^= words >> _30
    words *= _FIRST
    words ^= words >> _27
    words *= _SECOND
    words ^= words >> _31
    return words


def uniform(words: Array) -> Array:
    """In float64, strictly between 0 and 1."""
    return (words >> _12) * 2.0**-52 + 2.0**-53


def normal(words: Array) -> Array:
    return ndtri(uniform(words))


@lru_cache(maxsize=256)
def _offsets(first_draw: int, counts: tuple[int, ...]) -> Array:
    elements = (np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_ELEMENT) for count in counts)
    return np.concatenate([each + np.uint64(draw * _DRAW % 2**64) for draw, each in enumerate(elements, first_draw)])
