"""Random generators: the process-wide ones, and those that a policy keeps for itself."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def _with_global(own: Sequence[Any]) -> list[Any]:
    # `default_generators` is empty until CUDA has started, so this never starts it.
    return [random, np.random, torch.default_generator, *torch.cuda.default_generators, *own]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generators(seed: int, own: Sequence[Any] = ()) -> None:
    for generator in _with_global(own):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            _set_state(generator, type(generator.bit_generator)(seed).state)
        else:
            generator.seed(seed)


def generator_fingerprint(own: Sequence[Any] = ()) -> bytes:
    """Differs after any draw."""
    states = map(_get_state, _with_global(own))
    return pickle.dumps([state.numpy().tobytes() if isinstance(state, torch.Tensor) else state for state in states])


@contextmanager
def kept_generators(own: Sequence[Any] = ()) -> Iterator[None]:
    saved = [(generator, _get_state(generator)) for generator in _with_global(own)]
    try:
        yield
    finally:
        for generator, state in saved:
            _set_state(generator, state)
