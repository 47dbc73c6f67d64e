"""What is known about the training side, and the evaluation set-ups that contradict it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rl_eval_callback import trees
from rl_eval_callback.envs.layers import NORMALIZERS, cores, transforms
from rl_eval_callback.envs.torchrl_transforms import hidden_names
from rl_eval_callback.errors import EvalError


@dataclass(frozen=True)
class Training:
    wrappers: tuple[str, ...] = ()
    """The wrappers that change the training envs' observations or actions."""
    cores: frozenset[int] = frozenset()
    unused_normalizers: dict[str, int] = field(default_factory=dict)
    """The module's normalizers that are neither named nor used by the policy, with their sizes."""

    @classmethod
    def of(cls, envs: Iterable[Any]) -> "Training":
        envs = list(envs)
        names = dict.fromkeys(wrapper.__name__ for env in envs for wrapper in transforms(env))
        names |= dict.fromkeys(name for env in envs for name in sorted(hidden_names(env) & NORMALIZERS))
        return cls(tuple(names), frozenset(core for env in envs for core in cores(env)))

    def check_env(self, env: Any, *, bare_id: bool, has_normalizer: bool) -> None:
        """A factory may leave wrappers out on purpose, but never the normalizer."""
        if "ObservationNorm" in self.wrappers and not has_normalizer:
            # Each env that a factory builds may have drawn its own statistics with `init_stats`.
            raise EvalError("The training env has ObservationNorm. Name that env in `normalizer`, so that it is used.")
        present = {wrapper.__name__ for wrapper in transforms(env)}
        missing = [
            name for name in self.wrappers if name not in present and not (has_normalizer and name in NORMALIZERS)
        ]
        missing = missing if bare_id else [name for name in missing if name in NORMALIZERS]
        if not missing:
            return
        fixes = ["pass the factory that builds the training env as `env`"] if bare_id else []
        if NORMALIZERS.intersection(missing):
            fixes.append("name the training env in `normalizer`")
        raise EvalError(
            f"The training env has {', '.join(missing)}, which the evaluation env lacks, so the score would be "
            f"wrong. To fix it, {', and '.join(fixes)}."
        )

    def check_observations(self, observations: Any) -> None:
        size = sum(math.prod(leaf.shape[1:]) for _, leaf in trees.leaves(observations))
        for name, normalized_size in self.unused_normalizers.items():
            if normalized_size == size:
                raise EvalError(
                    f"The module's {name!r} looks like an observation normalizer, but the policy does not use it. "
                    f"Pass `normalizer={name!r}`, or `normalizer=torch.nn.Identity()` if the policy takes raw "
                    "observations."
                )
