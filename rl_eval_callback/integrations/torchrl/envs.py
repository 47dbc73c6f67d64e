"""TorchRL envs, batched or not. The policy is given the entries of the observation spec, as a dict."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_eval_callback.envs.adapter import BatchAdapter, uses_box2d
from rl_eval_callback.envs.layers import layers
from rl_eval_callback.envs.reward import Transition, score_sub_envs
from rl_eval_callback.envs.vector import frame_of
from rl_eval_callback.envs.wrappers import hiding_depth
from rl_eval_callback.errors import Checks, EvalError
from rl_eval_callback.integrations.torchrl.transforms import (
    NORMALIZERS,
    base_of,
    hidden_names,
    is_reward,
    transforms_of,
)
from rl_eval_callback.support import trees
from rl_eval_callback.support.foreign import Env, is_a, patched
from rl_eval_callback.support.trees import Tree

_REWARD_ONLY = frozenset({"RewardScaling", "RewardClipping", "BinarizeReward", "SignTransform"})
_MAY_RESHAPE_REWARD = _REWARD_ONLY | NORMALIZERS | {"ClipTransform"}


class TorchRLAdapter(BatchAdapter):
    kind = "a TorchRL env"
    takes_options = may_reset_within_step = False

    def __init__(self, env: Env, from_id: bool = False) -> None:
        super().__init__(env, from_id)
        base = base_of(env)
        if len(env.batch_size) > 1 or len(env.action_keys) != 1 or base.reward_keys != ["reward"]:
            raise EvalError(
                "A TorchRL env is scored only if it has at most one batch axis, one action and one 'reward'. This "
                f"one has batch size {tuple(env.batch_size)}, actions {env.action_keys} and rewards {base.reward_keys}."
            )
        self.rows = env.batch_size.numel()
        self._batched = bool(env.batch_size)
        self._skips_rows = is_a(base, "BatchedEnvBase")
        self._action_key = env.action_keys[0]
        self._action_spec = env.full_action_spec[self._action_key]
        self._one_hot = type(self._action_spec).__name__ == "OneHot"
        self.action_space = space_of(self._action_spec, self._action_spec.shape[len(env.batch_size) :])
        self.wears = uses_box2d(env) or (self._skips_rows and _names_box2d(base))
        self._reshaper = _first_reward_reshaper(env)
        self._raw_reward: Any = None

    def enter(self, stack: ExitStack, checks: Checks) -> None:
        self._observation_keys = list(self.env.observation_spec.keys())
        self._listeners = [] if self._batched else score_sub_envs(_gymnasium_layers(self.env)[:1], checks, stack)
        if self._reshaper is not None:
            self._reshape = self._reshaper._step
            stack.enter_context(patched(self._reshaper, "_step", self._tapped_step))

    def reset(self, seed: int, **options: Any) -> tuple[Tree, Any]:
        self.env.set_seed(seed)
        self._current = self.env.reset()
        self._finished = torch.zeros_like(self._current["done"]).reshape(self.rows)
        return self._read(self._current)

    def step(self, actions: Tree, /) -> Transition:
        spec = self._action_spec
        if self._one_hot:
            actions = torch.nn.functional.one_hot(actions, spec.shape[-1])
        self._current.set(self._action_key, actions.reshape(spec.shape).to(spec.dtype))
        if self._skips_rows and self._finished.any():
            self._current.set("_step", ~self._finished)
        stepped = self.env.step(self._current)
        self._current = self.env.step_mdp(stepped)
        observations, info = self._read(stepped["next"])
        done, terminated = info["done"].reshape(self.rows), info["terminated"].reshape(self.rows)
        self._finished = self._finished | done
        reward = info["reward"] if self._reshaper is None else self._raw_reward
        return observations, reward.reshape(self.rows), terminated, done & ~terminated, info

    def finish_episode(self, row: int) -> tuple[float | None, int | None]:
        for listener in self._listeners:
            listener.compare()
        return None, None

    def render(self, row: int) -> Any:
        return frame_of(self.env, row) if self._batched else self.env.render()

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


def space_of(spec: Any, shape: tuple[int, ...]) -> Any:
    """The Gymnasium space for an action spec; None where actions are passed on as the policy gives them."""
    name = type(spec).__name__
    if name == "OneHot" and len(shape) == 1:
        return spaces.Discrete(shape[0])
    if name == "Categorical" and shape in ((), (1,)):
        return spaces.Discrete(int(spec.n))
    if is_a(spec, "Bounded", "Unbounded") and spec.dtype.is_floating_point:
        bounds = (spec.space.low, spec.space.high) if is_a(spec, "Bounded") else torch.tensor([-np.inf, np.inf])
        low, high = (trees.to_numpy(each.expand(spec.shape).reshape(-1, *shape)[0]) for each in bounds)
        return spaces.Box(low, high, tuple(shape), np.float64 if spec.dtype is torch.float64 else np.float32)
    return None


def _gymnasium_layers(env: Env) -> list[Env]:
    return [layer for layer in layers(env) if not is_a(layer, "EnvBase")]


def _names_box2d(batched: Any) -> bool:
    return any(task in repr(batched) for task in ("LunarLander", "BipedalWalker", "CarRacing"))


def _first_reward_reshaper(env: Env) -> Any:
    """The transform whose input is the raw reward, or None if no transform reshapes it."""
    if hidden := sorted(hidden_names(env) & _REWARD_ONLY):
        raise EvalError(
            f"The sub-envs apply {', '.join(hidden)}, and we cannot read beneath it. Apply it to the whole batch, as "
            "in `TransformedEnv(SerialEnv(n, make_env), transform)`, or pass the factory of one sub-env as `env`."
        )
    if hiding_depth([type(layer) for layer in _gymnasium_layers(env)[:-1]]):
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
