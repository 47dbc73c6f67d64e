"""EnvPool, bare or under wrappers. Its seed is fixed when it is built, and it can step some rows alone."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_eval_callback.envs.adapter import BatchAdapter
from rl_eval_callback.envs.layers import core_of
from rl_eval_callback.envs.vector import VectorAdapter
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, is_a, patched
from rl_eval_callback.support.libraries import Integration

_NO_LIMIT = 2**31 - 1


class EnvPool(Integration):
    packages = ("envpool",)
    simulates_rows_apart = True

    def adapter(self, env: Env) -> type[BatchAdapter] | None:
        return EnvPoolAdapter if is_a(core_of(env), "EnvPoolMixin") else None

    def step_limits(self, layer: Env) -> list[int]:
        limit = layer.config["max_episode_steps"] if is_a(layer, "EnvPoolMixin") else _NO_LIMIT
        return [limit] if limit < _NO_LIMIT else []


class EnvPoolAdapter(VectorAdapter):
    kind = "an EnvPool"
    ignores_seed = True
    takes_options = may_reset_within_step = False

    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        pool, config = self.core, self.core.config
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

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        self._pool_reset, self._pool_step = self.core.reset, self.core.step
        stack.enter_context(patched(self.core, "reset", self._reset_all))
        stack.enter_context(patched(self.core, "step", self._step_unfinished))
        super().enter(stack, checks)

    def render(self, row: int) -> Any:
        return self.core.render(env_ids=row)[0]

    def _reset_all(self, **_: Any) -> Any:
        """Without the seed, which would only draw a warning."""
        self._unfinished = np.arange(self.rows)
        return self._pool_reset()

    def _step_unfinished(self, actions: Any) -> Any:
        rows = self._unfinished
        if len(rows) == self.rows:
            result = self._all_rows = self._pool_step(actions)
        else:
            result = self._pool_step(trees.map_leaves(lambda leaf: leaf[rows], actions), rows)
            rows = result[4]["env_id"]
            for (_, kept), (_, new) in zip(trees.leaves(self._all_rows), trees.leaves(result), strict=True):
                kept[rows] = new
        if np.count_nonzero(done := result[2] | result[3]):  # Quicker than `any`.
            self._unfinished = rows[~done]
        observations, reward, terminated, truncated, info = self._all_rows
        return observations, info["reward"] if self._clips_reward else reward, terminated, truncated, info
