"""rsl_rl's `VecEnv`, as Isaac Lab and mjlab wrap their envs in it."""

from contextlib import ExitStack
from typing import Any

import torch

from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.gymnasium_batch import row_action_space
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a


class RslRlBatch(Batch):
    kind = "an rsl_rl VecEnv"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if len(layers(env)) == 1:
            raise EvalError(
                "An rsl_rl VecEnv has no seeded reset. Keep the env that it wraps in its `env` attribute, with "
                "Gymnasium's `reset(seed=...)`, or pass that env itself."
            )
        self._inner = layers(env)[1]
        self.count = env.num_envs
        self.action_space = row_action_space(self._inner, self.count)

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_a(env, "VecEnv") and hasattr(type(env), "get_observations")

    def enter(self, stack: ExitStack) -> None:
        """It plays as it is."""

    def reset(self, seed: int) -> tuple[Any, Any]:
        _, extras = self._inner.reset(seed=seed)
        return self.env.get_observations(), extras

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, dones, extras = self.env.step(actions)
        done = dones.bool()
        truncated = extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(done)
        return observations, rewards, done & ~truncated, done & truncated, extras

    def render(self, row: int) -> Any:
        return self._inner.render()
