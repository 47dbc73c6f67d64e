"""Find the functions whose last bit depends on a value's place in its tensor, such as `sigmoid` and `silu`.

Torch computes most of a tensor with vector instructions. The few values at its tail, or at that of a thread's share,
go through scalar code, which rounds some inputs otherwise. A trial on made-up observations seldom has such an input in
such a place. So each function of the policy is tried by itself, on a tensor that holds that input everywhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_eval_callback.policies.tracing import writes_its_first_argument
from rl_eval_callback.rollout.speed.comparing import on_threads

_INPUTS_TO_TRY = 1024
_A_TENSOR = object()
_UNFILLED = (torch.empty_like, Tensor.new_empty)
"""They give what the memory happened to hold, which may look like another rounding."""


class _Call(NamedTuple):
    """A call of a torch function, with `_A_TENSOR` in the place of each float tensor."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    dtype: torch.dtype

    def on(self, tensors: Iterator[Tensor]) -> Tensor:
        def filled(value: object) -> object:
            return next(tensors) if value is _A_TENSOR else value

        return self.function(*map(filled, self.arguments), **{name: filled(each) for name, each in self.keywords})

    def on_copies(self, inputs: Tensor, size: int) -> Tensor:
        return self.on(each.repeat(size) for each in inputs)

    def find_telling_inputs(self) -> Tensor | None:
        """One value for each of its tensors, on which the scalar and the vector code differ."""
        count = len(self.arguments) + len(self.keywords)
        inputs = torch.empty(count, _INPUTS_TO_TRY, 2, dtype=self.dtype).normal_(0, 2, generator=torch.Generator())
        with suppress(Exception):  # It need not work value by value.
            tried = inputs[..., 0].contiguous()
            by_vector, by_scalar = self.on(iter(tried.clone())), self.on(iter(inputs[..., 0]))  # Gaps rule vectors out.
            by_half = self.on(iter(tried[:, : _INPUTS_TO_TRY // 2].clone()))
            if _are_close(by_vector, by_scalar) and _are_close(by_vector[: len(by_half)], by_half):
                return tried[:, ((by_vector - by_scalar).abs() > 0).nonzero()[0, 0]]
        return None


class Tails(TorchFunctionMode):
    """Notes the value-by-value functions that are called inside a `with`, on batches of so many rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._row_sizes: defaultdict[_Call, set[int]] = defaultdict(set)
        self._telling: dict[_Call, Tensor | None] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if not _is_float(result) or result.numel() % self._rows or function in _UNFILLED:
            return result
        if args and result is args[0] and not writes_its_first_argument(getattr(function, "__name__", ""), kwargs):
            return result  # It has done nothing, as dropout in eval mode.
        if any(_is_float(each) and each.shape == result.shape for each in (*args, *kwargs.values())):
            keywords = tuple((name, _blanked(each)) for name, each in kwargs.items())
            with suppress(TypeError):  # A list or a slice cannot be hashed, and is no argument of such a function.
                call = _Call(function, tuple(map(_blanked, args)), keywords, result.dtype)
                self._row_sizes[call].add(result.numel() // self._rows)
        return result

    def allow(self, whole: int, rows: int, threads: int) -> bool:
        """Whether calls on so many rows and threads round each value as the `whole` batch on one thread does."""
        self._telling |= {call: call.find_telling_inputs() for call in self._row_sizes.keys() - self._telling.keys()}
        for call, inputs in self._telling.items():
            if inputs is None:
                continue
            for size in self._row_sizes[call]:
                expected = call.on_copies(inputs, whole * size)
                with on_threads(threads):
                    found = call.on_copies(inputs, rows * size)
                # In a smaller call, a row may come to any place.
                if not (found.equal(expected) if rows == whole else (torch.cat([found, expected]) == found[0]).all()):
                    return False
        return True


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, 2e-2, 1e-4, equal_nan=True)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_nested


def _blanked(value: object) -> object:
    """Another tensor, such as a mask, becomes a list, so that its call is passed over."""
    return _A_TENSOR if _is_float(value) else [] if isinstance(value, Tensor) else value
