"""EnvPool, bare or under wrappers. Its seed is fixed when it is built, and it can step some rows alone."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.envs.gymnasium_batch import GymnasiumBatch
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, patched


class EnvPoolBatch(GymnasiumBatch):
    kind = "an EnvPool"
    ignores_seed = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        pool, config = self._core, self._core.config
        if pool.is_async or config["max_num_players"] != 1:
            raise EvalError(
                "Only a synchronous, single-player EnvPool can be scored. Leave `batch_size` out: "
                "`lambda num_envs, seed: envpool.make_gymnasium(task, num_envs=num_envs, seed=seed)`."
            )
        if config.get("episodic_life"):
            raise EvalError(
                "This EnvPool ends an episode at each lost life, and does not report what is earned between lives. "
                "Build the evaluation pool with `episodic_life=False`."
            )
        self._clips_reward = config.get("reward_clip", False)

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_a(layers(env)[-1], "EnvPoolMixin")

    def enter(self, stack: ExitStack) -> None:
        self._pool_reset, self._pool_step = self._core.reset, self._core.step
        stack.enter_context(patched(self._core, "reset", self._reset_all))
        stack.enter_context(patched(self._core, "step", self._step_unfinished))
        super().enter(stack)

    def render(self, row: int) -> Any:
        return self._core.render(env_ids=row)[0]

    def _reset_all(self, **_: Any) -> Any:
        """Without the seed, which would only draw a warning."""
        self._unfinished = np.arange(self.count)
        return self._pool_reset()

    def _step_unfinished(self, actions: Any) -> Any:
        rows = self._unfinished
        if len(rows) == self.count:
            result = self._all_rows = self._pool_step(actions)
        else:
            result = self._pool_step(trees.map_leaves(lambda leaf: leaf[rows], actions), rows)
            rows = result[4]["env_id"]
            for (_, kept), (_, new) in zip(trees.leaves(self._all_rows), trees.leaves(result), strict=True):
                kept[rows] = new
        if (done := result[2] | result[3]).any():
            self._unfinished = rows[~done]
        observations, reward, terminated, truncated, info = self._all_rows
        return observations, info["reward"] if self._clips_reward else reward, terminated, truncated, info
