"""What is being evaluated: the policy with its normalizer, and all that travels with them to a worker."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from rl_eval_callback.envs.task import Training
from rl_eval_callback.errors import EvalError
from rl_eval_callback.normalizers import normalizer_of
from rl_eval_callback.normalizers.protocol import EnvStatistics, Normalizer
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.policies.copying.tensors import Replacements
from rl_eval_callback.policies.ways import Way, ways_to_act
from rl_eval_callback.settings import EpisodeFunction
from rl_eval_callback.support.foreign import Policy, is_env, unwrapped
from rl_eval_callback.support.libraries import integration_of
from rl_eval_callback.support.walking.reach import Reach


@dataclass(eq=False)
class Agent:
    policy: Policy
    normalizer: Normalizer | None = None
    training: Training = field(default_factory=Training)
    module: nn.Module | None = None
    """The module around the policy. All of it is kept in eval mode while the policy plays."""
    episode_metrics: dict[str, EpisodeFunction] = field(default_factory=dict)
    success: EpisodeFunction | None = None
    """`episode_metrics` and `success` travel with the policy, since they may use networks of the same step."""
    replacements: Replacements = field(default_factory=dict)
    """Averaged weights, which a copy gets in place of the module's own."""

    @classmethod
    def of(cls, policy: Policy, normalizer: object = None, module: nn.Module | None = None) -> "Agent":
        if policy is None or isinstance(policy, str) or is_env(policy):
            raise EvalError(f"The policy must be a module or a function of the observations, not {policy!r}.")
        library = integration_of(getattr(policy, "__self__", policy))
        training = Training.of([env for env in (normalizer, library.training_env(policy)) if is_env(env)])
        agent = cls(unwrapped(library.acting_part(policy)), normalizer_of(normalizer), training, module)
        is_copy = isinstance(agent.normalizer, EnvStatistics) and agent.normalizer is not normalizer
        parts = policy.modules() if isinstance(policy, nn.Module) else ()
        if is_copy and not is_env(normalizer) and any(part is normalizer for part in parts):
            raise EvalError(
                f"The policy holds the {type(normalizer).__name__} that `normalizer` names. If it applies it, leave "
                "`normalizer` out. If not, name only the actor in `policy`."
            )
        return agent

    @property
    def owner(self) -> object:
        """The policy, or the object whose method it is."""
        function = getattr(self.policy, "func", self.policy) if not isinstance(self.policy, nn.Module) else self.policy
        return getattr(function, "__self__", function)

    def ways(self, deterministic: bool) -> list[Way]:
        return ways_to_act(self.policy, deterministic)

    @cached_property
    def _conventions(self) -> list[Convention]:
        return [each for way in self.ways(deterministic=True) for each in way.conventions]

    @property
    def may_take_mask(self) -> bool:
        return any(each.takes_mask for each in self._conventions)

    def entry_points(self) -> tuple[object, ...]:
        """The policy, and those of its functions and modules that we may call."""
        return self.policy, *(each for convention in self._conventions for each in convention.entered)

    def reach(self) -> Reach:
        """What the policy and the normalizer read of the user's objects."""
        return Reach({"policy": self.entry_points(), "normalizer": self.normalizer and self.normalizer.live})

    @property
    def is_on_accelerator(self) -> bool:
        return any(isinstance(each, torch.Tensor) and not each.is_cpu for each in self.reach().arrays())

    @property
    def has_functions(self) -> bool:
        return bool(self.episode_metrics) or self.success is not None
