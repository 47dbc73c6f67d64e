"""Random generators: the process-wide ones, and those that a policy keeps for itself."""

import ctypes
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rl_eval_callback.support.lazy_torch import Tensor, has_torch, torch

T = TypeVar("T")
Generator: TypeAlias = Any
"""One of Python's, NumPy's or torch's."""
_TWISTER_BYTES = 4 * (624 + 1)
"""Its words and its position."""
_PYTHONS_TWISTER_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__


def is_generator(value: object) -> bool:
    """One whose state can be kept. A subclass may be only a front for others, or draw from the system."""
    is_torchs = has_torch() and isinstance(value, torch.Generator)
    if not is_torchs and not isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return False
    try:
        _get_state(value)
    except Exception:
        return False
    return True


def is_process_wide(value: object) -> bool:
    """Whether it is one of those that `random.random()`, `np.random.rand()` and `torch.rand(1)` draw from."""
    hidden = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return any(value is each for each in (*hidden, *_with_global(())))


def _with_global(own: Sequence[Generator]) -> list[Generator]:
    if not has_torch():
        return [random, np.random, *own]
    # `default_generators` is empty until CUDA has started, so this never starts it.
    return [random, np.random, torch.default_generator, *torch.cuda.default_generators, *_mps_generators(), *own]


def _mps_generators() -> list[Generator]:
    if not torch.backends.mps.is_available():
        return []
    mps = torch.mps
    return [SimpleNamespace(get_state=mps.get_rng_state, set_state=mps.set_rng_state, manual_seed=mps.manual_seed)]


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(state, tuple):  # NumPy reads a twister's words one by one, which is slow from an array.
        generator.set_state((state[0], state[1].tolist(), *state[2:]))
    else:
        generator.set_state(state)


def copy_state(source: Generator, target: Generator) -> None:
    _set_state(target, _get_state(source))


def seed_generators(seed: int, own: Sequence[Generator] = ()) -> None:
    for generator in _with_global(own):
        if hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            _set_state(generator, type(generator.bit_generator)(seed).state)
        else:
            generator.seed(seed)


def generator_state(generator: Generator) -> bytes:
    state = _get_state(generator)
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)


def generator_fingerprint(own: Sequence[Generator] = ()) -> list[object]:
    """A value that differs once the process-wide generators, or these others, have moved."""
    numpy = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # NumPy is slow to hand a twister's state over, so it is read in place.
    is_twister = type(numpy) is np.random.MT19937
    state = ctypes.string_at(numpy.ctypes.state_address, _TWISTER_BYTES) if is_twister else generator_state(np.random)
    # So is Python's, whose object holds nothing else between its header and the end of the C type.
    python: Any = random.random.__self__  # type: ignore[attr-defined]
    words = ctypes.string_at(id(python) + object.__basicsize__, _PYTHONS_TWISTER_BYTES)
    return [words, python.gauss_next, state, *map(generator_state, _with_global(own)[2:])]


def _get_states(own: Sequence[Generator] = ()) -> list[tuple[Generator, Any]]:
    return [(generator, _get_state(generator)) for generator in _with_global(own)]


def _set_states(states: list[tuple[Generator, Any]]) -> None:
    for generator, state in states:
        _set_state(generator, state)


@contextmanager
def kept_generators(own: Sequence[Generator] = ()) -> Iterator[None]:
    saved = _get_states(own)
    try:
        yield
    finally:
        _set_states(saved)


def with_own_draws(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """It draws on from where the global generators stand now, whoever else draws or seeds between its calls."""
    states = _get_states()

    def call(argument: Any) -> T:
        with kept_generators():
            _set_states(states)
            result = function(argument)
            states[:] = _get_states()
        return result

    return call


def torch_fingerprint() -> list[bytes]:
    """Differs after a draw from one of torch's process-wide generators."""
    return [generator_state(each) for each in _with_global(()) if each not in (random, np.random)]
