"""TorchRL's envs, normalizers and actors, and any other `TensorDictModule`."""

from collections.abc import Mapping
from typing import Any

from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.integrations.torchrl.envs import TorchRLAdapter
from rl_eval_callback.integrations.torchrl.heard import HeardTorchRLEnv
from rl_eval_callback.integrations.torchrl.normalizers import FrozenTransforms, learns_its_own
from rl_eval_callback.integrations.torchrl.policies import TensorDictActor
from rl_eval_callback.integrations.torchrl.transforms import (
    hidden_normalizers,
    name_of,
    normalizes_observations,
    transforms_of,
)
from rl_eval_callback.normalizers.protocol import EnvStatistics
from rl_eval_callback.policies.convention import Convention
from rl_eval_callback.support.foreign import Env, Policy, is_a
from rl_eval_callback.support.libraries import Integration

_BOOKKEEPING = frozenset({"is_init", "step_count", "episode_reward", "action_mask"})


class TorchRL(Integration):
    packages = ("torchrl",)

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return TorchRLAdapter if is_a(env, "EnvBase") else None

    def close(self, env: Env) -> None:
        if not getattr(env, "is_closed", False):  # One that was never started would raise.
            env.close()

    def inner_env(self, layer: Env) -> Env | None:
        return layer.base_env if is_a(layer, "TransformedEnv") else None

    def step_limits(self, layer: Env) -> list[int]:
        return [each.max_steps for each in transforms_of(layer) if is_a(each, "StepCounter")]

    def transforms(self, layer: Env) -> list[tuple[str, bool]]:
        own = transforms_of(layer.transform) if is_a(layer, "TransformedEnv") else []
        found = [(each, normalizes_observations(each)) for each in reversed(own)]
        hidden = [] if own else hidden_normalizers(layer)
        return [
            *((name_of(each), norm) for each, norm in found if norm or is_a(each, "ObservationTransform")),
            *((name, True) for name in hidden),
        ]

    def needs_naming(self, transform: str) -> bool:
        return transform.startswith("ObservationNorm(")  # Through `init_stats`.

    def heard(self, env: Env) -> HeardTorchRLEnv | None:
        is_plain = is_a(env, "EnvBase") and len(env.batch_size) <= 1 and len(env.action_keys) == 1
        return HeardTorchRLEnv(env) if is_plain else None

    def normalizer(self, holder: object) -> EnvStatistics | None:
        return FrozenTransforms.of(holder)

    def stored_normalizer(self, state: Mapping[str, Any]) -> EnvStatistics | None:
        return FrozenTransforms.from_state(state) if state["kind"] == "torchrl" else None

    def learns_statistics(self, env: Env) -> bool:
        return learns_its_own(env)

    def conventions(self, policy: Policy, deterministic: bool) -> list[Convention]:
        return [TensorDictActor(policy, deterministic)] if is_a(policy, "TensorDictModuleBase") else []

    def actor_group(self, keys: list[str]) -> str | None:
        """The key "observation", if it is the only one. TorchRL's envs put even a plain observation under a key."""
        return "observation" if set(keys) - _BOOKKEEPING == {"observation"} else None
