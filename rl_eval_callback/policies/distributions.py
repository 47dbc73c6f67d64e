"""The deterministic action of a distribution."""

import copy
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import distributions as D

from rl_eval_callback.errors import EvalError
from rl_eval_callback.support.foreign import defining_class


def is_distribution(value: Any) -> bool:
    return isinstance(value, D.Distribution) or (hasattr(type(value), "sample") and hasattr(type(value), "log_prob"))


def greedy(distribution: Any) -> Any:
    """The distribution's mode. For a squashed one, that is the squashed mode of its base."""
    cls = type(distribution)
    sampler = min(_depth(cls, "sample"), _depth(cls, "rsample"))
    for name in ("deterministic_sample", "mode"):
        # An inherited mode knows nothing of what a subclass does to its samples.
        if _depth(cls, name) <= sampler and not _is_torchs(cls, name):
            value = getattr(distribution, name)
            return value() if callable(value) else value
    if not (_is_torchs(cls, "sample") and _is_torchs(cls, "rsample")):
        return _noiseless_sample(distribution)
    if isinstance(distribution, D.Independent):
        return greedy(distribution.base_dist)
    if isinstance(distribution, D.TransformedDistribution):
        value = greedy(distribution.base_dist)
        for transform in distribution.transforms:
            value = transform(value)
        return value
    if isinstance(distribution, D.Bernoulli):
        return distribution.probs > 0.5  # Its `mode` is NaN at even odds, where many policies start.
    try:
        return distribution.mode
    except NotImplementedError:
        raise _no_mode(distribution) from None


def _depth(cls: type, name: str) -> int:
    owner = defining_class(cls, name)
    return 1000 if owner is None else cls.__mro__.index(owner)


def _is_torchs(cls: type, name: str) -> bool:
    owner = defining_class(cls, name)
    return owner is None or owner.__module__.startswith("torch.")


def _noiseless_sample(distribution: Any) -> Any:
    """Sample from a copy of a Gaussian with zero scale. A subclass that reshapes samples so gives its mode."""
    quiet = copy.copy(distribution)
    if isinstance(quiet, D.Normal):
        quiet.scale = torch.zeros_like(quiet.scale)
    elif isinstance(quiet, D.MultivariateNormal):
        quiet._unbroadcasted_scale_tril = torch.zeros_like(quiet._unbroadcasted_scale_tril)
    else:
        raise _no_mode(distribution)
    return draw(quiet)


def draw(distribution: Any) -> Any:
    return sampler_of(type(distribution))(distribution)


def sampler_of(cls: type) -> Callable[[Any], Any]:
    """The way to sample from a distribution of this class. That is `rsample` if a subclass overrides only that."""
    return methodcaller("rsample" if _is_torchs(cls, "sample") and not _is_torchs(cls, "rsample") else "sample")


def _no_mode(distribution: Any) -> EvalError:
    return EvalError(
        f"The policy returns a {type(distribution).__name__}, whose deterministic action we cannot tell. Give that "
        "class a `mode` property, return the action itself, or pass `deterministic=False`."
    )
