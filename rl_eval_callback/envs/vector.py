"""Batched envs with Gymnasium's five-value step, whether they speak NumPy or torch."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from rl_eval_callback.envs.adapter import BatchAdapter, checked_reset, uses_box2d
from rl_eval_callback.envs.info import FINAL_OBS
from rl_eval_callback.envs.layers import batch_size, core_of, layers, remote_envs, spec_of, sub_envs
from rl_eval_callback.envs.reward import RewardLayers, Tap, Transition, play_on_after_lost_lives, score_sub_envs
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, is_a, patched
from rl_eval_callback.support.libraries import integration_of
from rl_eval_callback.support.trees import Tree

_ATTEMPTS_TO_CLEAR_AUTORESET = 16


class OutOfView(Exception):
    """The env renders only another of its rows."""

    def __init__(self, row_in_view: int) -> None:
        self.row_in_view = row_in_view


def frame_of(env: Env, row: int) -> Any:
    """Render one row. Raises `OutOfView` if the env gives a single image that shows another row."""
    frames, core = env.render(), core_of(env)
    if getattr(frames, "ndim", None) != 3:
        return None if frames is None else frames[row]
    row_in_view = integration_of(core).row_in_view(core)
    if row != row_in_view:
        raise OutOfView(row_in_view)
    return frames


def autoreset_mode(env: Env, default: str = "NextStep") -> str:
    """NextStep, SameStep or Disabled. The attribute comes first, since before Gymnasium 1.4 envs share metadata."""
    mode = getattr(core_of(env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode", default)
    return str(getattr(mode, "value", mode))


def row_action_space(env: Env, rows: int) -> Any:
    for layer in layers(env):
        if (space := getattr(layer, "single_action_space", None)) is not None:
            is_foreign_box = is_a(space, "Box") and not isinstance(space, gym.Space)  # Some have their own spaces.
            return gym.spaces.Box(-np.inf, np.inf, tuple(space.shape)) if is_foreign_box else space
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Box) and len(space.shape) > 1 and space.shape[0] == rows:
        return gym.spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    return space


class VectorAdapter(BatchAdapter):
    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        self.rows = batch_size(env) or 1
        self.action_space = row_action_space(env, self.rows)
        self._remote = remote_envs(env)
        self.wears = "box2d" in str(getattr(spec_of(self.core), "entry_point", "")) or uses_box2d(env)
        self._resets_rows = autoreset_mode(env) == "Disabled"
        self.may_reset_within_step &= autoreset_mode(env, default="SameStep") != "NextStep"
        self._has_mask_method: bool | None = None
        self._reward_layers = RewardLayers(env, from_id)

    def spaces(self) -> tuple[Any, Any]:
        return None, row_action_space(self.env, self.rows)

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        play_on_after_lost_lives(self.env, stack)
        for layer in layers(self.env)[:-1]:
            # Such a wrapper resets finished rows, and some tasks crash on that.
            if vars(layer).get("auto_reset") is True:
                stack.enter_context(patched(layer, "auto_reset", False))
        wrappers, self._checks = self._reward_layers, checks
        wrappers.switch_off_reshapers(stack)
        self._task = Tap(wrappers.layers[wrappers.depth], stack) if wrappers.outside else None
        self._sub_envs = score_sub_envs(sub_envs(self.env), checks, stack)
        self._returns: list[Any] = []

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        if self._keeps_autoreset_through_reset():
            self._clear_autoreset(seed)
        result = checked_reset(self.reset_rows(seed, **options))
        if self._task is not None:
            self._task.take_rewards()
        return result

    def reset_rows(self, seed: int, **options: Any) -> object:
        return self.env.reset(seed=seed, **options)

    def step(self, actions: Tree, /) -> Transition:
        observations, reward, terminated, truncated, info = self.env.step(actions)
        if self._task is not None:
            reward = self._take_task_reward(self._task.take_rewards(), reward)
        if self._resets_rows and (done := terminated | truncated).any():
            # A reset may write into what the step returned.
            reward, terminated, truncated, info = trees.copied((reward, terminated, truncated, info))
            info = {**info, FINAL_OBS: trees.copied(observations)} if isinstance(info, dict) else info
            observations, _ = self.env.reset(options={"reset_mask": done})
        return observations, reward, terminated, truncated, info

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        for each in self._sub_envs[row : row + 1]:
            each.compare()
        if self._returns:
            task, outer = (trees.flat_values(each) for each in self._returns)
            self._returns = []
            for differing in np.flatnonzero(~np.isclose(task, outer, 1e-4, 1e-6) & np.isfinite(task + outer))[:1]:
                self._reward_layers.refuse(self._checks, task[differing], outer[differing])
        return None, None

    def masks(self) -> Any:
        if (method := getattr(self.env, "action_masks", None) or getattr(self.core, "action_masks", None)) is not None:
            return method()
        if self._has_mask_method is None:
            self._has_mask_method = hasattr(self.core, "call") and all(
                self.core.call("has_wrapper_attr", "action_masks")
            )
        return np.array(self.core.call("action_masks")) if self._has_mask_method else None

    def render(self, row: int) -> Any:
        if envs := sub_envs(self.env):
            return envs[row].render()
        return frame_of(self.env, row)

    def _take_task_reward(self, task_rewards: list[Any], outer_reward: Any) -> Any:
        if self._reward_layers.has_statistics and task_rewards:
            return sum(task_rewards[1:], task_rewards[0])
        if len(task_rewards) == 1 and np.shape(task_rewards[0]) == np.shape(outer_reward):
            # Summed where they are, so that an accelerator is not read at every step.
            task, outer = self._returns or (0, 0)
            self._returns = [task + task_rewards[0], outer + outer_reward]
        return outer_reward

    def _keeps_autoreset_through_reset(self) -> bool:
        return bool(self._remote) and not self.core.shared_memory and autoreset_mode(self.env) == "NextStep"

    def _clear_autoreset(self, seed: int) -> None:
        """Step until no sub-env has just finished.

        Without shared memory, such a sub-env would spend its next step on an unseeded reset, even after ours.
        """
        for _ in range(_ATTEMPTS_TO_CLEAR_AUTORESET):
            self.core.reset(seed=seed)
            _, _, terminated, truncated, _ = self.core.step(self.core.action_space.sample())
            if not (terminated | truncated).any():
                return
        raise EvalError("This AsyncVectorEnv cannot be reset cleanly. Build it with `shared_memory=True`.")
