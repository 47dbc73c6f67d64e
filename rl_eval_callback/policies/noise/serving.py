"""Serve a policy's draws from its rows' own streams.

Torch's functions are replaced by name, and only the thread that acts is served. A torch function mode would slow every
other call too, and would take attention off its fused kernel.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_eval_callback.actor import Step
from rl_eval_callback.policies.noise import streams
from rl_eval_callback.policies.noise.draws import OF_A_TENSOR, OF_TORCH, Unserved
from rl_eval_callback.support.trees import Array


class Layout(NamedTuple):
    """Of one draw: its shape for a single row, and the axis that grows with the rows."""

    shape: tuple[int, ...]
    axis: int

    def for_rows(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.shape[self.axis] * rows, *self.shape[self.axis + 1 :])


class _Place(NamedTuple):
    """Where one draw of a call has its row axis, and where its numbers come from."""

    axis: int
    count_of_a_row: int
    in_block: slice | None
    """Its columns of the block that is drawn ahead; None if the trial call made no such draw."""


class _Thread(threading.local):
    noise: "EpisodeNoise | None" = None


_thread = _Thread()


class EpisodeNoise:
    """Implements `Source`. It serves this thread's draws inside a `with`, provided that torch has been `replaced`."""

    def __init__(self, layouts: Sequence[Layout] | None) -> None:
        """`layouts` are those of a call's draws, in order. None is for a policy that is given one observation."""
        self._layouts = layouts
        self._places: dict[tuple[int, int, tuple[int, ...]], _Place] = {}
        self._counts = tuple(math.prod(each.shape) for each in layouts or ())
        self._starts = tuple(accumulate(self._counts, initial=0))
        kinds: list[streams.Convert] = [streams.uniform, streams.normal]
        self._blocks = {each: streams.Block(each, self._counts) for each in kinds}
        self._of_this_call: dict[streams.Convert, Array] = {}
        self._is_open = False
        self.draws = 0
        """Of this call so far."""

    def __enter__(self) -> None:
        """Nothing is served before `begin_call`, since what a `reset()` draws belongs to no row."""
        self._is_open = True

    def __exit__(self, *_: object) -> None:
        self._is_open, _thread.noise = False, None

    def begin_call(self, step: Step) -> None:
        if self._is_open:
            self._step, self._rows, self.draws, _thread.noise = step, step.time.size, 0, self
            self._of_this_call.clear()

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return self._next(streams.uniform, tuple(shape), np.float64)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
        # NumPy converts a few numbers more quickly than torch.
        return self._next(streams.normal, tuple(shape), np.float32 if dtype is torch.float32 else np.float64)

    def _next(self, convert: streams.Convert, shape: tuple[int, ...], dtype: type) -> Tensor:
        key = self.draws, self._rows, shape
        axis, count, in_block = self._places.get(key) or self._find_place(*key)
        if in_block is None:
            values = convert(self._bits(count)).astype(dtype)
        else:
            if convert not in self._of_this_call:
                self._of_this_call[convert] = self._blocks[convert].at(self._step.seed, self._step.time)
            values = self._of_this_call[convert][:, in_block].astype(dtype)  # A copy, which a draw may change.
        self.draws += 1
        if axis:
            return torch.from_numpy(values.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :])).movedim(0, axis)
        return torch.from_numpy(values.reshape(shape))

    def _find_place(self, number: int, rows: int, shape: tuple[int, ...]) -> _Place:
        """Work out, and remember, where this draw of a call has its row axis and its numbers."""
        axis, count = 0 if self._layouts is None else self.layout_of(shape, rows).axis, math.prod(shape) // rows
        is_in_block = self._counts[number : number + 1] == (count,)
        place = _Place(axis, count, slice(*self._starts[number : number + 2]) if is_in_block else None)
        self._places[number, rows, shape] = place
        return place

    def _bits(self, count: int) -> Array:
        return streams.bits(streams.row_keys(self._step.seed, self._step.time), self.draws, (count,))

    def by_row(self, function: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
        first, rows, generator = parameters[0], self._rows, torch.Generator()
        axis, seeds = self._find_place(self.draws, rows, tuple(first.shape)).axis, self._bits(1)[:, 0].tolist()
        self.draws += 1
        parts = zip(*(each.cpu().chunk(rows, axis) if each.ndim else [each.cpu()] for each in parameters), strict=True)
        drawn = [
            function(*part, generator=generator.manual_seed(seed)) for part, seed in zip(parts, seeds, strict=True)
        ]
        return (torch.cat(drawn, axis) if first.ndim else drawn[0]).to(first.device)

    def layout_of(self, shape: tuple[int, ...], rows: int) -> Layout:
        """Of the next draw. Its place in the call decides, where two layouts give the same shape."""
        assert self._layouts is not None
        for layout in (*self._layouts[self.draws : self.draws + 1], *self._layouts):
            if layout.for_rows(rows) == shape:
                return layout
        raise Unserved


@contextmanager
def uncounted() -> Iterator[None]:
    """For a draw of our own, which must not shift the policy's."""
    noise, draws = _thread.noise, _thread.noise.draws if _thread.noise else 0
    try:
        yield
    finally:
        if noise is not None:
            noise.draws = draws


@lru_cache(maxsize=len(OF_TORCH) + len(OF_A_TENSOR))
def _served(original: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)
    def function(*arguments: Any, generator: object = None, **options: Any) -> Tensor:
        if generator is not None:
            return original(*arguments, generator=generator, **options)
        if (noise := _thread.noise) is not None and "out" not in options:
            try:
                return draw(noise, *arguments, **options)
            except (Unserved, TypeError):  # Torch then moves its generator, which tells that this has happened.
                pass
        return original(*arguments, **options)

    return function


class _Replacement:
    """Lasts for as long as any evaluation in this process needs it."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for owner, draws in ((torch, OF_TORCH), (Tensor, OF_A_TENSOR)):
                    for name, draw in draws.items():
                        self._replace(owner, name, draw)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _replace(self, owner: Any, name: str, draw: Callable[..., Tensor]) -> None:
        original = getattr(owner, name)
        self._undo.callback(*((setattr, owner, name, original) if name in vars(owner) else (delattr, owner, name)))
        setattr(owner, name, _served(original, draw))


replaced = _Replacement()
