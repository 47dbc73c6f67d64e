"""ManiSkill's batched envs, bare or in `ManiSkillVectorEnv`."""

from typing import Any

from rl_eval_callback.envs.gymnasium_batch import GymnasiumBatch
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.foreign import is_a


class ManiSkillBatch(GymnasiumBatch):
    kind = "a ManiSkill env"

    @staticmethod
    def recognises(env: Any) -> bool:
        core = layers(env)[-1]
        return is_a(core, "BaseEnv") and hasattr(core, "reconfiguration_freq")

    def reset(self, seed: int) -> tuple[Any, Any]:
        # A used scene remembers its contacts: the same seed then gives the in-hand task another return.
        observations, info = self.env.reset(seed=seed, options={"reconfigure": True})
        return observations, info
