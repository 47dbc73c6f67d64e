"""A module with its policy and its normalizer: what data is taken from, and given back to."""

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
    """These two are selectors."""
    replacements: Replacements = field(default_factory=dict)
    """Averaged tensors, which are scored in place of the module's own."""
    accelerator: torch.device | str = "cpu"

    def selected(self, part: Part) -> Any:
        """Raises `EvalError` if it does not exist yet."""
        if part == "policy" and self.policy is None:
            return self.module
        with kept_generators():
            return select(part, getattr(self, part), self.module)

    def places(self, part: Part, from_module: bool = True) -> Places | None:
        """None for a normalizer that is not called. Its paths start at itself, since it may have no module."""
        selected = self.selected(part)
        if part == "policy":
            roots = {"policy": Agent.of(selected).entry_points()} | (self._makers() if from_module else {})
            return Places(roots, self.module, from_module)
        normalizer = None if is_env(selected) else normalizer_of(selected)
        return Places({part: normalizer.live}, self.module) if isinstance(normalizer, CalledNormalizer) else None

    def _makers(self) -> dict[str, object]:
        """A selector that makes a new object each time takes the values for it from the module."""
        functions = (part for part in PARTS if is_function_of_module(getattr(self, part)))
        makers = [getattr(self, part) for part in functions if self.selected(part) != self.selected(part)]
        return {"selector": (self.module, *makers)} if makers else {}
