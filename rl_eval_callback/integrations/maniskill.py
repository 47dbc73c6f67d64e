"""ManiSkill's batched envs, bare or in `ManiSkillVectorEnv`."""

from typing import Any

from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import core_of, spec_of
from rl_eval_callback.envs.vector import VectorAdapter
from rl_eval_callback.support.foreign import Env, is_a
from rl_eval_callback.support.libraries import Integration


class ManiSkill(Integration):
    packages = ("mani_skill",)
    simulates_rows_apart = True

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return ManiSkillAdapter if hasattr(core_of(env), "reconfiguration_freq") else None

    def is_single(self, env: Env) -> bool:
        return is_a(env, "CPUGymWrapper")


class ManiSkillAdapter(VectorAdapter):
    kind = "a ManiSkill env"
    stays_fresh = True
    may_reset_within_step = False  # Its vector wrapper's resets are switched off.

    def reset_rows(self, seed: int, **options: Any) -> object:
        if self._user_decides():
            return super().reset_rows(seed, **options)
        # A used scene remembers its contacts: the same seed then gives the in-hand task another return.
        return self.env.reset(seed=seed, options={"reconfigure": True} | options.get("options", {}))

    def _user_decides(self) -> bool:
        """Whether the user has set `reconfiguration_freq`, perhaps since reconfiguring can exhaust a GPU's memory.

        Only the spec tells a chosen 0 from the default.
        """
        spec = spec_of(self.core)
        return spec is not None and spec.kwargs.get("reconfiguration_freq") is not None
