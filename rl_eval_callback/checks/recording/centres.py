"""The centre of each of torch's random draws. One that is not here, such as `rand`, has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributions import Dirichlet

MEAN_AND_MODE = ("mean", "mode")
"""The two values that may stand for a distribution. They differ for a Beta."""

_ROUNDING = 1e-6


class Centre(NamedTuple):
    """How to compute one kind of random draw without its noise."""

    calls: tuple[Callable[..., torch.Tensor], ...]
    """Two functions of the draw's arguments, for its mean and for its mode. They raise if there is no single one."""
    follows_input: bool
    """Whether the values of its first argument count, and not only its shape."""


def _normal(
    mean: Any = 0.0, std: Any = 1.0, size: Any = None, generator: object = None, **options: Any
) -> torch.Tensor:
    spread = std if size is None else torch.empty(size, **options)
    return mean + torch.zeros_like(spread) if torch.is_tensor(spread) else mean  # type: ignore[no-any-return]


def _filled(tensor: torch.Tensor, mean: float = 0, std: float = 1, generator: object = None) -> torch.Tensor:
    return tensor.fill_(mean)


def _zeros(*size: Any, generator: object = None, **options: Any) -> torch.Tensor:
    return torch.zeros(*size, **options)


def _zeros_like(like: torch.Tensor, generator: object = None, **options: Any) -> torch.Tensor:
    return torch.zeros_like(like, **options)


def _likeliest(weights: torch.Tensor, num_samples: int, *_: object, **__: object) -> torch.Tensor:
    best, second = weights.topk(2).values.unbind(-1)
    if num_samples != 1 or (second > best * (1 - _ROUNDING)).any():
        raise ValueError("No choice is the likeliest.")
    return weights.argmax(-1, keepdim=True)


def _likelier(chance: torch.Tensor, generator: object = None) -> torch.Tensor:
    if ((chance - 0.5).abs() < _ROUNDING).any():
        raise ValueError("The odds are even.")
    return (chance > 0.5).to(chance.dtype)


def _of_dirichlet(name: str) -> Callable[..., torch.Tensor]:
    return lambda concentration, generator=None: getattr(Dirichlet(concentration), name)


CENTRES = {
    "normal": Centre((_normal, _normal), True),
    "normal_": Centre((_filled, _filled), False),
    "randn": Centre((_zeros, _zeros), False),
    "randn_like": Centre((_zeros_like, _zeros_like), False),
    "multinomial": Centre((_likeliest, _likeliest), True),
    "bernoulli": Centre((_likelier, _likelier), True),
    "_sample_dirichlet": Centre(tuple(map(_of_dirichlet, MEAN_AND_MODE)), True),
}
