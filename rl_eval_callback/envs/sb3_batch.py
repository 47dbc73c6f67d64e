"""Stable-Baselines3's `VecEnv`, with its sub-envs in this process or in others."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.layers import RemoteMembers, layers, members
from rl_eval_callback.envs.raw_reward import LIFE_LOSS, raw_depth
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, lineage, patched


class SB3Batch(Batch):
    kind = "an SB3 VecEnv"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.count = env.num_envs
        self.action_space = env.action_space
        self._core = [layer for layer in layers(env) if is_a(layer, "VecEnv")][-1]
        self._has_masks = False
        self._monitors: _Monitors | None = None
        if is_a(self._core, "DummyVecEnv", "SubprocVecEnv"):
            sub_envs = RemoteMembers(self._core)
            self.needs_rebuilding = sub_envs.has("world")  # Box2D's, which remembers its contacts.
            self._has_masks = sub_envs.has("action_masks")
            local = members(env)
            wrappers = [type(layer) for layer in layers(local[0])[:-1]] if local else sub_envs.wrapper_classes()
            if raw_depth(wrappers):
                self._monitors = _Monitors(sub_envs, self.count, wrappers)
                self.kind += ", scored by its Monitor"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_a(env, "VecEnv") and hasattr(env, "step_wait")

    def enter(self, stack: ExitStack) -> None:
        for layer in layers(self.env):
            if is_a(layer, "VecNormalize"):
                stack.enter_context(patched(layer, "norm_reward", False))

    def reset(self, seed: int) -> tuple[Any, Any]:
        self.env.seed(seed)
        if self._monitors is not None:
            self._monitors.before_reset()
        return self.env.reset(), list(self._core.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, done, infos = self.env.step(actions)
        if not done.any():
            return observations, rewards, done, done, infos
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], dtype=bool)
        if self._monitors is not None:
            done = self._monitors.ended(done, truncated)
        return observations, rewards, done & ~truncated, done & truncated, infos

    def render(self, row: int) -> Any:
        return self._core.env_method("render", indices=row)[0]

    def masks(self) -> Any:
        return np.array(self._core.env_method("action_masks")) if self._has_masks else None

    def totals(self) -> tuple[Sequence[float], Sequence[int]] | None:
        return None if self._monitors is None else self._monitors.totals()


class _Monitors:
    """The `Monitor` in each sub-env. It is the one account of the raw reward that crosses a pipe."""

    def __init__(self, sub_envs: RemoteMembers, count: int, wrappers: list[type]) -> None:
        depth = raw_depth(wrappers)
        self._sub_envs, self._count = sub_envs, count
        self._above = ", ".join(cls.__name__ for cls in wrappers[:depth])
        self._loses_lives = any(lineage(cls) & LIFE_LOSS for cls in wrappers)
        if [position for position, cls in enumerate(wrappers) if "Monitor" in lineage(cls)] != [depth]:
            raise EvalError(
                f"The VecEnv's sub-envs reshape their rewards or episodes ({self._above}), and the raw score needs "
                "exactly one Monitor, beneath those wrappers: `wrap(Monitor(gymnasium.make(env_id)))`. Or pass the "
                "factory of one sub-env as `env`."
            )

    def before_reset(self) -> None:
        if self._loses_lives:  # Or the reset would carry on with an unfinished game.
            self._sub_envs.set("was_real_done", [True] * self._count)
        self._earlier = list(map(len, self._sub_envs.get("episode_returns")))
        self._finished: dict[int, tuple[float, int]] = {}

    def ended(self, done: Any, truncated: Any) -> Any:
        """`done`, without the rows that only lost a life."""
        done = done.copy()
        for row in set(np.flatnonzero(done).tolist()) - self._finished.keys():
            returns, lengths = (
                self._sub_envs.call(name, indices=row)[0][self._earlier[row] :]
                for name in ("get_episode_rewards", "get_episode_lengths")
            )
            if returns:
                self._finished[row] = float(returns[0]), lengths[0]
            elif self._loses_lives and not truncated[row]:
                done[row] = False
            else:
                raise EvalError(
                    f"One of {self._above} ended an episode that the Monitor beneath it did not see end, so its raw "
                    "score is lost. Put the time limit beneath the Monitor, or pass the factory of one sub-env as "
                    "`env`."
                )
        return done

    def totals(self) -> tuple[Sequence[float], Sequence[int]]:
        running = self._sub_envs.get("rewards")
        rows = [self._finished.get(row, (float(sum(rewards)), len(rewards))) for row, rewards in enumerate(running)]
        return [total for total, _ in rows], [length for _, length in rows]
