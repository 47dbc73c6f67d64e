"""What is being evaluated."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from rl_eval_callback.envs.training import Training
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_env
from rl_eval_callback.isolation.reach import Reach
from rl_eval_callback.normalizers import take_statistics
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies import calls_for, sb3, unwrapped
from rl_eval_callback.policies.call import Call
from rl_eval_callback.policies.inputs import entry_point


@dataclass(eq=False)
class Subject:
    """A policy with at most one of `normalizer`, which is called, and `statistics`, which came out of an env."""

    policy: Any
    normalizer: Any = None
    statistics: EnvStatistics | None = None
    training: Training = field(default_factory=Training)
    module: nn.Module | None = None
    """Kept in eval mode as a whole while the live policy plays."""

    @classmethod
    def of(cls, policy: Any, normalizer: Any = None, module: nn.Module | None = None) -> "Subject":
        if policy is None or isinstance(policy, str) or is_env(policy):
            raise EvalError(f"The policy must be a module or a function of the observations, not {policy!r}.")
        statistics = take_statistics(normalizer)
        called = None if statistics is not None or is_env(normalizer) else normalizer
        training = Training.of(filter(is_env, (normalizer, sb3.training_env(policy))))
        subject = cls(unwrapped(sb3.without_model(policy)), called, statistics, training, module)
        if statistics is not None and not is_env(normalizer) and normalizer in subject.policy_reach:
            raise EvalError(
                f"The policy holds the {type(normalizer).__name__} that `normalizer` names. If it applies it, leave "
                "`normalizer` out. If not, name only the actor in `policy`."
            )
        return subject

    def calls(self, deterministic: bool) -> list[Call]:
        return calls_for(self.policy, deterministic)

    @cached_property
    def policy_reach(self) -> Reach:
        return Reach(self._policy_roots)

    @cached_property
    def normalizer_reach(self) -> Reach | None:
        return None if self.normalizer is None else Reach({"normalizer": entry_point(self.normalizer)})

    @cached_property
    def reach(self) -> Reach:
        if self.normalizer is None:
            return self.policy_reach
        return Reach({"normalizer": entry_point(self.normalizer), **self._policy_roots})

    @cached_property
    def _policy_roots(self) -> dict[str, Any]:
        entered = self.calls(deterministic=True)[0].enters
        return {"policy": self.policy, **{f"policy{position}": each for position, each in enumerate(entered)}}
