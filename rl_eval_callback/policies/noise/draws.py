"""Torch's random functions, made from a source that gives each row its own numbers.

Each takes the source, and then torch's own arguments. They cover all that `torch.distributions` draws.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from scipy.special import gammaincinv
from torch import Tensor


class Source(Protocol):
    """Raises `Unserved` for a shape in which it knows no row axis."""

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """In float64 on the CPU, strictly between 0 and 1."""

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
        """Standard normal numbers on the CPU, in float32 if that is the `dtype` and else in float64."""

    def by_row(self, function: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
        """Call it on each row's part of the parameters, with a generator of that row's."""


class Unserved(Exception):
    """The draw is left to torch."""


def _normal_(source: Source, tensor: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    if (mean, std) == (0, 1):
        return tensor.copy_(source.normal(tensor.shape, tensor.dtype))
    return tensor.copy_(mean + std * source.normal(tensor.shape))


def _uniform_(source: Source, tensor: Tensor, low: float = 0, to: float = 1, **options: float) -> Tensor:
    # Rounded down to the tensor's precision, or a value could round up to the end of the range.
    steps, low = 2 / torch.finfo(tensor.dtype).eps, options.pop("from", low)
    values = source.uniform(tensor.shape).mul_(steps).floor_().div_(steps)
    return tensor.copy_(values if (low, to) == (0, 1) else low + (to - low) * values)


def _exponential_(source: Source, tensor: Tensor, lambd: float = 1) -> Tensor:
    return tensor.copy_(source.uniform(tensor.shape).log_() / -lambd)


def _cauchy_(source: Source, tensor: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    return tensor.copy_(median + sigma * torch.tan(math.pi * (source.uniform(tensor.shape) - 0.5)))


def _bernoulli_(source: Source, tensor: Tensor, p: float | Tensor = 0.5) -> Tensor:
    chance = torch.as_tensor(p).cpu()
    if not ((chance >= 0) & (chance <= 1)).all():
        raise Unserved  # Torch says what is wrong.
    return tensor.copy_(source.uniform(tensor.shape) < chance)


def _bernoulli(source: Source, input: Tensor, p: float | None = None) -> Tensor:
    return _bernoulli_(source, torch.empty_like(input), input if p is None else p)


def _new(fill: Callable[..., Tensor], source: Source, *size: Any, **options: Any) -> Tensor:
    return _filled(fill, source, torch.empty(*size, **options))


def _new_like(fill: Callable[..., Tensor], source: Source, input: Tensor, **options: Any) -> Tensor:
    return _filled(fill, source, torch.empty_like(input, **options))


def _filled(fill: Callable[..., Tensor], source: Source, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise Unserved
    fill(source, tensor.detach() if tensor.requires_grad else tensor)
    return tensor


def _normal(source: Source, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _normal_(source, torch.empty(size, **options), mean, std)
    like, other = (mean, std) if isinstance(mean, Tensor) else (std, mean)
    is_alike = not isinstance(other, Tensor) or other.shape == like.shape
    noise = source.normal(like.shape if is_alike else torch.broadcast_shapes(like.shape, other.shape), like.dtype)
    if noise.dtype is not like.dtype or not like.is_cpu:
        noise = noise.to(like)
    drawn: Tensor = torch.addcmul(mean, noise, std) if isinstance(other, Tensor) else noise * std + mean
    return drawn.detach() if drawn.requires_grad else drawn


def _randint(source: Source, *arguments: Any, dtype: torch.dtype = torch.int64, **options: Any) -> Tensor:
    named = [options.pop(name) for name in ("low", "high", "size") if name in options]
    *low, high, size = *arguments, *named
    return _whole_numbers(source, torch.empty(size, dtype=dtype, **options), *low, high)


def _randint_like(source: Source, input: Tensor, *bounds: int, **options: Any) -> Tensor:
    named = [options.pop(name) for name in ("low", "high") if name in options]
    return _whole_numbers(source, torch.empty_like(input, **options), *bounds, *named)


def _whole_numbers(source: Source, tensor: Tensor, *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if not 0 < high - low <= 2**40:
        raise Unserved
    return tensor.copy_((source.uniform(tensor.shape) * (high - low)).long() + low)


def _multinomial(source: Source, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    weights = input.detach().cpu().double()
    totals = weights.cumsum(-1)
    whole = totals[..., -1:]
    if not (weights.min().item() >= 0 and 0 < whole.min().item() <= whole.max().item() < math.inf):
        raise Unserved  # Torch says what is wrong.
    if replacement or num_samples == 1:
        points = source.uniform((*weights.shape[:-1], num_samples)) * whole
        return torch.searchsorted(totals, points.contiguous()).to(input.device)
    # Without replacement: the first to arrive, where each choice's time is exponential at its weight's rate.
    return (weights / -source.uniform(weights.shape).log_()).topk(num_samples).indices.to(input.device)


def _gammas(source: Source, concentration: Tensor) -> Tensor:
    """In float64, by the inverse of the distribution function."""
    values = gammaincinv(concentration.detach().cpu().double().numpy(), source.uniform(concentration.shape).numpy())
    return torch.as_tensor(np.maximum(values, np.finfo(np.float64).tiny))


def _gamma(source: Source, input: Tensor) -> Tensor:
    return _gammas(source, input).to(input).clamp_(min=torch.finfo(input.dtype).tiny)


def _dirichlet(source: Source, input: Tensor) -> Tensor:
    gammas, limits = _gammas(source, input), torch.finfo(input.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).to(input).clamp_(limits.tiny, 1 - limits.eps / 2)


def _with_generators(function: Callable[..., Tensor], source: Source, *parameters: Tensor) -> Tensor:
    """For a draw by rejection, which takes an unknown count of numbers."""
    return source.by_row(function, *torch.broadcast_tensors(*parameters))


OF_TORCH: dict[str, Callable[..., Tensor]] = {
    "randn": partial(_new, _normal_),
    "randn_like": partial(_new_like, _normal_),
    "rand": partial(_new, _uniform_),
    "rand_like": partial(_new_like, _uniform_),
    "randint": _randint,
    "randint_like": _randint_like,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
    **{name: partial(_with_generators, getattr(torch, name)) for name in ("poisson", "binomial")},
}
OF_A_TENSOR: dict[str, Callable[..., Tensor]] = {
    "normal_": _normal_,
    "uniform_": _uniform_,
    "exponential_": _exponential_,
    "cauchy_": _cauchy_,
    "bernoulli_": _bernoulli_,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
