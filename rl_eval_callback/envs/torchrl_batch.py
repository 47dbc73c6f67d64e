"""TorchRL envs, batched or not. The policy is given the entries of the observation spec, as a dict."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_eval_callback import trees
from rl_eval_callback.envs.batch import Batch
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.raw_reward import raw_layer
from rl_eval_callback.envs.seats import uses_box2d
from rl_eval_callback.envs.torchrl_transforms import NORMALIZERS, base_of, hidden_names, is_reward, transforms_of
from rl_eval_callback.errors import EvalError
from rl_eval_callback.foreign import is_a, patched

_REWARD_ONLY = frozenset({"RewardScaling", "RewardClipping", "BinarizeReward", "SignTransform"})
_MAY_RESHAPE_REWARD = _REWARD_ONLY | NORMALIZERS | {"ClipTransform"}


class TorchRLBatch(Batch):
    kind = "a TorchRL env"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        base = base_of(env)
        if len(env.batch_size) > 1 or len(env.action_keys) != 1 or base.reward_keys != ["reward"]:
            raise EvalError(
                "A TorchRL env is scored only if it has at most one batch axis, one action and one 'reward'. This "
                f"one has batch size {tuple(env.batch_size)}, actions {env.action_keys} and rewards {base.reward_keys}."
            )
        self.count = env.batch_size.numel()
        self._batched = bool(env.batch_size)
        self._skips_rows = is_a(base, "BatchedEnvBase")
        self._action_key = env.action_keys[0]
        self._action_spec = env.full_action_spec[self._action_key]
        self._one_hot = type(self._action_spec).__name__ == "OneHot"
        self.action_space = _space_of(self._action_spec, self._action_spec.shape[len(env.batch_size) :])
        self.needs_rebuilding = uses_box2d(env) or (self._skips_rows and _names_box2d(base))
        self._reshaper = _first_reward_reshaper(env)
        self._raw_reward: Any = None

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_a(env, "EnvBase")

    def enter(self, stack: ExitStack) -> None:
        self._observation_keys = list(self.env.observation_spec.keys())
        if self._reshaper is not None:
            self._reshape = self._reshaper._step
            stack.enter_context(patched(self._reshaper, "_step", self._tapped_step))

    def reset(self, seed: int) -> tuple[Any, Any]:
        self.env.set_seed(seed)
        self._current = self.env.reset()
        self._finished = torch.zeros_like(self._current["done"]).reshape(self.count)
        return self._read(self._current)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        spec = self._action_spec
        if self._one_hot:
            actions = torch.nn.functional.one_hot(actions, spec.shape[-1])
        self._current.set(self._action_key, actions.reshape(spec.shape).to(spec.dtype))
        if self._skips_rows and self._finished.any():
            self._current.set("_step", ~self._finished)
        stepped = self.env.step(self._current)
        self._current = self.env.step_mdp(stepped)
        observations, info = self._read(stepped["next"])
        done, terminated = info["done"].reshape(self.count), info["terminated"].reshape(self.count)
        self._finished = self._finished | done
        reward = info["reward"] if self._reshaper is None else self._raw_reward
        return observations, reward.reshape(self.count), terminated, done & ~terminated, info

    def render(self, row: int) -> Any:
        frames = self.env.render()
        return frames[row] if self._batched and frames is not None else frames

    def _read(self, tensordict: Any) -> tuple[Any, Any]:
        entries = tensordict.to_dict()
        if not self._batched:
            entries = trees.map_leaves(lambda leaf: leaf[None], entries)
        # Copies, since a stateless env takes its next state from these very tensors.
        observations = {key: entries[key] for key in self._observation_keys if key in entries}
        return trees.copied(observations), entries

    def _tapped_step(self, before: Any, after: Any) -> Any:
        self._raw_reward = after["reward"].clone()
        return self._reshape(before, after)


def _space_of(spec: Any, shape: tuple[int, ...]) -> Any:
    """None for the specs whose actions are passed on as the policy gives them."""
    name = type(spec).__name__
    if name == "OneHot" and len(shape) == 1:
        return spaces.Discrete(shape[0])
    if name == "Categorical" and shape in ((), (1,)):
        return spaces.Discrete(int(spec.n))
    if is_a(spec, "Bounded", "Unbounded") and spec.dtype.is_floating_point:
        return spaces.Box(-np.inf, np.inf, tuple(shape), np.float64 if spec.dtype is torch.float64 else np.float32)
    return None


def _names_box2d(batched: Any) -> bool:
    return any(task in repr(batched) for task in ("LunarLander", "BipedalWalker", "CarRacing"))


def _first_reward_reshaper(env: Any) -> Any:
    """The transform whose input is the raw reward, or None if no transform reshapes it."""
    if hidden := sorted(hidden_names(env) & _REWARD_ONLY):
        raise EvalError(
            f"The sub-envs apply {', '.join(hidden)}, and we cannot read beneath it. Apply it to the whole batch, as "
            "in `TransformedEnv(SerialEnv(n, make_env), transform)`, or pass the factory of one sub-env as `env`."
        )
    wrapped = next((layer for layer in layers(env) if not is_a(layer, "EnvBase")), None)
    if wrapped is not None and raw_layer(wrapped) is not None:
        raise EvalError(
            "The Gymnasium env inside this TorchRL env reshapes its rewards or episodes. Leave those wrappers out of "
            "the evaluation env, or pass the Gymnasium env itself."
        )
    transforms = transforms_of(env)
    for position, transform in enumerate(transforms):
        if is_a(transform, *_MAY_RESHAPE_REWARD) and any(map(is_reward, transform.out_keys)):
            if any(is_a(later, "FrameSkipTransform") for later in transforms[position:]):
                raise EvalError(
                    f"FrameSkipTransform comes after {type(transform).__name__}, which hides the raw reward of the "
                    "skipped frames. Put FrameSkipTransform first."
                )
            return transform
    return None
