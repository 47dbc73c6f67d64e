"""What would training's tensors hold without its exploration noise?

Each torch call that follows a layer is made a second time, on values in which each random draw is replaced by its
centre. A tensor has such a `Quiet` only while all that led to it is known.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from rl_eval_callback.checks.recording.between_layers import Follower
from rl_eval_callback.checks.recording.centres import CENTRES, MEAN_AND_MODE
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import torch_fingerprint

_LEAVES_TORCH = frozenset({"numpy", "__array__", "item", "tolist", "__int__", "__float__", "__index__"})
_PRODUCTS = frozenset({"mul", "multiply", "rmul", "imul"})
_SCALINGS = _PRODUCTS | {"div", "truediv", "itruediv", "clamp", "clip", "min", "max", "minimum", "maximum"}
"""The operations in which another tensor is a scale or a bound. One that is added may be an earlier draw."""


@dataclass(frozen=True, eq=False)
class LayerOutput:
    layer: nn.Module
    values: torch.Tensor


@dataclass(frozen=True)
class Quiet:
    """One tensor without the noise."""

    values: tuple[torch.Tensor, ...]
    """Its values with each draw at its distribution's mean, and then at its mode."""
    sources: frozenset[LayerOutput] = frozenset()
    """The layer outputs that it is computed from."""
    constants: int = 0
    """A digest of all else that went into it."""
    changes: tuple[str, ...] = ()
    """The calls that have changed its values since the last layer."""

    @property
    def is_zero(self) -> bool:
        return not self.sources and not any(each.any() for each in self.values)


_NOISE = Quiet(())
"""The origin of a tensor that no layer has led to."""


class Exit(NamedTuple):
    """A tensor that has left torch, as by `numpy()` or `item()`."""

    values: torch.Tensor
    quiet: Quiet | None


class Noiseless(Follower):
    """Keeps a `Quiet` for each tensor that follows a layer. It never changes a result, and never moves a generator."""

    def __init__(self, action_size: int, hears_every_draw: bool = False) -> None:
        """Unless `hears_every_draw`, a draw without a centre is noticed only if it is given a followed tensor."""
        super().__init__()
        self.exits: list[Exit] = []
        """The exits that have as many values as an action."""
        self.hears_every_draw = hears_every_draw
        self._action_size = action_size
        self._known: Any = WeakIdKeyDictionary()
        """For each tensor that is followed: its values when it was made, and its `Quiet` if that is known."""

    def start_from(self, layer: nn.Module, output: torch.Tensor) -> None:
        values = output.detach().clone()
        self._known[output] = values, Quiet((values,) * len(MEAN_AND_MODE), frozenset({LayerOutput(layer, values)}))

    def note_exit(self, tensor: torch.Tensor) -> None:
        if tensor in self._known and tensor.numel() == self._action_size:
            self.exits.append(Exit(tensor.detach().clone(), self.quiet_of(tensor)))

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        arrays = [each for each in tree_leaves((args, kwargs)) if isinstance(each, trees.ARRAYS)]
        is_followed = any(each in self._known for each in arrays)
        if not (is_followed or name in CENTRES or self.hears_every_draw):
            return function(*args, **kwargs)
        quiets: dict[int, Quiet | None] = {}
        with suppress(Exception):  # Whatever cannot be followed is unknown.
            if name in _LEAVES_TORCH:
                self.note_exit(args[0])
            quiets = {id(each): self.quiet_of(each) for each in arrays}
        generators = torch_fingerprint()
        result = function(*args, **kwargs)
        has_drawn = "generator" in kwargs or generators != torch_fingerprint()
        if not (is_followed or has_drawn):
            return result
        made = args[0] if name == "__setitem__" else result
        if outputs := [each for each in tree_leaves(made) if isinstance(each, torch.Tensor)]:
            found: list[Quiet | None] = [None] * len(outputs)
            if (name in CENTRES or not has_drawn) and "out" not in kwargs:
                with suppress(Exception), torch.no_grad():
                    found = _without_noise(name, function, args, kwargs, quiets) or found
            for output, quiet in zip(outputs, found, strict=False):
                self._known[output] = quiet and output.detach().clone(), quiet
        return result

    def quiet_of(self, array: Any) -> Quiet | None:
        if array not in self._known:
            return Quiet((array,) * len(MEAN_AND_MODE))
        made, quiet = self._known[array]
        return quiet if quiet and torch.equal(made, array) else None  # It may have been written through a view.


def _without_noise(
    name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], quiets: dict[int, Quiet | None]
) -> list[Quiet | None]:
    """The `Quiet` of each tensor that the call has made; none if they are unknown."""
    arguments, operation = tree_leaves((args, kwargs)), name.strip("_")
    given = [quiets[id(each)] for each in arguments if isinstance(each, trees.ARRAYS)]

    def again(call: Callable[..., Any], way: int) -> list[torch.Tensor]:
        def quiet_values(each: Any) -> Any:
            if not isinstance(each, trees.ARRAYS):
                return each
            quiet = quiets[id(each)]
            return trees.copy_leaf(each if quiet is None else quiet.values[way])  # The call may write to it.

        positional, named = tree_map(quiet_values, (args, kwargs))
        result = call(*positional, **named)
        return [each for each in tree_leaves(positional[0] if result is None else result) if torch.is_tensor(each)]

    def derived(calls: tuple[Callable[..., Any], ...], origins: Iterable[Quiet | None]) -> list[Quiet | None]:
        made = zip(*(again(call, way) for way, call in enumerate(calls)), strict=True)
        return [origin and replace(origin, values=values) for origin, values in zip(origins, made, strict=False)]

    plain = (function,) * len(MEAN_AND_MODE)
    if name in CENTRES:
        centre = CENTRES[name]
        first = args[0] if args else next(iter(kwargs.values()))
        return derived(centre.calls, [quiets[id(first)] if centre.follows_input and torch.is_tensor(first) else _NOISE])
    if name == "broadcast_tensors":
        return derived(plain, given)
    if operation in _PRODUCTS and any(each and each.is_zero for each in given):  # As in `std * noise`.
        return derived(plain, [_NOISE])
    if None in given:
        return []
    known = [each for each in given if each]
    ours, others = [each for each in known if each.sources], [each for each in known if not each.sources]
    if not ours:
        return derived(plain, [_NOISE])
    if operation not in _SCALINGS and not all(each.is_zero for each in others):
        return []
    numbers = [each for each in arguments if isinstance(each, int | float | np.number)]
    digest = trees.digest([numbers, [each.values for each in others]])
    origin = Quiet(
        (),
        frozenset().union(*(each.sources for each in ours)),
        hash((digest, *(each.constants for each in ours))),
        max((each.changes for each in ours), key=len),
    )
    made = derived(plain, repeat(origin))
    return [
        each and _named(each, ours[0], operation, [*numbers, *(other.values[0] for other in others)]) for each in made
    ]


def _named(made: Quiet, before: Quiet, operation: str, operands: list[Any]) -> Quiet:
    """Add this call to the `changes` of `made`, if it has changed the values."""
    old, new = before.values[0], made.values[0]
    if old.numel() != new.numel() or torch.allclose(old.flatten().to(new), new.flatten()):
        return made
    numbers = ", ".join(f"{each:.4g}" for each in dict.fromkeys(trees.flat_values(operands)[:4]))
    return replace(made, changes=(*made.changes, f"{operation}({numbers})"))
