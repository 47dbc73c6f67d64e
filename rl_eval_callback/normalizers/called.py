"""A normalizer that we call: the user's module, function or object with a `normalize` method."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.normalizers.in_wrappers import probe_wrappers
from rl_eval_callback.normalizers.protocol import Normalizer
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, has_forward, is_required, parameters_of, uncompiled
from rl_eval_callback.support.placement import Placement, as_arrays
from rl_eval_callback.support.trees import Tree
from rl_eval_callback.support.walking.structure import Structure


class CalledNormalizer(Normalizer):
    def __init__(self, named: object) -> None:
        self.named = uncompiled(named)
        self.live = entry_point(named)
        self.description = getattr(self.named, "__qualname__", type(self.named).__name__)
        others = list(parameters_of(self.live).values())[1:]
        self.switches = {each.name: each.default for each in others if isinstance(each.default, bool)}
        """Its parameters that could be a switch for the update, with their defaults."""
        self.options: dict[str, bool] = {each.name: False for each in others if is_required(each)}
        self._place: Callable[[Tree], Tree] | None = None

    @cached_property
    def structure(self) -> Structure:
        return Structure({"normalizer": self.live})

    def __call__(self, observations: Tree) -> Tree:
        if self._place is None:
            return self._first_call(observations)
        return self.live(self._place(observations), **self.options)

    def probe_caller(self, env: Env) -> Env | None:
        return probe_wrappers(self.live, env)

    def __reduce__(self) -> tuple[Any, ...]:
        return CalledNormalizer, (self.named,)

    def _first_call(self, observations: Tree) -> Tree:
        errors = []
        for place in (self._placement(observations), as_arrays):  # It may be written in NumPy.
            try:
                normalized = self.live(place(observations), **self.options)
            except Exception as error:
                errors.append(error)
                continue
            if trees.first_leaf(normalized) is None:
                raise EvalError(f"The normalizer {self.description} must return observations, not {normalized!r}.")
            self._place = place
            return normalized
        means = [each.contents for each in self.structure.holders if each.path.endswith("mean")]
        sizes = [trees.describe_sizes(mean.reshape(1, -1)) for mean in means if isinstance(mean, trees.ARRAYS)]
        expected = f", whose statistics are for {sizes[0]}," if sizes else ""
        raise EvalError(
            f"The normalizer {self.description}{expected} failed on an observation of "
            f"{trees.describe_sizes(observations)}. ({quote(errors[0])})"
        ) from errors[0]

    def _placement(self, observations: Tree) -> Placement:
        """The placement of its tensor that is most like a mean. A count is often kept in another type."""
        shapes = [tuple(leaf.shape) for _, leaf in trees.leaves(observations)]

        def likeness(tensor: torch.Tensor) -> tuple[bool, ...]:
            fits = tensor.ndim > 0 and any(shape[-1:] == tensor.shape[-1:] for shape in shapes)
            return fits and not tensor.requires_grad, fits, tensor.ndim > 0

        tensors = (each for each in self.structure.arrays() if isinstance(each, torch.Tensor))
        floats = (each for each in tensors if each.is_floating_point() and not trees.is_lazy(each))
        return Placement.like(max(floats, key=likeness, default=None))


def entry_point(normalizer: object) -> Any:
    """The function or module that is called to normalize."""
    normalizer = uncompiled(normalizer)
    if isinstance(normalizer, nn.Module) and has_forward(normalizer):
        return normalizer
    entry = getattr(normalizer, "normalize", normalizer)
    if not callable(entry) or isinstance(entry, nn.Module | type):
        raise EvalError(
            f"The normalizer, a {type(normalizer).__name__}, cannot be called and has no `normalize` method. Write a "
            "method of the module that does to observations what training does, and name it in `normalizer`."
        )
    return entry
