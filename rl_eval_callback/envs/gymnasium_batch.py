"""Batched envs with Gymnasium's five-value step, whether they speak NumPy or torch."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_eval_callback import trees
from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.layers import RemoteMembers, layers, members
from rl_eval_callback.envs.raw_reward import LIFE_LOSS, Tap, raw_layer
from rl_eval_callback.envs.seats import uses_box2d
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, patched

_ATTEMPTS_TO_CLEAR_AUTORESET = 16


def autoreset_mode(env: Any) -> str:
    """NextStep, SameStep or Disabled. The attribute first: before Gymnasium 1.4, envs share their metadata."""
    mode = getattr(layers(env)[-1], "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode", "NextStep")
    return str(getattr(mode, "value", mode))


def row_action_space(env: Any, rows: int) -> Any:
    for layer in layers(env):
        if (space := getattr(layer, "single_action_space", None)) is not None:
            is_foreign_box = is_a(space, "Box") and not isinstance(space, gym.Space)  # mjlab has its own spaces.
            return gym.spaces.Box(-np.inf, np.inf, tuple(space.shape)) if is_foreign_box else space
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Box) and len(space.shape) > 1 and space.shape[0] == rows:
        return gym.spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    return space


def batch_size(env: Any) -> int | None:
    sizes = (getattr(layer, "num_envs", None) for layer in layers(env))
    return next((int(size) for size in sizes if size is not None), None)


class GymnasiumBatch(Batch):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.count = batch_size(env) or 1
        self.action_space = row_action_space(env, self.count)
        self._core = layers(env)[-1]
        self._remote = RemoteMembers.of(env)
        entry_point = str(getattr(getattr(self._core, "spec", None), "entry_point", ""))
        self.needs_rebuilding = "box2d" in entry_point or any(map(uses_box2d, members(env)[:1]))
        self._resets_rows = autoreset_mode(env) == "Disabled"
        self._has_mask_method: bool | None = None

    @staticmethod
    def recognises(env: Any) -> bool:
        return True

    def enter(self, stack: ExitStack) -> None:
        for layer in layers(self.env):
            # ManiSkill's wrapper resets finished rows, and some tasks crash on that.
            if vars(layer).get("auto_reset") is True and layer is not self._core:
                stack.enter_context(patched(layer, "auto_reset", False))
        self._raw_reward: Any = None
        if (layer := raw_layer(self.env)) is not None:
            self._raw_step = layer.step
            stack.enter_context(patched(layer, "step", self._tapped_step))
        sub_envs = members(self.env)
        if any(is_a(layer, *LIFE_LOSS) for member in sub_envs for layer in layers(member)):
            raise EvalError(
                "The sub-envs end an episode at each lost life, and a custom vector wrapper keeps us from playing "
                "them one by one. Leave the life-loss wrapper out of the evaluation env."
            )
        tapped = any(raw_layer(member) is not None for member in sub_envs)
        self._taps = [Tap(raw_layer(member) or member, stack) for member in sub_envs] if tapped else []

    def reset(self, seed: int) -> tuple[Any, Any]:
        if self._keeps_autoreset_through_reset():
            self._clear_autoreset(seed)
        for tap in self._taps:
            tap.take_reward()
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise EvalError("The env's `reset` must return (observations, info), as in Gymnasium.")
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, reward, terminated, truncated, info = self.env.step(actions)
        if self._taps:
            reward = np.array([tap.take_reward() for tap in self._taps])
        elif self._raw_reward is not None:
            reward = self._raw_reward
        if self._resets_rows and (done := terminated | truncated).any():
            # A reset may write into what the step returned.
            reward, terminated, truncated, info = trees.map_leaves(
                trees.copy_leaf, (reward, terminated, truncated, info)
            )
            observations, _ = self.env.reset(options={"reset_mask": done})
        return observations, reward, terminated, truncated, info

    def masks(self) -> Any:
        if (method := getattr(self.env, "action_masks", None) or getattr(self._core, "action_masks", None)) is not None:
            return method()
        if self._has_mask_method is None:
            self._has_mask_method = hasattr(self._core, "call") and all(
                self._core.call("has_wrapper_attr", "action_masks")
            )
        return np.array(self._core.call("action_masks")) if self._has_mask_method else None

    def render(self, row: int) -> Any:
        if sub_envs := members(self.env):
            return sub_envs[row].render()
        frames = self.env.render()
        if frames is None or (isinstance(frames, np.ndarray | torch.Tensor) and frames.ndim == 3):
            return frames
        return frames[row]

    def _tapped_step(self, actions: Any) -> Any:
        result = self._raw_step(actions)
        self._raw_reward = trees.copy_leaf(result[1])  # Vector reward wrappers write in place.
        return result

    def _keeps_autoreset_through_reset(self) -> bool:
        return bool(self._remote) and not self._core.shared_memory and autoreset_mode(self.env) == "NextStep"

    def _clear_autoreset(self, seed: int) -> None:
        """Without shared memory, a sub-env that has just finished spends its next step on an unseeded reset."""
        for _ in range(_ATTEMPTS_TO_CLEAR_AUTORESET):
            self._core.reset(seed=seed)
            _, _, terminated, truncated, _ = self._core.step(self._core.action_space.sample())
            if not (terminated | truncated).any():
                return
        raise EvalError("This AsyncVectorEnv cannot be reset cleanly. Build it with `shared_memory=True`.")
