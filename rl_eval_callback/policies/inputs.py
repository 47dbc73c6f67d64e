"""From an env's observations to a policy's input, through the normalizer."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from rl_eval_callback import trees
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.foreign import is_a
from rl_eval_callback.isolation.reach import Reach, uncompiled
from rl_eval_callback.policies.pinning import holds_statistics, mean_of
from rl_eval_callback.policies.placement import Placement

_UPDATE_ARGUMENTS = ("update", "update_stats", "update_statistics", "update_running_mean", "train", "training")


class Inputs:
    """`plain` only places observations for the policy; `normalized` takes them through the normalizer first."""

    def __init__(self, placement: Placement, normalizer: "CalledNormalizer | None" = None) -> None:
        self.plain = placement
        self.normalizer = normalizer

    def normalized(self, observations: Any) -> Any:
        return self.plain(observations if self.normalizer is None else self.normalizer(observations))


class CalledNormalizer:
    """A normalizer that is a module, a function or an object with a `normalize` method."""

    def __init__(self, normalizer: Any, reach: Reach) -> None:
        self.reach = reach
        self._root = uncompiled(normalizer)
        self._entry = entry_point(normalizer)
        self.description = getattr(self._root, "__qualname__", type(self._root).__name__)
        signed = self._entry.forward if isinstance(self._entry, nn.Module) else self._entry
        switches = {name: False for name in list(parameters_of(signed))[1:] if name in _UPDATE_ARGUMENTS}
        self._function = partial(self._entry, **switches) if switches else self._entry
        self._place: Callable[[Any], Any] = Placement.of_normalizer(reach)
        self._tried = False

    def __call__(self, observations: Any) -> Any:
        return self._function(self._place(observations)) if self._tried else self._first_call(observations)

    def is_within(self, policy_reach: Reach) -> bool:
        return self._root in policy_reach or any(holder in policy_reach for holder in self.reach.objects.values())

    @contextmanager
    def listening(self) -> Iterator[list[str]]:
        """Collects the calls to this normalizer. Through the tracer, since a plain function cannot be shadowed."""
        methods = [self._root] + [
            getattr(holder, name, None)
            for holder in self.reach.objects.values()
            if (holder is self._root or holds_statistics("", holder)) and not is_a(holder, "LightningModule")
            for name in ("forward", "normalize", *(() if isinstance(holder, nn.Module) else ("__call__",)))
        ]
        targets = [
            (each.__code__, getattr(each, "__self__", None))
            for each in map(uncompiled, methods)
            if hasattr(each, "__code__")
        ]
        calls: list[str] = []

        def on_call(frame: FrameType, *_: Any) -> None:
            for code, holder in targets:
                if frame.f_code is code and (holder is None or any(each is holder for each in frame.f_locals.values())):
                    calls.append(code.co_name)

        tracer = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield calls
        finally:
            sys.settrace(tracer)

    def _first_call(self, observations: Any) -> Any:
        errors = []
        # One that is written in NumPy may not bear tensors.
        for place in (self._place, partial(trees.map_leaves, lambda leaf: trees.to_numpy(leaf).copy())):
            try:
                normalized = self._function(place(observations))
            except Exception as error:
                errors.append(error)
                continue
            if trees.first_leaf(normalized) is None:
                raise EvalError(f"The normalizer {self.description} must return observations, not {normalized!r}.")
            self._place, self._tried = place, True
            return normalized
        means = [mean for holder in self.reach.objects.values() if (mean := mean_of(holder)) is not None]
        expected = f", whose statistics are for {trees.describe_sizes(means[0].reshape(1, -1))}," if means else ""
        raise EvalError(
            f"The normalizer {self.description}{expected} failed on an observation of "
            f"{trees.describe_sizes(observations)}. Build the evaluation env with the same wrappers as the training "
            f"env. ({quote(errors[0])})"
        ) from errors[0]


def entry_point(normalizer: Any) -> Any:
    """What is called to normalize."""
    normalizer = uncompiled(normalizer)
    if isinstance(normalizer, nn.Module) and has_forward(normalizer):
        return normalizer
    entry = getattr(normalizer, "normalize", normalizer)
    if not callable(entry) or isinstance(entry, nn.Module | type):
        raise EvalError(
            f"The normalizer, a {type(normalizer).__name__}, cannot be called and has no `normalize` method. Pass a "
            "module, a function of the observations, or the training env."
        )
    return entry


def has_forward(module: nn.Module) -> bool:
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return "forward" in vars(module) or owner.__name__ not in ("Module", "LightningModule")


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # TorchScript and C functions.
        return {}
