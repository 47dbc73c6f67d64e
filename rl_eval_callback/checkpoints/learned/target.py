"""A module with its policy and its normalizer: what data is taken from, and given back to."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from rl_eval_callback.checkpoints.learned.places import Places
from rl_eval_callback.normalizers import normalizer_of
from rl_eval_callback.normalizers.called import CalledNormalizer
from rl_eval_callback.policies.agent import Agent
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.settings.selectors import is_function_of_module, select
from rl_eval_callback.support.foreign import is_env
from rl_eval_callback.support.generators import kept_generators

Part = Literal["policy", "normalizer"]
PARTS: tuple[Part, ...] = ("policy", "normalizer")


@dataclass(frozen=True)
class Target:
    module: nn.Module | None
    policy: Any = None
    normalizer: Any = None
    """This and `policy` are the settings that select the two parts."""
    replacements: Replacements = field(default_factory=dict)
    """Averaged tensors, which are scored in place of the module's own."""
    accelerator: torch.device | str = "cpu"

    def selected(self, part: Part) -> Any:
        """The policy or the normalizer itself. Raises `EvalError` if it does not exist yet."""
        if part == "policy" and self.policy is None:
            return self.module
        selector = getattr(self, part)
        with kept_generators() if is_function_of_module(selector) else nullcontext():
            return select(part, selector, self.module)

    def places(self, part: Part, from_module: bool = True) -> Places | None:
        """A part's places; None for a normalizer that is not called.

        A normalizer's paths start at the normalizer, since it may be restored without a module.
        """
        selected = self.selected(part)
        if part == "policy":
            roots = {"policy": Agent.of(selected).entry_points()} | (self._makers() if from_module else {})
            return Places(roots, self.module, from_module)
        normalizer = None if is_env(selected) else normalizer_of(selected)
        return Places({part: normalizer.live}, self.module) if isinstance(normalizer, CalledNormalizer) else None

    def _makers(self) -> dict[str, object]:
        """More roots for the walk: the selectors that make a new object each time, from values of the module."""
        functions = (part for part in PARTS if is_function_of_module(getattr(self, part)))
        makers = [getattr(self, part) for part in functions if self.selected(part) != self.selected(part)]
        return {"selector": (self.module, *makers)} if makers else {}
